"""Starting a contender's ranks, and letting contenders take turns."""

import json
import multiprocessing
import os
import resource
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from statistics import median
from typing import NamedTuple

from samestep.report.console import table

SERVER = multiprocessing.get_context("forkserver")  # imports once, for all runs
WARM_UP = 3  # turns that are not timed


class Result(NamedTuple):
    speed: float  # samples a second
    peak: float  # the GB of resident memory that the largest rank has held


Contenders = dict[str, Callable[[], Result]]


def _rank(work: Callable[[], float], environment: dict[str, str], folder: Path) -> None:
    os.environ.update(environment)
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    with (folder.parent / "output").open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    Path(f"seconds{environment.get('RANK', 0)}").write_text(str(work()))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    Path(f"peak{environment.get('RANK', 0)}").write_text(str(peak / 1e9))


def launch(work: Callable[[], float], samples: int = 1, ranks: int = 2, copies: int = 1) -> Result:
    """`work` returns the seconds for `samples`. `copies` are independent jobs at once."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    group |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    places = [group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)] if ranks > 1 else [{}]
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(copy)) for copy in range(copies)]
        processes = [SERVER.Process(target=_rank, args=(work, place, folder)) for folder in folders for place in places]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        if any(process.exitcode for process in processes):
            sys.exit(Path(scratch, "output").read_text())
        speed = sum(samples / float((folder / "seconds0").read_text()) for folder in folders)
        return Result(speed, max(float(path.read_text()) for path in Path(scratch).glob("*/peak*")))


class Turns:
    """Each rank hands its core to the other side's rank through a named pipe."""

    def __init__(self, folder: Path, side: str, rank: int) -> None:
        other = "stock" if side == "ours" else "ours"
        self.mine, self.theirs = (os.open(folder / f"{name}{rank}", os.O_RDWR) for name in (side, other))
        self.path, self.seconds, self.began = folder / f"{side}{rank}.json", [], None
        self.hands_over = side == "stock"

    def wait(self) -> None:
        if self.began:
            self.seconds.append(time.perf_counter() - self.began)
        if self.hands_over:
            os.write(self.theirs, b".")
        os.read(self.mine, 1)
        self.began, self.hands_over = time.perf_counter(), True

    def finish(self) -> None:
        os.write(self.theirs, b".")
        self.path.write_text(json.dumps(self.seconds[WARM_UP:]))


def side_by_side(ours: Callable[[], float], stock: Callable[[], float], folder: Path, ranks: int) -> list[list[float]]:
    """Both take `Turns` in `folder`. Returns the seconds of each one's turns."""
    for pipe in (f"{side}{rank}" for side in ("ours", "stock") for rank in range(ranks)):
        os.mkfifo(folder / pipe)
    with ThreadPoolExecutor(2) as pool:
        for side in as_completed([pool.submit(launch, work, ranks=ranks) for work in (ours, stock)]):
            if side.exception():  # The other would wait for its turn for ever.
                for process in multiprocessing.active_children():
                    process.kill()
                side.result()
    return [json.loads((folder / f"{side}0.json").read_text()) for side in ("ours", "stock")]


def race(title: str, contenders: Contenders, rounds: int) -> None:
    """The first contender is compared with each of the others. The order turns round by round."""
    names, results = list(contenders), {name: [] for name in contenders}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            results[name].append(found := contenders[name]())
            print(f"{title}, round {turn + 1}, {name}: {found.speed:.4g} samples/s in {found.peak:.2f} GB", flush=True)

    def spread(values: list[float]) -> str:
        digits = 1 if median(values) >= 10 else 2
        return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"

    rows = [[title, "samples/s", f"{names[0]} / this", "peak GB"]]
    for name, found in results.items():
        ratios = [ours.speed / theirs.speed for ours, theirs in zip(results[names[0]], found, strict=True)]
        speeds, peaks = zip(*found, strict=True)
        rows.append([name, spread(speeds), spread(ratios) if name != names[0] else "", spread(peaks)])
    print(f"\n{table(rows)}", flush=True)
