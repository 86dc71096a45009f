"""Lightning's W&B logger, made fit for an offline run that is resumed."""

import sys
from pathlib import Path

from lightning.pytorch.loggers import WandbLogger

from samestep import atomic, redact
from samestep.report.records import read_lines
from samestep.run.loggers.redacted import WithoutSecrets

CLOSED = "lines_logged"  # in the folder of a start that ended in good order: the lines of metrics.jsonl by then


class ResumingWandbLogger(WithoutSecrets, WandbLogger):
    """Offline, each start writes a folder of its own.

    That of a killed start lacks what was still buffered, and holds steps that will be taken again. So it is set aside,
    and the next start logs those steps anew from metrics.jsonl.
    """

    lines_logged: int | None = None  # those of metrics.jsonl that need not be logged again. None: all

    def open(self) -> str:
        """On rank 0. Returns the run's id."""
        sys.argv[1:] = map(redact.override, sys.argv[1:])  # W&B records the command line,
        run = self.experiment
        redact.mask(sys.stdout, sys.stderr)  # and the console, which it now sees before the earlier mask does.
        if run.offline:
            own, self.lines_logged = Path(run.dir).parent, 0
            for folder in sorted(own.parent.glob(f"offline-run-*-{run.id}*")):
                if (folder / CLOSED).exists():
                    self.lines_logged = int((folder / CLOSED).read_text())
                elif folder != own:
                    (own.parent / "killed").mkdir(exist_ok=True)  # `wandb sync` looks no deeper than one folder.
                    folder.rename(own.parent / "killed" / folder.name)
        return run.id

    def close(self) -> None:
        run = self.experiment
        own, offline = Path(run.dir).parent, run.offline
        run.finish()
        if offline:
            atomic.write_text(own / CLOSED, str(len(read_lines(Path(str(self.save_dir), "metrics.jsonl")))))
