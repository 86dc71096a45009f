"""Lightning's warnings about the user's model, optimizer and callbacks become ours. All others stay in the log."""

import logging
import re
import traceback
import warnings
from typing import Any

log = logging.getLogger(__name__)
ABOUT_THE_MODEL = re.compile(r"(lightning\.pytorch|pytorch_lightning)\.(core|callbacks|loops)\.")
NOISE = re.compile(  # of what samestep does in Lightning's place
    r"smaller than the logging interval|resuming from a checkpoint that ended before|`max_epochs` was not set"
    r"|predict returned None|Couldn't infer the batch indices|You need to call `lr_scheduler\.step"
)
BROADCAST = "Using a target size"  # torch's warning that a loss compares each prediction with every target


def pass_on_lightnings_warnings() -> None:
    show = warnings.showwarning

    def showwarning(message: Warning | str, category: type[Warning], *arguments: Any, **options: Any) -> None:
        show(message, category, *arguments, **options)
        text = " ".join(str(message).split())
        if text.startswith(BROADCAST):
            log.warning(f"warning: torch says: {text}")
        elif ABOUT_THE_MODEL.match(_speaker()) and not NOISE.search(text):
            log.warning(f"warning: Lightning says: {text}")

    warnings.showwarning = showwarning


def _speaker() -> str:
    """The module that gives the warning under way. Its own file name is that of some caller further up."""
    for frame, _ in traceback.walk_stack(None):
        name = frame.f_globals.get("__name__", "")
        if name not in (__name__, "warnings", "_py_warnings") and not name.endswith(".rank_zero"):
            return name
    return ""
