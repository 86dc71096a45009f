"""The calls of a step that involve other ranks, or compiled code.

Python's profiling hook sees a function under whatever name it was imported, replaces nothing, and so changes no bit.
"""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from samestep import torch_private
from samestep.adapter.seats import Rank

COLLECTIVES = {
    *("all_gather", "all_gather_into_tensor", "all_gather_object", "all_gather_single", "gather", "gather_object"),
    *("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor"),
    *("all_to_all", "all_to_all_single", "broadcast", "broadcast_object_list", "scatter", "scatter_object_list"),
    *("barrier", "irecv", "isend", "recv", "send"),
}
SIZES = {"get_world_size", "is_initialized", "world_size"}  # On one rank, they keep a collective from being called.
SEATED = {"global_rank", "local_rank"}
RANKS = {"get_rank", *SEATED}
LOGS = {"log", "log_dict"}
IS_ZERO = Rank.is_zero.__name__
WATCHED = COLLECTIVES | SIZES | RANKS | LOGS | {IS_ZERO, torch_private.COMPILED_CALL}
VIEW, HOOKS = "samestep.adapter.trainer_view", "samestep.adapter.hooks"
HOMES = (
    "torch.distributed.",
    "lightning.",
    "pytorch_lightning.",
    VIEW,
    Rank.__module__,
    "samestep.scores.logs",
    "samestep.engine.task",
)
COMPILED = "the step runs torch.compile, which chooses kernels by the shapes that a rank meets. Leave it out."

FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "lightning_utilities")  # These act for their caller.
LAYERS = ("torch.distributed.fsdp", torch_private.SYNC_BATCH_NORM)  # FSDP and SyncBatchNorm are known by other signs.
EXACT = ("samestep", "torchmetrics")  # Their collectives merge scores.
ASK_FOR_THEMSELVES = (*FRAMEWORKS, *EXACT, "accelerate", "peft", "transformers")  # such as whether to print


class Question(NamedTuple):
    name: str
    frame: FrameType
    line: int


class Calls:
    """`report` gets a reason, and whether the step works together with other ranks.

    `on_collective` gets the name of one that is about to be called, and that of its caller.
    """

    def __init__(self, report: Callable[[str, bool], None], on_collective: Callable[[str, str], None]) -> None:
        self.report = report
        self.on_collective = on_collective
        self.is_seated: Callable[[], bool] = lambda: False  # whether a module's rank is its micro-batch's number
        self.met_compiled = False  # The compiler would trace the hook too.
        self.takers: set[int] = set()  # the ids of the objects whose methods have called `next`
        self.questions: list[Question] = []  # about the ranks. What follows one may show it to be harmless.

    @contextlib.contextmanager
    def watching(self, part: str) -> Iterator[None]:
        if sys.getprofile():  # There is one hook, and a profiler's could not be given back.
            yield
            return
        sys.setprofile(self._hook)
        try:
            yield
        finally:
            sys.setprofile(None)
            questions, self.questions = self.questions, []
        for name, frame, _ in questions:
            if name in SEATED and self.is_seated():
                continue
            self.report(
                f"{part} asks for {name} in {frame.f_code.co_qualname}, and so may differ by rank. "
                "Leave the ranks out of it, or ask trainer.is_global_zero if only one should write.",
                name in SIZES,
            )

    def _hook(self, call: FrameType, event: str, function: Any) -> None:
        if function is next and _package(call) not in ASK_FOR_THEMSELVES:
            self.takers.add(id(call.f_locals.get("self")))
        if event != "call" or call.f_code.co_name not in WATCHED:
            return
        if torch_private.is_compiled_call(call):
            sys.setprofile(None)
            self.met_compiled = True
            self.report(COMPILED, False)
        elif call.f_back and call.f_globals.get("__name__", "").startswith(HOMES):
            self._on_call(call, call.f_back)

    def _on_call(self, call: FrameType, caller: FrameType) -> None:
        name = call.f_code.co_name
        if name in COLLECTIVES:
            if call.f_globals["__name__"] != VIEW:  # That one joins all micro-batches.
                self._on_collective(name, caller)
        elif name in LOGS:  # Its arguments, as in sync_dist=world_size > 1, stand on its line or below.
            self.questions = [it for it in self.questions if it.frame is not caller or it.line < caller.f_lineno]
        elif name == IS_ZERO:
            if self.questions and self.questions[-1].name in RANKS:
                self.questions.pop()
        elif (name, call.f_globals["__name__"]) != ("world_size", VIEW):  # That one follows the micro-batches.
            self._on_question(name, caller)

    def _on_collective(self, name: str, caller: FrameType) -> None:
        while caller.f_back and _package(caller) in FRAMEWORKS:
            if caller.f_globals["__name__"].startswith(LAYERS):
                return
            caller = caller.f_back
        if _package(caller) not in EXACT:
            self.on_collective(name, caller.f_code.co_qualname)

    def _on_question(self, name: str, caller: FrameType) -> None:
        if _package(caller) in ASK_FOR_THEMSELVES:
            return
        is_in_hook = any(frame.f_globals.get("__name__") == HOOKS for frame, _ in traceback.walk_stack(caller))
        if not is_in_hook:  # A callback asks whether it is the one to write.
            self.questions.append(Question(name=name, frame=caller, line=caller.f_lineno))


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]
