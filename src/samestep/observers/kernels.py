"""Hearing of an operation without a deterministic kernel, of which torch only warns so that the run goes on."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

COMPLAINT = r"(?s)(.+?) (does not have a deterministic implementation|defaults to a non-deterministic algorithm)"


class Complaints:
    """torch gives the warnings of autograd's threads in the thread that has called `backward`."""

    def __init__(self, report: Callable[[str], None]) -> None:
        """`report` gets the operation's name."""
        self.report = report
        self.filter_warnings = warnings.filterwarnings
        self.own_filter: Any = None
        self.own_display: Any = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Meanwhile, no filter that is added comes before ours."""
        setters = {name: getattr(warnings, name) for name in ("filterwarnings", "simplefilter")}
        display = warnings.showwarning
        for name, setter in setters.items():
            setattr(warnings, name, self._followed_by_ours(setter))
        self.renew()
        try:
            yield
        finally:
            vars(warnings).update(setters, showwarning=display)

    def renew(self) -> None:
        """Other code may have taken the display of warnings over, as `logging.captureWarnings` does."""
        if warnings.showwarning is not self.own_display:
            warnings.showwarning = self.own_display = partial(self._show, warnings.showwarning)
        self._come_first()

    def _come_first(self) -> None:
        if not warnings.filters or warnings.filters[0] is not self.own_filter:
            self.filter_warnings("always", COMPLAINT)
            self.own_filter = warnings.filters[0]

    def _followed_by_ours(self, setter: Callable[..., None]) -> Callable[..., None]:
        @wraps(setter)
        def set_filter(*arguments: Any, **options: Any) -> None:
            setter(*arguments, **options)
            self._come_first()

        return set_filter

    def _show(self, show_others: Callable[..., None], message: Warning | str, *arguments: Any, **options: Any) -> None:
        found = re.match(COMPLAINT, str(message))
        if found:
            self.report(found[1])
        else:
            show_others(message, *arguments, **options)
