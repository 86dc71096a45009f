"""The settings that prevent equal bits on other ranks, and the refusal of any reason. Nothing here imports torch.

A reason is a text that follows "because": its cause, and then its fix as a sentence.
"""

from samestep.engine.settings import TaskConfig
from samestep.errors import UserError

SHARDED = "with strategy=fsdp, the collectives add in an order that follows the ranks. Use DDP if the model fits."
UNORDERED = "the run has taken steps with trainer.deterministic=false. Only a new run can give the same bits."
BENCHMARK = "cuDNN's benchmark (trainer.benchmark) chooses kernels by their speed. Turn it off."


def setting_reasons(config: TaskConfig, on_gpu: bool) -> list[str]:
    reasons = []
    if config.strategy.name == "fsdp":
        reasons.append(SHARDED)
    if config.trainer.sync_batchnorm:
        reasons.append("trainer.sync_batchnorm takes BatchNorm's statistics over the ranks. Set it to false.")
    if config.strategy.compression:
        reasons.append("strategy.compression rounds the gradient of each rank. Set it to null.")
    if config.strategy.compile:
        reasons.append("strategy.compile chooses kernels by the shapes that a rank meets. Set it to false.")
    if config.trainer.get("benchmark") and on_gpu:
        reasons.append(BENCHMARK)
    return reasons


def refuse(reason: str) -> None:
    """For `trainer.deterministic=true`, under which FSDP only withdraws the claim."""
    if reason != SHARDED:
        raise UserError(
            f"trainer.deterministic=true cannot give the same bits, because {reason} "
            "To go on without them, set trainer.deterministic=warn."
        )
