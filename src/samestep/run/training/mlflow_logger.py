"""Lightning's MLflow logger, made fit for a run that is resumed. MLflow can neither change a parameter nor forget."""

import logging
from collections.abc import Mapping
from typing import Any

from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.utilities import rank_zero_only
from mlflow import MlflowClient, MlflowException

from samestep import redact

log = logging.getLogger(__name__)


class ResumingMLFlowLogger(MLFlowLogger):
    def __init__(self, step: int, run_id: str | None, **options: Any) -> None:
        """`step` is where the run starts. Only rank 0 is given a `run_id`."""
        self.step = step
        self.parameters: dict[str, str] = {}
        self.logged: set[tuple[str, int, float]] = set()  # what a killed run logged after its checkpoint
        if run_id:
            client = MlflowClient(options.get("tracking_uri"))
            try:
                earlier = client.get_run(run_id).data
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                log.warning(f"warning: MLflow has no run {run_id} at logger.tracking_uri, so a new one is started.")
                run_id = None
            else:
                self.parameters = earlier.params
                points = (point for name in earlier.metrics for point in client.get_metric_history(run_id, name))
                self.logged = {(point.key, point.step, point.value) for point in points if point.step >= step}
                client.update_run(run_id, "RUNNING")
        super().__init__(run_id=run_id, **options)

    @rank_zero_only
    def log_hyperparams(self, params: Any) -> None:
        """A parameter keeps its first value. A later one becomes a tag that names its step."""
        params = redact.stored(params)
        super().log_hyperparams({key: value for key, value in params.items() if key not in self.parameters})
        for key, value in params.items():
            if key in self.parameters and str(value)[:250] != self.parameters[key]:  # Lightning cuts values there.
                self.experiment.set_tag(self.run_id, f"{key} after step {self.step}", value)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        super().log_metrics(
            {key: value for key, value in metrics.items() if (key, step, value) not in self.logged}, step
        )
