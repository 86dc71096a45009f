"""Starting a contender's ranks, and letting contenders take turns."""

import multiprocessing
import os
import resource
import socket
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

from samestep.report.console import table

SERVER = multiprocessing.get_context("forkserver")  # imports once, for all runs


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
