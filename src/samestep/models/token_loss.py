"""A Hugging Face decoder's summed loss, with logits only where there is a target."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.data.text.causal import IGNORED
from samestep.engine.step import at_least_float32
from samestep.models.chunked_loss import Scaling, chunked_cross_entropy
from samestep.models.experts import asks_for_balance, balancing_loss

log = logging.getLogger(__name__)
TINY, HUGE = 2.0**-60, 2.0**60  # A cap leaves the first as it is, and turns the second into the cap itself.


class TokenLoss:
    """The model runs its own forward pass, in which two hooks take the head's input and make the loss the output.

    So the loss is taken while FSDP has gathered the head, and FSDP sees it as the output. That leaves out whatever the
    model does to its logits after the head. A probe finds out what this is. A model that does more than to scale and
    cap them computes all its logits.

    In training, a mixture of experts with `output_router_logits` adds its balancing loss, as it does when given labels.
    That is a mean over the micro-batch, so it counts once for each target.
    """

    def __init__(self, model: nn.Module, compiled: bool = False, balances: bool = True) -> None:
        self.model: Any = model
        self.balances = balances and asks_for_balance(getattr(model, "config", None))
        self.head: Any = getattr(model, "get_output_embeddings", lambda: None)()
        self.may_be_sparse = not compiled  # torch.compile takes no sparse gradient.
        self.own_hooks: list[int] = []
        self.targets: Tensor | None = None  # during a call
        self.hidden: Tensor | None = None
        self.tied_weight: Tensor | None = None

    def __call__(self, inputs: Mapping[str, Tensor], targets: Tensor) -> Tensor:
        """`targets` holds the token to predict at each position, or IGNORED."""
        if self.head is None or self._is_watched() or not self.scaling:
            output = self.model(**inputs, use_cache=False)
            logits = at_least_float32(output.logits)
            loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum", ignore_index=IGNORED)
            return self._balanced(loss, output, (targets != IGNORED).sum())
        self.positions, self.targets = _positions(targets), targets
        try:
            with self._sparse_lookup():
                return self.model(**inputs, use_cache=False)
        finally:
            self.targets = self.hidden = self.tied_weight = None

    def _balanced(self, loss: Tensor, output: Any, targets: Tensor | int) -> Tensor:
        if not (self.balances and self.model.training):
            return loss
        balance = balancing_loss(self.model, output)
        if balance is None:
            log.warning("warning: output_router_logits has no effect, because this model computes no balancing loss.")
            self.balances = False
            return loss
        return loss + balance * targets

    @cached_property
    def scaling(self) -> Scaling | None:
        """What the model does to its head's output, or None if the chunked loss cannot do the same."""
        found = _probe(self.model, self.head)
        if not found:
            log.info("note     this model does more to its logits than to scale and cap them, so all are computed")
            return None
        # The hooks stay, because torch.compile does not notice those that come and go.
        handles = (
            self.head.register_forward_pre_hook(self._take_hidden),
            self.model.register_forward_hook(self._give_loss, prepend=True),
        )
        self.own_hooks = [handle.id for handle in handles]
        return found

    @contextlib.contextmanager
    def _sparse_lookup(self) -> Iterator[None]:
        """A tied embedding then adds its few rows to the head's gradient, and makes no dense one of its own.

        The sum is dense as before. On a CPU, each new matrix of that size costs a few percent of a micro-batch.
        """
        embedding = self.model.get_input_embeddings()
        plain = isinstance(embedding, nn.Embedding) and not embedding.sparse and type(self.head) is nn.Linear
        if not (plain and embedding.weight is self.head.weight and embedding.weight.is_cpu and self.may_be_sparse):
            yield
            return
        embedding.sparse = True
        try:
            with embedding.register_forward_pre_hook(self._alias_weight):
                yield
        finally:
            embedding.sparse = False

    def _alias_weight(self, *_: Any) -> None:
        """Autograd adds a sparse and a dense gradient in place only if the sparse one comes first.

        It works from the newest node back. So the head's gradient goes through one that is older than the lookup.
        """
        self.tied_weight = torch.ops.aten.alias(self.head.weight)

    def _is_watched(self) -> bool:
        """Whether the user has a hook that expects to see all logits."""
        hooks = self.model._forward_hooks | self.head._forward_hooks | self.head._forward_pre_hooks
        return any(
            number not in self.own_hooks and not getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")
            for number, hook in hooks.items()
        )

    @torch.compiler.disable
    def _take_hidden(self, head: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        if self.targets is None:
            return None
        (self.hidden,) = arguments  # [rows, positions, width]
        return (self.hidden[:, :0],)

    @torch.compiler.disable
    def _give_loss(self, _model: nn.Module, _arguments: Any, output: Any) -> Tensor | None:
        hidden, targets, self.targets = self.hidden, self.targets, None
        if targets is None:
            return None
        assert hidden is not None and self.scaling
        hidden, targets = hidden.flatten(0, 1).index_select(0, self.positions), targets.flatten()[self.positions]
        loss = chunked_cross_entropy(hidden, targets, self.head, self.scaling, self.tied_weight)
        return self._balanced(loss, output, len(targets))


def note_positions(on_host: Tensor, moved: Tensor) -> None:
    """Keep with the `moved` targets where they are. To find that out on a GPU, the host would have to wait for it."""
    if not (moved.is_cpu or moved.is_inference()):
        found = _positions(on_host).to(moved.device, non_blocking=True)
        moved.noted_positions = found, moved._version  # type: ignore[attr-defined]


def _positions(targets: Tensor) -> Tensor:
    noted, version = getattr(targets, "noted_positions", (None, None))
    if noted is not None and version == targets._version:
        return noted
    return (targets.flatten() != IGNORED).nonzero()[:, 0]


def _probe(model: Any, head: nn.Module) -> Scaling | None:
    """Give the model made-up outputs of its head, read its scaling from two of them, and check that on all others."""
    given: list[Tensor] = []

    def replace(_: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        values = torch.randn(output.shape, generator=generator, dtype=torch.float64, device="cpu") * 30
        values.view(-1)[:2] = torch.tensor([TINY, HUGE])
        values = values.to(torch.promote_types(output.dtype, torch.float32))
        if len(arguments) == 1 and arguments[0].shape[:-1] == output.shape[:-1] == tokens.shape:
            given.append(values)
        return values.to(output.device, copy=True)

    tokens = torch.tensor([[1, 2, 3], [3, 1, 2]], device=next(model.parameters()).device)
    with head.register_forward_hook(replace), _leaving_no_trace(model):
        logits = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits.cpu()
    if len(given) != 1 or logits.shape != given[0].shape:
        return None
    of_tiny, of_huge = logits.flatten()[:2].tolist()
    factor, tolerance = of_tiny / TINY, 16 * torch.finfo(logits.dtype).eps
    found = Scaling(1.0 if abs(factor - 1) < tolerance else factor, of_huge if 0 < of_huge < HUGE**0.5 else None)
    expected = found.apply(given[0].double())
    return found if torch.allclose(logits.double(), expected, rtol=tolerance, atol=0) else None


@contextlib.contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """A process probes within its first micro-batch, which must compute the same as it would in an unbroken run."""
    modes = {module: module.training for module in model.modules()}
    device = next(model.parameters()).device
    random_state = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
    model.eval()
    with torch.no_grad(), random_state, torch.compiler.set_stance("force_eager"):
        yield
    torch.clear_autocast_cache()  # A cast that was made without a gradient must not be used again.
    for module, mode in modes.items():
        module.training = mode
