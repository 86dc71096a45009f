"""Shards, their plan, and the cache."""

import errno
import json
import multiprocessing
import os
import shutil
import signal
import sys
from collections import Counter

import numpy as np
import pytest
import webdataset
from conftest import write_images
from hypothesis import given
from hypothesis import strategies as st
from launching import Command, assert_same_run, forked, train
from probes import probe, recorded

from samestep.batching.cut import Layout
from samestep.batching.plan import StreamPlan
from samestep.config.compose import compose
from samestep.data.samples import ShardLayout
from samestep.data.shards.samples import arrange
from samestep.data.storage import filesystem
from samestep.data.storage.cache import Cache
from samestep.errors import UserError
from samestep.processes import INTERRUPTED
from samestep.run.tasks import build_task


def shard(source, output=None, *settings):
    return forked("shard", f"input={source}", *([f"output={output}"] if output else []), "shard.workers=1", *settings)


def read(root, *settings, split="train"):
    return build_task(compose(["model.name=resnet18", f"data.root={root}", *settings])).read(split)


def contents(images):
    return {images.name(index): (images.content(index), images.class_of(index)) for index in range(len(images))}


def used(folder):
    return sum(path.stat().st_size for path in folder.glob("*/files-1/*") if path.name != "used")


@pytest.fixture(scope="module")
def shards(folders, tmp_path_factory):
    shard(folders, output := tmp_path_factory.mktemp("shards"), "shard.size=30kB").ok()
    return output


@given(
    counts=st.lists(st.integers(0, 9), min_size=1, max_size=20).filter(sum),
    numbers=st.tuples(st.integers(1, 12), st.integers(1, 6), st.integers(1, 4), st.integers(0, 30)),
    drop_last=st.booleans(),
)
def test_an_epoch_on_shards_holds_each_sample_once_and_resumes_anywhere(counts, numbers, drop_last):
    size, streams, window, start = numbers
    plan = StreamPlan(sum(counts), size, drop_last=drop_last, shards=ShardLayout(np.array(counts), streams, window))
    batches = [batch.tolist() for batch in plan.batches(3)]
    samples = [sample for batch in batches for sample in batch]
    assert len(batches) == len(plan) and all(len(batch) == size for batch in batches[:-1])
    assert len(set(samples)) == len(samples) == sum(counts) - sum(counts) % size * drop_last
    assert set(samples) <= set(range(sum(counts)))
    assert [batch.tolist() for batch in plan.batches(3, start)] == batches[start:]


