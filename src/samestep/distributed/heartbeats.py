"""Small files through which ranks see each other when no collective can be trusted, and naming a failure's culprit.

They outlive any rank, rank 0 included, and reach across nodes wherever the run directory does.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from samestep import redact
from samestep.errors import UserError, is_out_of_memory

BATCH_PHASES = ("training", "evaluating")  # In these, only a finished micro-batch counts as progress.
NODE_LOST = "error: a node is lost:"
LOST_CONTACT = re.compile(
    r"gloo|Connection (closed|reset)|Timed out waiting|Application timeout|ncclRemoteError|retrieving ncclUniqueId"
    r"|NCCL communicator was aborted|collective operation timeout|(?s:NCCL.*Connection (refused|timed out))"
)
SIGNAL_HINTS = {
    signal.SIGKILL: " If nobody sent it, the machine ran out of memory: lower data.micro_batch_size.",
    signal.SIGBUS: " Shared memory may be full: enlarge /dev/shm, or set data.num_workers=0.",
}
FOR_THE_WEIGHTS = (  # Within a micro-batch, engine/out_of_memory.py gives other advice.
    "The weights, their gradients and the optimizer's state must fit. "
    "Set strategy=fsdp on several devices, train less with model.lora=true, or choose a smaller model.name."
)
ERROR_HINTS = {  # by a pattern in the error's text. The first that matches counts
    r"(?s)NCCL.*(/dev/shm|shared memory)": "Enlarge /dev/shm, as with Docker's --shm-size=8g.",
    r"(?s)NCCL.*invalid device ordinal": "If SLURM hides the other tasks' GPUs, add --gpu-bind=none.",
    r"NCCL error": "NCCL_DEBUG=INFO has NCCL say more, in each rank's log.",
    r"does not have a deterministic implementation": "Replace that operation, or set trainer.deterministic=warn.",
    r"BFloat16|mixed dtype": "If this is FSDP in bf16-mixed, set strategy.gather_in_bf16=false.",
    r"CUDA error": "CUDA reports errors late: CUDA_LAUNCH_BLOCKING=1 makes the traceback show the call that failed.",
}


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
        self.mark: Path | None = None  # a file of this start, which the next start removes

    def is_superseded(self) -> bool:
        """Whether the job has started again without this rank, as it does while a node is frozen or cut off."""
        try:
            if self.mark:
                self.mark.open().close()  # NFS would answer `exists` from its cache.
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return False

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


def lost_contact(error: BaseException) -> bool:
    """Whether this is the echo of another rank's trouble. NCCL's other errors are this rank's own."""
    if type(error).__name__ == "DistNetworkError":  # The store is gone with the rank that held it.
        return True
    return isinstance(error, RuntimeError) and bool(LOST_CONTACT.search(str(error)))


def cause(error: BaseException) -> str:
    """The line that says what went wrong. CUDA and torch put it first, and generic hints after it."""
    text = str(error).partition("\nException raised from")[0].strip()  # What follows is a stack of C++ frames.
    if "NCCL" in text and text.partition("Last error:")[2].strip():
        return " ".join(text.partition("Last error:")[2].split())
    lines = text.splitlines() or [""]
    if "Traceback (most recent call last)" in text:  # a loader worker's
        return lines[-1]
    return lines[0].partition(", but you set 'torch.use_deterministic_algorithms")[0]


def raised(beat: Heartbeat, error: BaseException, ranks: int) -> str:
    if isinstance(error, UserError):
        message = str(error).rpartition("UserError: ")[2].strip()  # A loader worker prepends its traceback.
        if ranks > 1:
            message += f" (Found by {beat.who()} {beat.when()}.)"
        return f"error: {message}"
    trace = "".join(traceback.format_exception(error))
    if is_out_of_memory(error):
        return (
            f"{trace}error: {beat.who()} ran out of memory {beat.when()}. {getattr(error, 'advice', FOR_THE_WEIGHTS)}"
        )
    summary = f"{type(error).__name__}: {cause(error)}"
    hints = [hint for pattern, hint in ERROR_HINTS.items() if re.search(pattern, str(error))]
    if hints:
        summary = f"{summary.rstrip('. ')}. {hints[0]}"
    return f"{trace}error: {beat.who()} failed {beat.when()}: {summary}"


def died(heartbeats: Heartbeats, rank: int, code: int | None = None) -> str:
    """`code` is its exit status, where that is known."""
    beat, hint = heartbeats.read(rank), ""
    if code is None:
        how = "died or was cut off"
    elif code < 0:
        how, hint = f"was killed by {signal.Signals(-code).name}", SIGNAL_HINTS.get(signal.Signals(-code), "")
    else:
        how = f"exited with code {code}"
    return f"{_stack(beat)}error: {beat.who()} {how}, last seen {beat.when()}.{hint} Its log: {heartbeats.log(rank)}"


def node_lost(heartbeats: Heartbeats, beats: list[Heartbeat]) -> str:
    """`beats` are the last ones of its ranks."""
    who = ", ".join(beat.who() for beat in beats)
    return f"{NODE_LOST} {who} died or went silent, last seen {beats[0].when()}. See {heartbeats.log(beats[0].rank)}"


def stalled(heartbeats: Heartbeats, beats: list[Heartbeat], silent: list[Heartbeat], symptom: str) -> str:
    """Ranks that wait have entered a collective which the culprit has not."""
    fewest = min(beat.collectives for beat in beats)
    behind = [beat for beat in beats if beat.collectives == fewest]
    culprits = silent or behind
    first = culprits[0]
    if silent:
        finding = f"{first.who()} is silent (stopped, dead or cut off), last seen {first.when()}."
    elif len(beats) == 1:
        finding = f"{first.who()} is stuck {first.when()}."
    elif len(behind) < len(beats):
        finding = f"{first.who()} is behind {first.when()}."
    else:
        culprits = [first]
        finding = (
            f"All {len(beats)} ranks are alive and at the same collective {first.when()}. Check the network "
            f"between {', '.join(sorted({beat.host for beat in beats}))}, and code that every rank runs."
        )
    if len(culprits) > 1:
        finding += f" The same goes for {', '.join(beat.who() for beat in culprits[1:])}."
    return f"{_stack(first)}error: {symptom} {finding} Each rank's stack is in {heartbeats.log(0).parent}."


def _stack(beat: Heartbeat) -> str:
    return f"Latest stack of rank {beat.rank} (most recent call last):\n{beat.stack}\n" if beat.stack else ""
