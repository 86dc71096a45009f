"""Small files in the run directory through which ranks see each other when no collective can be trusted.

They outlive any rank, rank 0 included, and reach across nodes wherever the run directory does.
"""

import contextlib
import json
import os
import shutil
import time
from pathlib import Path
from typing import NamedTuple


class Beat(NamedTuple):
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


class Board:
    def __init__(self, run_dir: Path) -> None:
        self.run_dir, self.folder = run_dir, run_dir / ".ranks"

    def log(self, rank: int) -> Path:
        return self.run_dir / "logs" / f"rank{rank}.log"

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(exist_ok=True)
        self.log(0).parent.mkdir(exist_ok=True)

    def post(self, beat: Beat) -> None:
        """Overwrites in place and closes, which is when NFS shows a change to other nodes."""
        with contextlib.suppress(OSError):
            descriptor = os.open(self.folder / str(beat.rank), os.O_WRONLY | os.O_CREAT, 0o666)
            with os.fdopen(descriptor, "w") as file:
                file.write(json.dumps(beat) + "\n")

    def read(self, rank: int) -> Beat:
        for _ in range(3):
            try:
                return Beat(*json.loads((self.folder / str(rank)).read_text().partition("\n")[0]))
            except (ValueError, TypeError):  # caught in mid-write
                time.sleep(0.01)
            except OSError:
                break
        return Beat(rank)

    def publish(self, verdict: str) -> bool:
        """Say why the job failed, unless that has been said. Returns whether this call was the first."""
        try:
            with (self.folder / "verdict").open("x", encoding="utf-8", errors="backslashreplace") as file:
                file.write(verdict)
        except FileExistsError:
            return False
        except OSError:  # A full disk must not silence it.
            pass
        return True

    def verdict(self) -> str | None:
        try:
            return (self.folder / "verdict").read_text(encoding="utf-8") or None
        except OSError:
            return None
