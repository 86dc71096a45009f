"""The calls of a step that involve other ranks, or compiled code.

Python's profiling hook sees a function under whatever name it was imported, replaces nothing, and so changes no bit.
"""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from samestep import torch_private

COLLECTIVES = {
    *("all_gather", "all_gather_into_tensor", "all_gather_object", "all_gather_single", "gather", "gather_object"),
    *("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor"),
    *("all_to_all", "all_to_all_single", "broadcast", "broadcast_object_list", "scatter", "scatter_object_list"),
    *("barrier", "irecv", "isend", "recv", "send"),
}
SIZES = {"get_world_size", "is_initialized", "world_size"}  # On one rank, they keep a collective from being called.
RANKS = {"get_rank", "global_rank", "local_rank"}
WATCHED = COLLECTIVES | SIZES | RANKS | {torch_private.COMPILED_CALL}
HOMES = ("torch.distributed.", "lightning.", "pytorch_lightning.", "samestep.adapter.trainer_view")
HOOKS = "samestep.adapter.hooks"
COMPILED = "the step runs torch.compile, which chooses kernels by the shapes that a rank meets. Leave it out."

FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "lightning_utilities")  # These act for their caller.
EXACT = ("samestep", "torchmetrics")  # Their collectives merge scores.
ASK_FOR_THEMSELVES = (*FRAMEWORKS, *EXACT, "accelerate", "peft", "transformers")  # such as whether to print


class Calls:
    """`report` gets a reason, and whether the step works together with other ranks."""

    def __init__(self, report: Callable[[str, bool], None]) -> None:
        self.report = report
        self.met_compiled = False  # The compiler would trace the hook too.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if sys.getprofile():  # There is one hook, and a profiler's could not be given back.
            yield
            return
        sys.setprofile(self._hook)
        try:
            yield
        finally:
            sys.setprofile(None)

    def _hook(self, call: FrameType, event: str, _: Any) -> None:
        if event != "call" or call.f_code.co_name not in WATCHED:
            return
        name, caller = call.f_code.co_name, call.f_back
        if torch_private.is_compiled_call(call):
            sys.setprofile(None)
            self.met_compiled = True
            self.report(COMPILED, False)
        elif caller and call.f_globals.get("__name__", "").startswith(HOMES):
            if name in COLLECTIVES:
                self._on_collective(name, caller)
            else:
                self._on_question(name, caller)

    def _on_collective(self, name: str, caller: FrameType) -> None:
        while caller.f_back and _package(caller) in FRAMEWORKS:
            caller = caller.f_back
        if _package(caller) not in EXACT:
            self.report(
                f"the step calls the collective {name} in {caller.f_code.co_qualname}, which joins only the "
                "micro-batches that run at once. Compute the loss from one micro-batch alone.",
                True,
            )

    def _on_question(self, name: str, caller: FrameType) -> None:
        if _package(caller) in ASK_FOR_THEMSELVES:
            return
        is_in_hook = any(frame.f_globals.get("__name__") == HOOKS for frame, _ in traceback.walk_stack(caller))
        if not is_in_hook:  # A callback asks whether it is the one to write.
            self.report(
                f"the step asks for {name} in {caller.f_code.co_qualname}, and so may differ by rank. "
                "Leave the ranks out of it, or ask trainer.is_global_zero if only one should write.",
                name in SIZES,
            )


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]
