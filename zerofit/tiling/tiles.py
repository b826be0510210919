"""The two ways to run a function on tiles. Its inputs and its output have a row for each token."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import get_device_states, set_device_states

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.parallel.early_save import save_early
from zerofit.tiling.gradients import GradientSums, leaves_of

PerToken = Callable[..., Tensor]


class _OfThread(threading.local):
    is_in_tile = is_one_of_several = False
    most_tiles: int | None = None
    tiles_for_each: float = 1


_running = _OfThread()


def is_in_tile() -> bool:
    return _running.is_in_tile


def is_in_one_of_several() -> bool:
    """Then what is allocated now would be no larger for more tokens."""
    return _running.is_one_of_several


@contextmanager
def in_tile(*, of_several: bool = False) -> Iterator[None]:
    before = _running.is_in_tile, _running.is_one_of_several
    _running.is_in_tile, _running.is_one_of_several = True, of_several
    try:
        yield
    finally:
        _running.is_in_tile, _running.is_one_of_several = before


@contextmanager
def only_two_tiles() -> Iterator[None]:
    """For a trace on fake tensors, to which further tiles add time and no memory."""
    _running.most_tiles = 2
    try:
        yield
    finally:
        _running.most_tiles = None


def tiles_for_each_that_runs() -> float:
    """More than 1 only in a tile under `only_two_tiles`."""
    return _running.tiles_for_each if _running.is_in_tile else 1


def _spans(tokens: int, size: int) -> list[slice]:
    starts = range(0, max(tokens, 1), size)[: _running.most_tiles]
    _running.tiles_for_each = max(tokens / (len(starts) * size), 1)
    return [slice(start, start + size) for start in starts]


def _place(whole: Tensor | None, span: slice, part: Tensor, tokens: int) -> Tensor:
    if not isinstance(part, Tensor) or part.shape[:1] != (len(range(tokens)[span]),):
        found = f"shape {tuple(part.shape)}" if isinstance(part, Tensor) else f"a {type(part).__name__}"
        raise ZerofitError(f"A tiled function must return one tensor with a row for each token, but gave {found}.")
    if whole is None:
        with in_tile(of_several=False):
            whole = part.new_zeros(tokens, *part.shape[1:])
    whole[span] = part.detach()
    return whole


def _refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise ZerofitError("Tiling cannot differentiate twice, as create_graph=True asks. Turn tiling off for this.")


def _refuse_tensor_from_inside(*_: Any) -> NoReturn:
    raise ZerofitError(
        "The loss uses a tensor from inside a tiled module, as a hook on one of its layers may give. Only the "
        "module's output has a gradient. Turn tiling off for it, or detach that tensor."
    )


def _own_graph() -> saved_tensors_hooks:
    """The hooks of a checkpoint around this must not see a graph that is used up before it ends."""
    return saved_tensors_hooks(Tensor.detach, lambda saved: saved)


class _Surroundings:
    """The random state and autocast, as they are when this is made."""

    def __init__(self, like: Tensor) -> None:
        self._kind = kind = like.device.type
        self._on_cpu, self._on_devices = torch.get_rng_state(), get_device_states(like)
        self._autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    @contextmanager
    def again(self) -> Iterator[None]:
        with torch.random.fork_rng(self._on_devices[0]), torch.autocast(self._kind, *self._autocast):
            torch.set_rng_state(self._on_cpu)
            set_device_states(*self._on_devices, device_type=self._kind)
            yield


class _Recomputed(torch.autograd.Function):
    """Gives an output that has been made already its place in the graph."""

    @staticmethod
    def forward(context: Any, call: tuple[Any, ...], made: list[Tensor], saved: Tensor, *_sources: Tensor) -> Tensor:
        context.call, context.save = call, saved.grad_fn
        return made[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        _refuse_double_backward()
        (function, size, surroundings, leaves), inputs = context.call, context.save.saved_tensors
        tokens, sums = len(gradient), GradientSums()
        of_inputs: list[Tensor | None] = [None] * len(inputs)
        with surroundings.again(), in_tile(of_several=tokens > size):
            for span in _spans(tokens, size):
                needed = zip(inputs, context.needs_input_grad[3:], strict=False)
                rows = [each[span].requires_grad_(needs_grad) for each, needs_grad in needed]
                with torch.enable_grad(), _own_graph():
                    output = function(*rows)
                for at, part in enumerate(sums.add_tile(output, gradient[span], rows)):
                    if part is not None:
                        of_inputs[at] = _place(of_inputs[at], span, part, tokens)
        of_leaves = [sums.by_leaf.pop(leaf).to(leaf.dtype) if leaf in sums.by_leaf else None for leaf in leaves]
        if set(map(id, sums.reached)) != set(map(id, leaves)):
            raise ZerofitError(
                "A tiled function used other weights when backward ran it again. Turn tiling off for it."
            )
        return None, None, None, *of_inputs, *of_leaves


@torch.compiler.disable
def map_tiles(function: PerToken, inputs: Sequence[Tensor], size: int) -> Tensor:
    """`function(*inputs)`. Backward runs each tile again."""
    saved = save_early(inputs, torch.empty(0, device=inputs[0].device, requires_grad=True))
    surroundings, tokens, first_node = _Surroundings(inputs[0]), len(inputs[0]), torch_internals.next_node_number()
    output, leaves = None, dict[Tensor, Any]()
    # This graph only shows which weights are used, and saves nothing.
    with in_tile(of_several=tokens > size), saved_tensors_hooks(lambda _: None, _refuse_tensor_from_inside):
        for span in _spans(tokens, size):
            rows = [each.detach()[span].requires_grad_(each.requires_grad and saved.requires_grad) for each in inputs]
            for each in filter(lambda each: each.requires_grad, rows):
                each.register_hook(_refuse_tensor_from_inside)
            output = _place(output, span, part := function(*rows), tokens)
            leaves |= leaves_of(part, rows, first_node)
    assert output is not None
    if not leaves and not any(each.requires_grad for each in rows):
        return output
    attached: Tensor = _Recomputed.apply((function, size, surroundings, [*leaves]), [output], saved, *inputs, *leaves)
    return attached


class _Precomputed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, made: list[Any], *sources: Tensor) -> Any:
        context.dtypes = [source.dtype for source in sources]
        context.save_for_backward(*made[1:])
        return made[0]

    @staticmethod
    def backward(context: Any, factor: Tensor) -> tuple[Any, ...]:
        _refuse_double_backward()
        pairs = zip(context.saved_tensors, context.dtypes, strict=True)
        return None, *(torch.mul(each, factor, out=torch.empty_like(each, dtype=dtype)) for each, dtype in pairs)


def _is_fp16(rows: Tensor) -> bool:
    kind = rows.device.type
    return torch.float16 in (rows.dtype, torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind))


@torch.compiler.disable
def sum_tiles(function: PerToken, hidden: Tensor, targets: Tensor, size: int) -> Tensor:
    """`function(hidden, targets).sum()`. Each tile's gradient is made at once, so that no tile runs twice. Not in
    fp16, where a gradient needs the loss scale, which only backward brings."""
    if not torch.is_grad_enabled() or _is_fp16(hidden):
        return map_tiles(function, [hidden, targets], size).sum()
    totals, sums, of_hidden = [], GradientSums(), None
    with in_tile(of_several=len(hidden) > size):
        for span in _spans(len(hidden), size):
            rows = hidden.detach()[span].requires_grad_(hidden.requires_grad)
            with _own_graph():
                total = function(rows, targets[span]).sum()
            if (part := sums.add_tile(total, torch.ones_like(total), [rows])[0]) is not None:
                of_hidden = _place(of_hidden, span, part, len(hidden))
            totals.append(total.detach())
    gradients = sums.by_leaf | ({} if of_hidden is None else {hidden: of_hidden})
    attached: Tensor = _Precomputed.apply([torch.stack(totals).sum(), *gradients.values()], *gradients)
    return attached