@pytest.mark.parametrize(("nodes", "layout"), [(2, Layout(2, 3)), (4, Layout(16, 2))])
def test_a_node_keeps_to_its_own_shards(nodes, layout):
    plan = StreamPlan(256 * 50, 96, shards=arrange(np.full(256, 50), True, "auto", "auto"))
    needed = [set() for _ in range(nodes)]
    for batch in plan.batches(0):
        for rank, parts in enumerate(layout.share(batch, None)):
            needed[rank * nodes // layout.ranks] |= {sample // 50 for part in parts for sample in part.samples}
    assert max(map(len, needed)) < 1.15 * 256 / nodes
    assert next(plan.batches(0)).tolist() != next(plan.batches(1)).tolist()


def test_webdataset_reads_our_shards_and_bytes_are_unchanged(shards, folders):
    paths = sorted(map(str, shards.glob("train/*.tar")))
    samples = list(webdataset.WebDataset(paths, shardshuffle=False))
    theirs = {json.loads(s["json"])["path"]: (s.get("jpg") or s["png"], int(s["cls"])) for s in samples}
    assert len(paths) > 3 and len(samples) == 29 and theirs == contents(read(shards)) == contents(read(folders))
    assert json.loads((shards / "train" / "index.json").read_text())["mixed"]


@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.slow
def test_we_read_shards_that_webdataset_wrote(folders, elsewhere, tmp_path):
    (source := tmp_path / "theirs").mkdir()
    for split, name in [("train", "train"), ("val", "validation")]:
        with webdataset.ShardWriter(f"{source}/pets-{name}-%04d.tar", maxcount=10, verbose=0) as writer:
            for key, (content, label) in contents(read(folders, split=split)).items():
                writer.write({"__key__": key.partition(".")[0], key.partition(".")[2]: content, "cls": label})
    before = {path: path.read_bytes() for path in source.iterdir()}
    root = tmp_path / "index" if elsewhere else source
    shard(source, root if elsewhere else None).ok()
    assert all(contents(read(root, split=s)) == contents(read(folders, split=s)) for s in ("train", "val"))
    assert before == {path: path.read_bytes() for path in before} and "sorted by class" in read(root).notes()[0]
    (source / "pets-train-0001.tar").write_bytes(before[source / "pets-train-0001.tar"][:4096])
    with pytest.raises(UserError, match=r"pets-train-0001\.tar is missing or has changed"):
        read(root)
    assert "pets-train-0001.tar is damaged" in shard(source, root).last_line


@pytest.mark.parametrize("held_out", [False, True])
@pytest.mark.slow
def test_the_promises_hold_on_shards_through_a_small_cache(image, shards, held_out, tmp_path):
    if held_out:
        shutil.copytree(shards / "train", tmp_path / "data" / "train")
    job = [*image, f"data.root={tmp_path / 'data' if held_out else shards}", "trainer.precision=64-true"]
    reference = train(tmp_path / "reference", *job, probe("Record"), layout=(1, 4)).ok()
    for epoch in (0, 1):
        seen = [sample for line in recorded(reference) if line["epoch"] == epoch for sample in line["samples"]]
        assert sorted(seen) == list(range(26 if held_out else 29))
    job += [f"data.cache_dir={tmp_path / 'cache'}", "data.cache_limit=90kB", "data.num_workers=1"]
    assert train(tmp_path / "run", *job, probe("Fault", action="SIGTERM", step=0), layout=(2, 2)).code == INTERRUPTED
    run = train(tmp_path / "run", *job, layout=(4, 1)).ok()
    assert_same_run(run, reference, 1e-9)
    assert run.result["val/samples"] == (3 if held_out else 11) and 0 < used(tmp_path / "cache") <= 90_000


@pytest.mark.slow
def test_a_kill_while_sharding_leaves_nothing_that_looks_complete(tmp_path):
    source, output = tmp_path / "photos", tmp_path / "shards"
    write_images(source / "train", 300, 0)
    write_images(source / "val", 100, 1)
    job = ["shard", f"input={source}", f"output={output}", "shard.size=10kB", "shard.workers=2"]
    for waited_for in ("train/train-000005.tar", "train/index.json"):
        with Command(*job, program=(sys.executable, "-m", "samestep")) as killed:
            killed.until((output / waited_for).exists)
            killed.process.kill()
            killed.finish()
        with pytest.raises(UserError, match="only partly sharded"):
            [read(output, split=split) for split in ("train", "val")]
    early = (output / "train/train-000005.tar").stat().st_mtime_ns
    forked(*job[:-1], "shard.workers=1").ok()
    assert (output / "train/train-000005.tar").stat().st_mtime_ns == early and not list(output.glob("*/.*"))
    assert all(contents(read(output, split=s)) == contents(read(source, split=s)) for s in ("train", "val"))
    write_images(source / "val", 101, 1)
    assert "holds shards of other files" in forked(*job).last_line


@pytest.fixture
def reads(monkeypatch):
    """Counts reads from the source."""
    counts, real = Counter(), filesystem.read
    monkeypatch.setattr(filesystem, "read", lambda place, *a, **k: counts.update([place]) or real(place, *a, **k))
    return counts


@pytest.mark.parametrize("kind", ["folders", "shards"])
def test_the_cache_spares_the_source_and_notices_damage(kind, reads, request, tmp_path):
    root = shutil.copytree(request.getfixturevalue(kind), tmp_path / "data")
    expected, images = contents(read(root)), read(root, f"data.cache_dir={tmp_path}")
    if kind == "shards":
        for number, about in enumerate(images.shards):
            images.cache.fetch(images._entry(number), images._tar(number), about["bytes"])
    assert contents(images) == expected
    reads.clear()
    assert contents(images) == expected and not reads
    for entry in tmp_path.glob("*/files-1/" + "?" * 32):
        entry.write_bytes(bytes(entry.stat().st_size))
    assert contents(read(root, f"data.cache_dir={tmp_path}")) == expected

    changed = root / ("train/cat/00.jpg" if kind == "folders" else "train/train-000000.tar")
    changed.write_bytes(changed.read_bytes()[:600] + b"?" + changed.read_bytes()[601:])
    images = read(root, f"data.cache_dir={tmp_path}")
    if kind == "folders":
        assert images.content(0) == changed.read_bytes()
    else:
        with pytest.raises(UserError, match=r"train-000000\.tar: the shard is damaged"):
            images.load(0, False)


def test_passing_read_errors_are_retried_and_a_full_disk_is_bypassed(monkeypatch, tmp_path):
    (source := tmp_path / "source").write_bytes(b"picture")
    errors, real = [OSError(errno.ESTALE, "Stale file handle")] * 2, filesystem.LOCAL.cat_file

    def flaky(place):
        if errors:
            raise errors.pop()
        return real(place)

    monkeypatch.setattr(filesystem.LOCAL, "cat_file", flaky)
    monkeypatch.setattr(filesystem.RETRYING, "sleep", lambda seconds: None)
    cache = Cache(tmp_path)
    cache.entry(str(source), 7, 0).with_suffix(".partial").symlink_to("/dev/full")
    assert cache.file(str(source), 7, 0) == b"picture" and not errors and used(tmp_path) == 0
    errors += [OSError(errno.EIO, "Input/output error")] * 5
    with pytest.raises(UserError, match="source in 5 tries"):
        cache.file(str(source), 7, 0)


def test_a_limit_is_a_number_of_bytes_or_has_a_unit(tmp_path):
    sizes = {1e9: 10**9, 7: 7, "90kB": 90_000, "1.5 gb": 15 * 10**8, "500G": 500 * 10**9, "2TiB": 2**41}
    assert {size: Cache(tmp_path, size).limit for size in sizes} == sizes


def _use_cache(folder, seed, die):
    cache, rng = Cache(folder, 20_000), np.random.default_rng(seed)
    if die:
        filesystem.LOCAL.cat_file = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    for number in rng.integers(0, 40, 300).tolist():
        assert cache.file(str(folder / str(number)), 2000, 0) == bytes([number]) * 2000


def test_jobs_share_a_cache_within_its_limit_and_a_kill_leaves_no_false_entry(tmp_path):
    for number in range(40):
        (tmp_path / str(number)).write_bytes(bytes([number]) * 2000)
    start = multiprocessing.get_context("forkserver").Process
    (killed := start(target=_use_cache, args=(tmp_path, 0, True))).start()
    killed.join()
    assert [path.suffix for path in tmp_path.glob("*/files-1/?????*")] == [".partial"]
    jobs = [start(target=_use_cache, args=(tmp_path, seed, False)) for seed in range(3)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    assert [job.exitcode for job in jobs] == [0] * 3 and 10_000 < used(tmp_path) <= 20_000
