"""A step that cannot be made independent of the layout runs as under DDP: with one micro-batch on each rank."""

from samestep.batching.loader import Step, TrainingData
from samestep.collectives import ranks
from samestep.errors import UserError

ONE_EACH = "one micro-batch on each rank, with no accumulation and no token budget"
INSTEAD = "Use self.all_gather(..., sync_grads=True) in a LightningModule, or encode and batch_loss in a Task"
IN_A_METHOD = "Change it in a method that takes the batch's tensors, which is then called once for the whole batch"


def collective_reason(name: str, caller: str) -> str:
    return f"the step calls the collective {name} in {caller}, which joins only what runs at once. {INSTEAD}."


def check_collective(name: str, caller: str, step: Step, data: TrainingData) -> None:
    """Before it is called, because one with tensors of unequal sizes ends the process."""
    found, whole = f"{caller} calls torch.distributed's {name}", data.settings.global_batch_size
    if name != "barrier" and (step.leaves > ranks() or data.layout.micro_batches != ranks()):
        raise UserError(f"{found}, which needs {ONE_EACH}. Run it so. {INSTEAD}, to run on any layout.")
    if not name.startswith(("all_gather", "gather", "all_to_all", "reduce_scatter")) or name.endswith("object"):
        return
    last = 0 if data.plan.drop_last else len(data.splits["train"]) % whole
    if whole % ranks() or last % ranks() or not step.is_even:
        fix = "data.drop_last=true" if last % ranks() and not whole % ranks() else "a global batch that they divide"
        raise UserError(
            f"{found}, which needs as many samples on each rank, and {ranks()} ranks get unequal shares of "
            f"{whole if whole % ranks() else last or whole}. Set {fix}. {INSTEAD}, to run with any batch."
        )


def state_reason(path: str, is_number: bool, step: Step) -> str:
    """One number, such as a smoothed loss, does not stop a run. It moves once, by one micro-batch."""
    if step.leaves > ranks() and not is_number:
        raise UserError(
            f"each micro-batch changes {path} in its own way, which needs {ONE_EACH}. Run it so. "
            f"{IN_A_METHOD}, to run on any layout."
        )
    return f"the step computes {path} from one micro-batch alone. {IN_A_METHOD}."
