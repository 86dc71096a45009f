"""Data on a real web server that drops connections, and the hashes by which a change of an image is seen."""

import contextlib
import os
import shutil
import socket
import struct
import threading
import zlib
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from conftest import random_rows, write_images, write_table
from launching import forked, train
from PIL import Image
from test_published_images import hub_rows, picture, write_parquet

from samestep.config.compose import compose
from samestep.data.images import samples
from samestep.data.storage import filesystem, shared
from samestep.data.tables import Table
from samestep.run.data.splits import read_splits
from samestep.run.tasks import build_task


class Flaky(SimpleHTTPRequestHandler):
    """`faults` has for each path what its next requests meet: a reset, or an answer that is short by half."""

    def handle_one_request(self):
        with contextlib.suppress(OSError, ValueError):
            super().handle_one_request()

    def send_head(self):
        self.server.requests[self.command, self.path] += 1
        faults = self.server.faults.get((self.command, self.path), [])
        fault, path = faults.pop(0) if faults else None, Path(self.translate_path(self.path))
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()
            return None
        if self.command == "HEAD" or not path.is_file():
            return super().send_head()
        content = path.read_bytes()
        if self.server.knows_ranges and "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            content = content[first : last + 1]
        self.send_response(200)
        self.end_headers()  # With no length, only the listing tells that the answer is short.
        self.wfile.write(content[: len(content) // 2] if fault == "short" else content)
        return None

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setattr(filesystem.RETRYING, "sleep", lambda seconds: None)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Flaky, directory=tmp_path)) as found:
        found.faults, found.requests, found.knows_ranges = {}, Counter(), True
        found.url = f"http://127.0.0.1:{found.server_port}"
        threading.Thread(target=found.serve_forever, args=(0.01,), daemon=True).start()
        yield found
        found.shutdown()


@pytest.fixture(scope="module")
def task_at(image):
    config = compose(image)

    def build(root, **data):
        return build_task(config.replace({f"data.{key}": value for key, value in {"root": str(root), **data}.items()}))

    return build


def contents(images):
    return {images.name(index): images.content(index) for index in range(len(images))}


def test_a_failed_listing_is_tried_again_and_then_is_an_error(server, task_at, tmp_path):
    train_folder = write_images(tmp_path / "data/train", 12, 0, ("cat", "dog", "snowy owl"))
    write_images(tmp_path / "data/val", 3, 1, ("cat", "dog", "snowy owl"))
    expected = {str(path.relative_to(train_folder)): path.read_bytes() for path in train_folder.glob("*/*")}
    read_splits(task_at(f"{server.url}/data"))
    listed = {path: count for (how, path), count in server.requests.items() if how == "GET" and path.endswith("/")}
    assert len(listed) == 9 and max(listed.values()) == 1

    owls, one = "/data/train/snowy%20owl/", "/data/train/cat/00.jpg"
    server.faults = {(how, path): ["reset"] * 2 for how in ("GET", "HEAD") for path in (one, "/data/train")}
    server.faults["GET", owls] = ["reset"] * 2
    assert contents(task_at(f"{server.url}/data").read("train")) == expected and not server.faults["GET", owls]
    server.faults = {("GET", owls): ["reset"] * 99}
    with pytest.raises(filesystem.StorageError, match="snowy owl in 5 tries"):
        task_at(f"{server.url}/data", skip_bad_images=True).read("train")


def test_a_short_read_is_no_bad_image(server, task_at, tmp_path):
    write_images(tmp_path / "data", 4, 0)
    images = task_at(f"{server.url}/data", skip_bad_images=True).read("train")
    server.faults = {("GET", "/data/cat/00.jpg"): ["short", None, *["short"] * 99]}
    assert images.content(0) == (tmp_path / "data/cat/00.jpg").read_bytes()
    with pytest.raises(filesystem.StorageError, match="bytes arrived"):
        images.load(0, False)


