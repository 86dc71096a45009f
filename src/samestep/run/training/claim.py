"""What is known of a run's claim to equal bits before its first step."""

from torch import nn

from samestep.callbacks.claim import Claim
from samestep.checkpoint.state import RunState
from samestep.engine.reasons import UNORDERED, setting_reasons
from samestep.run.job import Job
from samestep.run.rerun.resume import Start


def open_claim(job: Job, start: Start, task: nn.Module, state: RunState) -> Claim:
    claim = Claim(job.arithmetic, state)
    on_gpu = job.device.type != "cpu"
    for reason in setting_reasons(job.config, on_gpu):
        claim.withdraw(reason)

    synchronised = [name for name, layer in task.named_modules() if isinstance(layer, nn.SyncBatchNorm)]
    if synchronised and not job.config.trainer.sync_batchnorm:
        claim.withdraw(f"the SyncBatchNorm {synchronised[0]} takes its statistics over the ranks. Use BatchNorm.")

    for reason in _earlier_reasons(start, on_gpu):
        claim.withdraw(reason, refusable=False)
    return claim


def _earlier_reasons(start: Start, on_gpu: bool) -> list[str]:
    """Against the steps that the run has taken. A release saved none, so its settings are asked too."""
    reasons = list(start.state.withdrawn)
    if not start.earlier or not start.step:
        return reasons
    if not start.earlier.config.trainer.deterministic:
        return [*reasons, UNORDERED]
    reasons += setting_reasons(start.earlier.config, on_gpu)
    if not start.earlier.fixed_order and not reasons:  # In the first release, the key only chose the kernels.
        return [UNORDERED]
    return reasons
