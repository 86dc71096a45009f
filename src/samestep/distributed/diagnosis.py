"""Putting a failure into words that name the first culprit. The launcher uses this too, and imports no torch."""

import re
import signal
import traceback

from samestep.distributed.heartbeats import Heartbeat, Heartbeats
from samestep.errors import UserError, is_out_of_memory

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
