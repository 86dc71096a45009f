"""We replace and delete only what we made, and what we keep of the user's data is private."""

import csv
import json
import os
import shutil
import time

import numpy as np
import pytest
from conftest import write_images, write_table
from launching import forked, train
from test_published_images import hub_rows, write_parquet

import samestep
from samestep import atomic, output_rule
from samestep.config.compose import compose
from samestep.data.storage import cache
from samestep.errors import UserError
from samestep.run.tasks import build_task

LONG_AGO = time.time() - 40 * 86400


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return files_in(folder)


def age(folder):
    for path in folder.rglob("*"):
        os.utime(path, (LONG_AGO, LONG_AGO))


def read(job, *settings):
    return build_task(compose([*job, *settings])).read("train")


@pytest.fixture(scope="module")
def run(text, tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), *text, "trainer.max_steps=1").ok()


def test_a_cache_among_the_users_folders_deletes_only_its_own_entries(text, image, tmp_path):
    folder, table = tmp_path / "mine", write_parquet(tmp_path / "data/train.parquet", hub_rows(range(3)))
    names = ["images/holiday/1.jpg", "tokens/corpus/a.txt", f"tokens/{'a' * 24}/about.json", f"files-1/{'b' * 32}"]
    mine, settings = put(folder, dict.fromkeys(names, "{}")), [f"data.cache_dir={folder}", "data.cache_limit=1"]
    read(text, *settings)
    (first,) = folder.glob("*/tokens/*/tokens")
    mine = put(folder, {first.parents[1] / "notes/a.txt": "kept"}).keys() & {*mine, first.parents[1] / "notes/a.txt"}
    age(folder)
    read(text, *settings, "data.max_length=9")
    read(image, *settings, f"data.root={table}")
    assert len(mine) == 5 and mine <= files_in(folder).keys() and not first.exists()

    put(tmp_path / "other", {f"samestep-cache-{os.getuid()}/tokens/a.txt": "mine"})
    with pytest.raises(UserError, match="not a cache that samestep made"):
        read(text, f"data.cache_dir={tmp_path / 'other'}")


