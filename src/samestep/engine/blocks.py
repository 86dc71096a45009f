"""A model's repeated blocks: the units that are sharded, and whose activations are recomputed."""

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

STACKS = (nn.Sequential, nn.ModuleList)


def blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost composite members of any stack, such as a ResNet's bottlenecks or a transformer's layers."""
    found = []
    for child in module.children():
        inner = blocks(child)
        composite = any(list(part.parameters()) for part in child.children())
        a_stack_itself = isinstance(child, nn.ModuleList) or (isinstance(child, nn.Sequential) and inner)
        if isinstance(module, STACKS) and composite and not a_stack_itself:
            found.append(child)
        else:
            found += inner
    return list(dict.fromkeys(found))


def recompute_activations(model: nn.Module) -> int:
    """Returns the number of blocks. Their second pass moves BatchNorm's statistics, which the step then overwrites."""
    found = blocks(model)
    for block in found:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return len(found)
