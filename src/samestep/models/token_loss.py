"""A Hugging Face decoder's summed loss, with logits only where there is a target, and a chunk of them at a time.

The summed cross-entropy of a language model's head, with the logits of only one chunk of tokens at a time.

torch's `linear_cross_entropy` works in the same way. But it cannot cap logits, and is missing from the older versions
of torch that samestep supports.
"""

import contextlib
import logging
import math
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from samestep import torch_private
from samestep.data.text.causal import IGNORED
from samestep.engine.step import at_least_float32
from samestep.errors import UserError

log = logging.getLogger(__name__)

CPU_CHUNK, GPU_CHUNK = 256, 1024  # tokens: enough for a matrix product to run at full speed
COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef")
TINY, HUGE = 2.0**-60, 2.0**60  # A cap leaves the first as it is, and turns the second into the cap itself.


class Scaling(NamedTuple):
    """What a model does to its head's output: it multiplies by `factor`, and may then bend it to stay within `cap`."""

    factor: float = 1.0
    cap: float | None = None

    def apply(self, logits: Tensor) -> Tensor:
        if self.cap:
            return torch.tanh(logits * (self.factor / self.cap)) * self.cap
        return logits if self.factor == 1 else logits * self.factor


def chunked_cross_entropy(
    hidden: Tensor, targets: Tensor, head: nn.Module, scaling: Scaling, alias: Tensor | None = None
) -> Tensor:
    """`hidden` is [tokens, width], and `targets` is [tokens]. An `alias` of the head's weight takes its gradient."""
    kind = hidden.device.type
    narrowed = torch.is_autocast_enabled(kind) and hidden.dtype != torch.float64
    dtype = torch.get_autocast_dtype(kind) if narrowed else hidden.dtype
    # A gradient in float16 needs the loss scale, which is known only in the backward pass.
    if type(head) is nn.Linear and "forward" not in vars(head) and dtype != torch.float16:
        weight = head.weight if alias is None else alias
        return _LinearLoss.apply(hidden, weight, head.bias, targets, scaling, dtype, torch.is_grad_enabled())
    # Any other head, such as one with adapters, runs again in the backward pass.
    loss_of = partial(checkpoint, _loss_of_chunk, head, scaling, use_reentrant=False)
    return torch.stack([loss_of(hidden[rows], targets[rows]) for rows in _chunks(hidden)]).sum()


