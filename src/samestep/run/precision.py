"""The arithmetic of a job on its device."""

import torch
from lightning.pytorch.plugins import DoublePrecision, MixedPrecision, Precision

from samestep.config.schema import TrainerSettings


def precision_plugin(precision: str, device: torch.device) -> Precision:
    """Given a name, Lightning would run bf16 for 16-mixed on a CPU, and refuse 64-true under FSDP."""
    if precision == "16-mixed":
        return MixedPrecision("16-mixed", device.type, torch.amp.GradScaler(device.type))
    if precision == "bf16-mixed":
        return MixedPrecision("bf16-mixed", device.type)
    return DoublePrecision() if precision == "64-true" else Precision()


def set_tf32(trainer: TrainerSettings) -> None:
    """By the older switches, because Lightning and others read those, and torch refuses a mix of old and new."""
    if trainer.tf32 is not None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = trainer.tf32
