"""Lightning's loggers, which take no secret among their hyperparameters, whether we log those or a task does."""

from typing import Any

from lightning.pytorch import loggers

from samestep import redact


class WithoutSecrets(loggers.Logger):
    """It takes no secret among its hyperparameters, whether we log those or a task does."""

    def log_hyperparams(self, params: Any = None, *args: Any, **kwargs: Any) -> None:
        super().log_hyperparams(redact.stored(params), *args, **kwargs)  # type: ignore[safe-super]


class TensorBoardLogger(WithoutSecrets, loggers.TensorBoardLogger):
    pass


class CSVLogger(WithoutSecrets, loggers.CSVLogger):
    pass
