"""Small files in the run directory through which ranks see each other when no collective can be trusted.

They outlive any rank, rank 0 included, and reach across nodes wherever the run directory does.
"""

import contextlib
import json
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from samestep import redact

BATCH_PHASES = ("training", "evaluating")  # In these, only a finished micro-batch counts as progress.


class Activity:
    """What this rank is doing, and whether it is getting anywhere."""

    def __init__(self) -> None:
        self.phase, self.step, self.ticks = "starting", 0, 0
        self._since = time.perf_counter()
        self._seconds: dict[str, float] = defaultdict(float)

    def enter(self, phase: str) -> None:
        now = time.perf_counter()
        self._seconds[self.phase] += now - self._since
        self.phase, self._since = phase, now
        self.ticks += 1

    @contextlib.contextmanager
    def during(self, phase: str) -> Iterator[None]:
        before = self.phase
        self.enter(phase)
        yield
        self.enter(before)

    def seconds(self, phase: str) -> float:
        """Wall time spent in a phase so far."""
        return self._seconds[phase] + (time.perf_counter() - self._since if phase == self.phase else 0.0)


class Heartbeat(NamedTuple):
    rank: int
    host: str = "an unknown host"
    pid: int = 0
    number: int = 0  # rises while the process is alive
    ticks: int = 0  # rises while it makes progress
    collectives: int = 0  # how many it has entered
    step: int = 0  # optimizer steps done
    phase: str = "starting"
    stack: str = ""

    def who(self) -> str:
        return f"rank {self.rank} on {self.host}"

    def when(self) -> str:
        return f"after step {self.step}, while {self.phase}"


class Heartbeats:
    def __init__(self, run_dir: Path) -> None:
        self.run_dir, self.folder = run_dir, run_dir / ".ranks"

    def log(self, rank: int) -> Path:
        return self.run_dir / "logs" / f"rank{rank}.log"

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(exist_ok=True)
        self.log(0).parent.mkdir(exist_ok=True)

    def post(self, beat: Heartbeat) -> None:
        """Overwrites in place and closes, which is when NFS shows a change to other nodes."""
        with contextlib.suppress(OSError):
            descriptor = os.open(self.folder / str(beat.rank), os.O_WRONLY | os.O_CREAT, 0o666)
            with os.fdopen(descriptor, "w") as file:
                file.write(json.dumps(beat) + "\n")

    def read(self, rank: int) -> Heartbeat:
        for _ in range(3):
            try:
                return Heartbeat(*json.loads((self.folder / str(rank)).read_text().partition("\n")[0]))
            except (ValueError, TypeError):  # caught in mid-write
                time.sleep(0.01)
            except OSError:
                break
        return Heartbeat(rank)

    def report_failure(self, failure: str) -> bool:
        """Say why the job failed, unless that has been said. Returns whether this call was the first."""
        try:
            with (self.folder / "failure").open("x", encoding="utf-8", errors="backslashreplace") as file:
                file.write(redact.text(failure))
        except FileExistsError:
            return False
        except OSError:  # A full disk must not silence it.
            pass
        return True

    def failure(self) -> str | None:
        try:
            return (self.folder / "failure").read_text(encoding="utf-8") or None
        except OSError:
            return None