def test_the_cache_is_private_and_keeps_no_excerpts_nor_those_of_a_release(text, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    home, rows = tmp_path / "cache/samestep", [("w1 Diagnosis", "a"), ("w2 Salary " + "w3 " * 99, "b")]
    about = json.dumps({"format": 1, "sizes": {"openings": 9}})
    put(home / "tokens" / ("a" * 24), {"about.json": about, "openings": "Diagnosis"})
    home.chmod(0o755)
    table = write_table(tmp_path / "train.csv", rows)
    texts = read(text, f"data.root={table}")
    assert not any(b"Diagnosis" in content or b"Salary" in content for content in files_in(home).values())
    (ours,) = home.glob("samestep-*")
    assert not any(path.stat().st_mode & 0o077 for path in (home, ours, *ours.rglob("*")))
    assert [texts.preview(index)["text"] for index in (0, 1, 0)] == [rows[0][0], f"{rows[1][0][:240]}...", rows[0][0]]
    texts = read(text, f"data.root={table}")
    write_table(table, rows[::-1])
    assert texts.preview(0) == {"text": "w1"}  # from its tokens, and not the row that is there now


def test_predict_replaces_only_its_own_file_and_leaves_nothing_in_the_cache(run, tmp_path):
    table, output = write_table(tmp_path / "new.csv", [("w1 w2",), ("w3",)], ["text"]), tmp_path / "out/labels.csv"
    (scratch := tmp_path / "scratch").mkdir()

    def predict(*more, ranks=1):
        job = [f"ckpt_path={run.path}", f"input={table}", f"output={output}", *more]
        return forked("predict", *job, ranks=ranks, env={"XDG_CACHE_HOME": str(scratch)})

    predict().ok()
    predict(f"data.cache_dir={scratch}", "predict.probabilities=true", ranks=2).ok()
    assert not [*scratch.iterdir()] and [*output.parent.iterdir()] == [output]
    output.write_text(edited := output.read_text().replace("\n0,", "\n9,"))
    refused = predict()
    assert refused.code and "overwrite=true" in refused.last_line and "devices" not in refused.output
    assert output.read_text() == edited
    predict("overwrite=true").ok()
    assert [row["id"] for row in csv.DictReader(output.open())] == ["0", "1"]


def test_a_loaded_model_uses_no_cache(run, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert len(samestep.load(run.path).predict(["w1 w2"])) == 1 and not [*tmp_path.glob("samestep")]


def test_a_temporary_cache_lasts_until_its_last_rank_leaves_and_not_beyond_a_kill(tmp_path):
    with cache.temporary(str(tmp_path), "job"):
        folder = cache.home(None)
        shutil.copytree(folder, killed := folder.with_name("samestep-temporary-killed"))
        mine = put(tmp_path / "samestep-temporary-mine", {"a.txt": "mine"})
        age(tmp_path)
        for job in ("another", "job"):
            with cache.temporary(str(tmp_path), job):
                assert not killed.exists()
            assert folder.exists()
    assert files_in(tmp_path) == mine


@pytest.mark.parametrize("attributes", [True, False])
def test_a_mark_holds_for_one_kind_and_one_content(attributes, monkeypatch, tmp_path):
    if not attributes:
        monkeypatch.delattr(os, "setxattr", raising=False)
    path = tmp_path / "out.parquet"

    def is_refused(kind=output_rule.PREDICTIONS):
        try:
            output_rule.check(path, kind, overwrite=False)
        except UserError:
            return True
        return False

    path.write_text("id,prediction\n0,cat\n")
    assert is_refused()
    output_rule.mark(path, output_rule.PREDICTIONS)
    assert not is_refused() and is_refused(output_rule.PREVIEW)
    path.write_text("id,prediction\n0,dog\n")
    assert is_refused()
    with pytest.raises(UserError, match="a folder or a device"):
        output_rule.check(tmp_path, output_rule.PREDICTIONS, overwrite=True)


def test_only_our_own_leftovers_are_tidied(tmp_path):
    mine = put(tmp_path, dict.fromkeys([".env.old", ".notes.partial", ".a.txt.old", ".model.old/weights"], "mine"))
    put(tmp_path, {".b.txt.0123456789ab.partial": "", ".last.ckpt.old/0": "saved", ".best.ckpt.samestep-old/0": "too"})
    atomic.tidy(tmp_path)
    atomic.write_text(tmp_path / "a.txt", "new")
    ours = {tmp_path / "last.ckpt/0": b"saved", tmp_path / "best.ckpt/0": b"too", tmp_path / "a.txt": b"new"}
    assert files_in(tmp_path) == mine | ours


@pytest.mark.slow
def test_no_command_replaces_a_file_of_the_users(run, image, folders, tmp_path):
    forked("shard", f"input={folders}", f"output={tmp_path / 'packed'}", "shard.workers=1").ok()
    for name in ("indexed", "embedded"):
        (tmp_path / name / "train").mkdir(parents=True)
        shutil.copy(tmp_path / "packed/train/train-000000.tar", tmp_path / name / "train/0.tar")
    np.savez(tmp_path / "embedded/train/0.npz", embeddings=np.ones(3))
    photo = next(write_images(tmp_path / "photos", 2, 0).rglob("*.png"))
    names = ["indexed/train/index.json", "project/config.yaml", "project/report.html", "page.html"]
    mine = put(tmp_path, dict.fromkeys(names, '{"shards": [], "version": 2}'))
    compare = ["compare", run.path, shutil.copytree(run.path, tmp_path / "copy"), f"output={tmp_path / 'page.html'}"]
    for job in [
        ["shard", f"input={tmp_path / 'indexed'}"],
        ["shard", f"input={tmp_path / 'embedded'}"],
        ["shard", f"input={folders}", f"output={tmp_path / 'indexed'}"],
        ["report", tmp_path / "project"],
        ["preview", *image, f"output={photo}"],
        ["predict", f"ckpt_path={run.path}", f"input={folders}", f"output={tmp_path / 'copy/checkpoints/last.ckpt'}"],
        ["export", f"ckpt_path={run.path}", f"output={tmp_path / 'photos'}"],
        compare,
    ]:
        refused = forked(*job)
        assert refused.code and ("overwritten" in refused.last_line or "holds shards" in refused.last_line), job
    assert mine.items() <= files_in(tmp_path).items()
    forked(*compare, "overwrite=true").ok()
    forked("report", tmp_path / "copy").ok()
    forked("preview", *image, f"output={photo}", "overwrite=true").ok()
    forked("preview", *image, f"output={photo}").ok()


def test_a_carried_column_that_the_sweep_needs_is_refused_before_any_job(text, tmp_path):
    job = ["-m", *text, "data.folds=2", "data.fold=0,1", "seed=1,2", "predict.columns=[seed]"]
    refused = forked("train", *job, path=tmp_path / "sweep")
    assert refused.code and "names 'seed', and out_of_fold.csv" in refused.last_line and not [*tmp_path.iterdir()]