@pytest.mark.parametrize("knows_ranges", [True, False])
@pytest.mark.parametrize("name", ["train.csv", "train.parquet"])
def test_a_table_is_read_on_after_a_failure_in_its_middle(name, knows_ranges, server, monkeypatch, tmp_path):
    rows = random_rows(200, 0)
    write_table(tmp_path / "train.csv", rows)
    write_parquet(tmp_path / "train.parquet", {"text": [row[0] for row in rows], "label": [row[1] for row in rows]}, [])
    monkeypatch.setattr(filesystem, "BLOCK", 2000)
    server.knows_ranges, faults = knows_ranges, ["reset", "reset", None, "short" if knows_ranges else "reset"]
    server.faults = {("GET", f"/{name}"): faults * 99}
    assert [*map(tuple, Table(f"{server.url}/{name}").rows("text", "label"))] == rows


def test_neither_the_cache_nor_what_ranks_share_holds_a_password(server, task_at, monkeypatch, tmp_path):
    write_parquet(tmp_path / "data/train.parquet", hub_rows(range(3)))
    (kept := tmp_path / "kept").mkdir()
    monkeypatch.setattr(shared, "_folder", kept)
    for password in ("first-secret", "rotated-secret"):
        root = f"{server.url}/data".replace("://", f"://me:{password}@")
        images = task_at(root, cache_dir=str(kept)).read("train")
        assert images.account().files == [f"{root}/train.parquet"] and images.content(2) == picture(2)
    assert len([*kept.glob("*/images/*/images")]) == 1
    stored = [path.read_bytes().replace(b"\0", b"") for path in kept.rglob("*") if path.is_file()]
    assert not any(b"-secret" in content for content in stored)


def write_bitmaps(folder, count):
    """All of one size, and black but for a pixel in the middle."""
    for index in range(count):
        pixels = np.zeros((48, 48, 3), np.uint8)
        pixels[24, 24] = divmod(index, 256)[0], index % 256, 1
        (folder / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / "ab"[index % 2] / f"{index:04}.bmp")
    return sorted(folder.glob("*/*"))


def replace_unseen(path):
    """By another image of its size, with its time stamp."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 2] ^= 255
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_an_image_has_one_hash_in_every_form_and_only_changed_files_are_read_again(task_at, monkeypatch, tmp_path):
    paths = write_bitmaps(tmp_path / "loose", 20)

    def expected():
        return [len(content) << 32 | zlib.crc32(content) for content in map(Path.read_bytes, paths)]

    write_parquet(tmp_path / "table/train.parquet", {"image": [*map(Path.read_bytes, paths)], "label": [0, 1] * 10})
    forked("shard", f"input={tmp_path / 'loose'}", f"output={tmp_path / 'shards'}", "shard.workers=1").ok()
    monkeypatch.setattr(samples, "CHEAP_FILES", 0)
    for form in ("loose", "table", "shards"):
        assert sorted(task_at(tmp_path / form).read("train").sample_hashes().tolist()) == sorted(set(expected()))

    replace_unseen(paths[7])
    images, opened, real = task_at(tmp_path / "loose").read("train"), [], filesystem.LOCAL.cat_file
    monkeypatch.setattr(filesystem.LOCAL, "cat_file", lambda path: opened.append(path) or real(path))
    assert images.sample_hashes().tolist() == expected() and opened == [str(paths[7])]


@pytest.mark.slow
def test_a_resume_sees_images_that_were_replaced_and_accepts_a_plain_copy(image, tmp_path):
    write_bitmaps(tmp_path / "data", 1000)
    job = [*image, "data.val_fraction=0.01", "data.augment=none"]
    run = train(tmp_path / "run", *job, f"data.root={tmp_path / 'data'}", "trainer.max_steps=1").ok()
    copy = shutil.copytree(tmp_path / "data", tmp_path / "copy", copy_function=shutil.copyfile)
    train(run.path, *job, f"data.root={copy}", "trainer.max_steps=2").ok()
    for path in sorted(copy.glob("*/*"))[1:4]:  # between two of the 256 that earlier runs' fingerprints read
        replace_unseen(path)
    for steps in (2, 3):
        refused = train(run.path, *job, f"data.root={copy}", f"trainer.max_steps={steps}")
        assert refused.code and "data" in refused.last_line and "changed" in refused.last_line, refused.output