def _loss_of_chunk(head: nn.Module, scaling: Scaling, hidden: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(scaling.apply(at_least_float32(head(hidden))), targets, reduction="sum")


def _chunks(hidden: Tensor) -> list[slice]:
    """Of nearly one size. There is always one, so that a batch without a target gives gradients of zero."""
    tokens = len(hidden)
    count = max(1, math.ceil(tokens / (CPU_CHUNK if hidden.is_cpu else GPU_CHUNK)))
    return [slice(number * tokens // count, (number + 1) * tokens // count) for number in range(count)]


class _LinearLoss(torch.autograd.Function):
    """It takes the gradients while it has each chunk's logits, so that none are computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *options: Any) -> Any:
        ctx.scaling, ctx.dtype, with_gradients = options
        ctx.save_for_backward(hidden, weight, bias, targets)
        wanted = [needed and with_gradients for needed in ctx.needs_input_grad[:3]]
        loss, ctx.gradients = _loss_and_gradients(hidden, weight, bias, targets, ctx.scaling, ctx.dtype, wanted)
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> Any:
        gradients, ctx.gradients = ctx.gradients, None  # They are as large as the head, and so are not copied.
        if gradients is None:  # The graph was retained for a second pass.
            hidden, weight, bias, targets = ctx.saved_tensors
            wanted = ctx.needs_input_grad[:3]
            _, gradients = _loss_and_gradients(hidden, weight, bias, targets, ctx.scaling, ctx.dtype, wanted)
        return *(None if gradient is None else gradient.mul_(factor) for gradient in gradients), None, None, None, None


def _loss_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    scaling: Scaling,
    dtype: torch.dtype,
    wanted: list[bool],
) -> tuple[Tensor, list[Tensor | None]]:
    """The gradients are those of `hidden`, `weight` and `bias`, where `wanted`. Matrices are multiplied in `dtype`."""
    wide = torch.promote_types(dtype, torch.float32)
    loss = hidden.new_zeros((), dtype=wide)
    of_hidden = torch.empty_like(hidden, dtype=wide) if wanted[0] else None
    of_bias = weight.new_zeros(len(weight), dtype=wide) if wanted[2] else None
    of_weight = None
    hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    with torch.autocast(hidden.device.type, enabled=False):
        for rows in _chunks(hidden):
            right = targets[rows, None]
            logits = scaling.apply(F.linear(hidden[rows], weight, bias).to(wide))  # [chunk, vocabulary]
            slope = (logits / scaling.cap).square_().neg_().add_(1) if scaling.cap and any(wanted) else None
            # One buffer becomes, in turn, the logits less their largest, the softmax, and the loss's gradient.
            right_logits = logits.sub_(logits.amax(1, keepdim=True)).gather(1, right)
            sums = logits.exp_().sum(1, keepdim=True)
            loss += (sums.log() - right_logits).sum()
            if any(wanted):
                logits.div_(sums).scatter_(1, right, right_logits.exp() / sums - 1)
                if slope is not None:
                    logits.mul_(slope)
                if scaling.factor != 1:
                    logits.mul_(scaling.factor)
                if of_bias is not None:
                    of_bias += logits.sum(0)
                logits = logits.to(dtype)
                if of_hidden is not None:
                    of_hidden[rows] = logits @ weight
                if wanted[1]:
                    of_weight = _add_product(of_weight, logits.T, hidden[rows], wide)
            del logits, slope  # before the next chunk's are made
    return loss, [of_hidden, of_weight, of_bias]


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    if total is None:
        return (left @ right).to(dtype)
    return total.addmm_(left, right) if left.dtype == dtype else total.add_(left @ right)


def asks_for_balance(config: Any) -> bool:
    return bool(_asking_parts(config))


@contextlib.contextmanager
def without_balance(config: Any) -> Iterator[None]:
    """For generation, in which transformers fails to compute the loss from the second token on."""
    parts = _asking_parts(config)
    for part in parts:
        part.output_router_logits = False
    try:
        yield
    finally:
        for part in parts:
            part.output_router_logits = True


def _asking_parts(config: Any) -> list[Any]:
    parts = [config, config.get_text_config()] if hasattr(config, "get_text_config") else []
    return [part for part in parts if getattr(part, "output_router_logits", False)]


def balancing_loss(model: Any, output: Any) -> Tensor | None:
    """What transformers adds to the mean cross-entropy. It leaves out the padding that the attention mask marks."""
    loss = getattr(output, "aux_loss", None)
    if not isinstance(loss, Tensor):  # Some families, such as DeepSeek-V3, are balanced in another way.
        return None
    for holder in (model, model.config.get_text_config()):
        for name in COEFFICIENTS:
            if hasattr(holder, name):
                return getattr(holder, name) * at_least_float32(loss)
    raise UserError(
        f"{type(model).__name__} gives a balancing loss, but has no {' or '.join(COEFFICIENTS)} to weigh it by. "
        "Set model.options.output_router_logits=false, or add the loss in a `measure` of your own."
    )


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
        hooks = torch_private.forward_hooks(self.model) | torch_private.forward_hooks(self.head)
        hooks |= torch_private.forward_pre_hooks(self.head)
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
        moved.noted_positions = found, torch_private.version(moved)  # type: ignore[attr-defined]


def _positions(targets: Tensor) -> Tensor:
    noted, version = getattr(targets, "noted_positions", (None, None))
    if noted is not None and version == torch_private.version(targets):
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
