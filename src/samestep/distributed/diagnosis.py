"""Putting a failure into words that name the first culprit."""

import re
import signal
import traceback

from samestep.distributed.heartbeats import Heartbeat, Heartbeats
from samestep.errors import UserError

LOST_CONTACT = re.compile(r"gloo|NCCL|Connection (closed|reset)|Timed out waiting|Application timeout")
SIGNAL_HINTS = {
    signal.SIGKILL: " If nobody sent it, the machine ran out of memory: lower data.micro_batch_size.",
    signal.SIGBUS: " Shared memory may be full: enlarge /dev/shm, or set data.num_workers=0.",
}


def lost_contact(error: BaseException) -> bool:
    """Whether this is a failed collective, which is mostly the echo of another rank's trouble."""
    return isinstance(error, RuntimeError) and bool(LOST_CONTACT.search(str(error)))


def raised(beat: Heartbeat, error: BaseException, ranks: int) -> str:
    if isinstance(error, UserError):
        message = str(error).rpartition("UserError: ")[2].strip()  # A loader worker prepends its traceback.
        return f"error: {message}" + (f" (Found by {beat.who()} {beat.when()}.)" if ranks > 1 else "")
    trace = "".join(traceback.format_exception(error))
    summary = f"{type(error).__name__}: {str(error).strip().splitlines()[-1] if str(error).strip() else ''}"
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
    elif len(behind) < len(beats) or len(beats) == 1:
        finding = f"{first.who()} is {'behind' if len(beats) > 1 else 'stuck'} {first.when()}."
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
