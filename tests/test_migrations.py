"""Stored formats: what is written today, and what loading makes of the samples in tests/release."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from launching import train

from samestep import formats, migrations
from samestep.checkpoint import format as checkpoint
from samestep.errors import UserError
from samestep.formats import Entry
from samestep.run.directory import RunDirectory, read_config

RELEASES = Path(__file__).parent / "release"
FIRST, SECOND = RELEASES / "c78a0b3", RELEASES / "e5e2943"
# If a test fails on these, add an upgrade to migrations.py and raise the format. Only then change them.
ENTRY = """format config card data inputs changes micro_batches threads seen divides_by_weight schedulers_stepped base
read_by unordered_by_default fixed_order micro_batch_tokens deterministic_kernels"""
STATE = """best best_step best_scores loss_breaks_ties validated scores stopped stopped_by withdrawn step_follows_ranks
may_refuse"""
RECORD = """format layout samestep commit python libraries inputs changes micro_batches threads ignores_copies
maybe_unfinished read_by unordered_by_default fixed_order micro_batch_tokens deterministic_kernels"""


def last(release, name):
    return release / "stopped" / name / "checkpoints/last.ckpt"


def assert_is_todays(saved):
    assert (saved["samestep"]["format"], set(saved["samestep"])) == (3, set(ENTRY.split()))
    assert set(saved["callbacks"]["Checkpoints"]) == set(STATE.split())
    assert saved["samestep"]["card"].keys() >= {"training_mode", "no_weight_decay"}


def test_the_written_fields_are_those_of_their_format(image, tmp_path):
    run = train(tmp_path, *image, "trainer.max_steps=1").ok()
    assert_is_todays(run.checkpoint())
    about = yaml.safe_load((run.path / "config.yaml").read_text())["about"]
    assert (about["format"], run.result["format"], set(about)) == (2, 2, set(RECORD.split()))
    assert about["read_by"] is None and "wrote this run" not in run.output


def test_every_format_has_an_upgrade():
    assert len(migrations.CHECKPOINT_UPGRADES) == formats.CHECKPOINT_FORMAT
    assert len(migrations.RUN_UPGRADES) == formats.RUN_FORMAT


@pytest.mark.parametrize(("pattern", "version"), [("c78a0b3", "0.1"), ("e5e2943*", "0.2")])
def test_all_that_a_release_stored_loads_in_todays_format(pattern, version):
    paths = [*RELEASES.glob(f"{pattern}/**/checkpoints/*.ckpt")]
    assert len(paths) > 6
    for path in paths:
        saved = checkpoint.load(path)
        assert_is_todays(saved)
        entry = Entry.of(saved)
        assert (entry.read_by, entry.schedulers_stepped, entry.seen) == (version, version == "0.2", None)
        assert not saved["callbacks"]["Checkpoints"]["loss_breaks_ties"]

        _, record = read_config(path.parents[1] / "config.yaml")
        assert (record.read_by, record.ignores_copies, record.micro_batches) == (version, True, entry.micro_batches)
        is_fixed = version == "0.2" and bool(entry.config["trainer"]["deterministic"])
        assert entry.fixed_order == record.fixed_order == is_fixed
        assert RunDirectory(path.parents[1]).result()["format"] == 2


@pytest.mark.parametrize(("name", "file", "k"), [("image", "", 2), ("text", "", 1), ("fsdp", "meta.pt", 2)])
def test_k_is_found_with_and_without_the_run_directory(name, file, k, tmp_path):
    """The image run was on 1 x 2, and the FSDP run on 2 x 1."""
    moved = shutil.copy(last(FIRST, name) / file, tmp_path / "moved.ckpt")
    for path in (last(FIRST, name), moved):
        assert Entry.of(checkpoint.load(path)).micro_batches == k


@pytest.mark.parametrize(("k", "withdrawn"), [(1, 0), (2, 1)])
def test_a_run_whose_leaves_had_another_order_loses_its_claim(k, withdrawn):
    path = next(RELEASES.glob("e5e2943*/**/checkpoints/last.ckpt"))
    saved = torch.load(path / "meta.pt" if path.is_dir() else path)
    entry = saved["samestep"]
    entry |= {"micro_batches": k, "threads": 1}
    entry["config"]["strategy"]["name"] = "ddp"
    entry["config"]["trainer"]["deterministic"] = True
    entry["config"]["data"]["micro_batch_tokens"] = 512
    migrations.upgrade_checkpoint(saved, path)
    assert len(saved["callbacks"]["Checkpoints"]["withdrawn"]) == withdrawn


def test_the_end_of_max_time_is_no_request_to_stop():
    path = FIRST / "cut/checkpoints/last.ckpt"
    assert torch.load(path)["callbacks"]["Checkpoints"]["stopped"]
    assert not checkpoint.load(path)["callbacks"]["Checkpoints"]["stopped"]
    assert RunDirectory(FIRST / "cut").finished_run().maybe_unfinished
    assert not RunDirectory(FIRST / "sweep/0").finished_run().maybe_unfinished


def test_the_number_of_validation_samples_stands_in_for_their_fingerprint():
    job = FIRST / "sweep/0"
    inputs = Entry.of(checkpoint.load(job / "checkpoints/best.ckpt")).inputs
    assert inputs["val_size"] == f"{RunDirectory(job).result()['val/samples']} samples"


@pytest.mark.parametrize(
    ("name", "behaviours"),
    [
        ("image", {"pixel_range": None, "lossy_pixels": True}),
        ("fixed", {"decimal": "point", "auto_length": 256}),
        ("chat", {"auto_length": 512, "keeps_unanswered": True, "balancing_loss": False, "keeps_format": True}),
        ("text", {"vocabulary": {"size": 0, "rows": [], "keeps_padding": True, "allows_untied": True}}),
    ],
)
def test_an_old_card_names_the_behaviours_that_it_keeps(name, behaviours):
    card = Entry.of(checkpoint.load(last(SECOND, name))).card
    assert {key: card[key] for key in behaviours} == behaviours


def test_a_template_that_printed_the_real_date_goes_on_doing_so():
    path = last(FIRST, "causal_lm")
    undated = torch.load(path)
    dated = copy.deepcopy(undated)
    dated["samestep"]["card"]["files"]["chat_template.jinja"] = b"{{ strftime_now('%Y') }}"
    dated["samestep"]["config"]["predict"] = True  # a key of its task's own
    for saved in (undated, dated):
        migrations.upgrade_checkpoint(saved, path)
    assert Entry.of(dated).card["date"] is None and "date" not in Entry.of(undated).card
    assert "predict" not in Entry.of(dated).config


def test_a_format_from_the_future_is_refused_by_name(tmp_path):
    torch.save({"samestep": {"format": 4}}, tmp_path / "later.ckpt")
    (tmp_path / "config.yaml").write_text("about: {format: 3}")
    (tmp_path / "result.json").write_text('{"format": 3}')
    with pytest.raises(UserError, match=r"later.ckpt has format 4, and this samestep reads up to 3"):
        checkpoint.load(tmp_path / "later.ckpt")
    for read in (lambda: read_config(tmp_path / "config.yaml"), RunDirectory(tmp_path).result):
        with pytest.raises(UserError, match="has format 3, and this samestep reads up to 2"):
            read()
