"""Wraps the `forward` of each module that a plan names, so that the parts of its weight act as the full one.

A recomputation may run any of these without those around it, so none relies on another's state for its result.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.parallel import group as moves
from zerofit.parallel.compiled_block import CompiledBlock, Place
from zerofit.parallel.group import Axis, Placement, TensorGroup, outside_graphs
from zerofit.parallel.part_guard import PartGuard
from zerofit.parallel.plan import COLUMNS, LanguageModel, TensorPlan, is_inside
from zerofit.zero.hooks import WrappedMethod

Forward = Callable[..., Any]
_Entered = list[tuple[Tensor, Tensor]]
_SEQUENCE = 1
_IN_GRAPHS = (*COLUMNS, "colwise_gather_output", "rowwise", "rowwise_split_input")


@dataclass
class _Running:
    sequence: Tensor | None = None
    """Empty, and as long as that of the running block."""


# torch.compile takes a number for a constant, and also any shape that it reaches through a module.
_running = _Running()


def _with_hidden(args: tuple[Any, ...], kwargs: dict[str, Any], change: Callable[[Tensor], Tensor]) -> Any:
    """The arguments, with the first tensor changed."""
    if args:
        return (change(args[0]), *args[1:]), kwargs
    name = "hidden_states" if "hidden_states" in kwargs else next(k for k, v in kwargs.items() if isinstance(v, Tensor))
    return args, kwargs | {name: change(kwargs[name])}


def _linear(place: Place, forward: Forward, input: Tensor) -> Any:
    return F.linear(input, *place.views) if place.views else forward(input)


class SplitLayers:
    def __init__(self, model: nn.Module, plan: TensorPlan, group: TensorGroup) -> None:
        self._plan, self.group, self._exits = plan, group, ExitStack()
        self._parts = PartGuard(model, plan.splits, "leave that layer out of tensor_parallel.plan")
        self._entered: _Entered | None = None
        """Inputs that the running module's layers share, so that their gradients are added up once."""
        self._head_that_keeps: nn.Module | None = None
        modules, blocks = dict(model.named_modules()), plan.sequence_blocks
        sublayers = {name.rpartition(".")[0] for name, style in plan.styles.items() if style in COLUMNS} - set(blocks)
        in_blocks = {module for name in blocks for module in modules[name].modules()}
        self._places = {
            module: Place(module in in_blocks, gets_chunks=module in in_blocks and not is_inside(name, sublayers))
            for name, module in modules.items()
        }
        styled = (modules[name] for name, style in plan.styles.items() if style in _IN_GRAPHS)
        self._linears = {module for module in styled if "forward" not in vars(module)}
        """Those whose call a graph can replace with `F.linear`."""
        partial: list[nn.Parameter] = []
        for name, style in plan.styles.items():
            if style == "replicated_with_grad_allreduce":
                # Around split layers it means the module's own parameters: the others' gradients are complete.
                partial += modules[name].parameters(recurse=not any(is_inside(other, [name]) for other in plan.styles))
            else:
                self._apply(modules[name], style)
        self._sublayers = [modules[name] for name in sorted(sublayers)]
        for module in self._sublayers:
            self._wrap(module, self._sublayer)
        self._inside_blocks = {modules[name]: modules[name].forward for name in blocks}
        """Under sequence parallelism, what runs on the chunks."""
        for name in blocks:
            self._wrap(modules[name], self._block, modules[name] is [*modules[name.rpartition(".")[0]].children()][-1])
        for name, module in modules.items():  # norms, and biases after a sum, see this rank's part of the sequence
            is_norm = self._places[module].gets_chunks and name not in plan.styles and name not in sublayers
            if is_norm or (module in in_blocks and plan.styles.get(name) == "rowwise"):
                partial += module.parameters(recurse=False)
        self._add_up_gradients([parameter for parameter in dict.fromkeys(partial) if parameter not in plan.splits])
        for language_model in plan.language_models:
            self._wrap(language_model.module, self._language_model, language_model)
            self._exits.callback(language_model.use_split_loss(group))

    def remove(self) -> None:
        self._exits.close()

    def compile(self, block: nn.Module, compiler: Callable[[Forward], Forward]) -> None:
        linears: list[Any] = [module for module in block.modules() if module in self._linears]

        def compiled(forward: Forward) -> Forward:
            return CompiledBlock(block, compiler(forward), self._places, linears, self.group.device)

        if block in self._inside_blocks:  # the first cuts the sequence and the last joins it, but all share a graph
            self._inside_blocks[block] = compiled(self._inside_blocks[block])
        else:
            self._exits.callback(WrappedMethod(block, "forward", compiled).remove)

    def for_tiles(self, module: nn.Module, tiler: Callable[[Forward], Forward]) -> Callable[[Forward], Forward]:
        """Makes `tiler` fit for a module that may hold split layers."""
        self._linears -= set(module.modules())  # a tile's graph must lead to the weights, and not to views of them
        if not self._places[module].gets_chunks or module not in self._sublayers:
            return tiler

        def on_tile(forward: Forward, tile: Tensor) -> Any:
            with self._calling(torch.empty(0, tile.shape[_SEQUENCE] * self.group.size, device="cpu"), []):
                return forward(tile)

        def padded(tiled: Forward, chunk: Tensor) -> Any:
            """All ranks must run the same tiles, though the last has a shorter chunk."""
            own, longest = chunk.shape[_SEQUENCE], -(-self._axis_of(chunk).length // self.group.size)
            return tiled(F.pad(chunk, (0, 0, 0, longest - own)))[:, :own]

        return lambda forward: functools.partial(padded, tiler(functools.partial(on_tile, forward)))

    def _wrap(self, module: nn.Module, wrapper: Forward, *more: Any) -> None:
        bound = functools.partial(wrapper, module, self._places[module])
        wrapped = WrappedMethod(module, "forward", lambda forward: functools.partial(bound, forward, *more))
        self._exits.callback(wrapped.remove)

    def _replace(self, module: nn.Module, name: str, value: Any) -> None:
        self._exits.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, value)

    def _apply(self, module: Any, style: str) -> None:
        split = self._plan.splits[module.weight]
        axis, span = Axis(-1, split.shape[split.dim]), split.span(split.index)
        if style == "embedding_rowwise":
            padding = module.padding_idx
            self._replace(
                module, "padding_idx", padding - span.start if padding is not None and padding in span else None
            )
            self._wrap(module, self._embedding, span, axis.length)
        elif style.startswith("rowwise"):
            self._wrap(module, self._rows, axis if style == "rowwise_split_input" else None)
        elif style in COLUMNS:
            self._wrap(module, self._columns)
        else:
            self._wrap(module, self._joined_columns, axis, style == "vocabulary" and not self._plan.language_models)
        self._wrap(module, self._with_own_parts)

    def _with_own_parts(self, _module: nn.Module, place: Place, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if place.views:
            return forward(*args, **kwargs)
        return outside_graphs(self._parts.in_own_layer)(forward, *args, **kwargs)

    def _add_up_gradients(self, parameters: list[nn.Parameter]) -> None:
        def add_up(gradient: Tensor) -> Tensor:
            return self.group.redistribute(gradient, Placement.PARTIAL, Placement.REPLICATED)

        with torch_internals.unguarded():
            for parameter in (parameter for parameter in parameters if parameter.requires_grad):
                self._exits.enter_context(parameter.register_hook(add_up))

    @contextmanager
    def _calling(self, sequence: Tensor | None, entered: _Entered) -> Iterator[None]:
        outer, _running.sequence, self._entered = (_running.sequence, self._entered), sequence, entered
        try:
            yield
        finally:
            _running.sequence, self._entered = outer

    def _axis_of(self, chunk: Tensor) -> Axis:
        if _running.sequence is not None:
            return Axis(_SEQUENCE, _running.sequence.shape[_SEQUENCE])
        length = torch.full((1,), chunk.shape[_SEQUENCE], device=chunk.device)
        return Axis(_SEQUENCE, int(self.group.redistribute(length, Placement.PARTIAL, Placement.REPLICATED)))

    def _columns(self, module: nn.Module, place: Place, forward: Forward, input: Tensor) -> Any:
        # What enters without a graph, as in a reentrant checkpoint, must not be shared with the next layer.
        known = self._entered if self._entered is not None and torch.is_grad_enabled() else []
        found = [entered for given, entered in known if given is input]
        if not found:
            axis = self._axis_of(input) if place.gets_chunks else None
            found.append(self.group.move(input, moves.JOIN_AND_ENTER if axis else moves.ENTER, axis))
            known.append((input, found[0]))
        if module.training and place.reseeds:
            self.group.enter_own_randomness()
        return _linear(place, forward, found[0])

    def _joined_columns(
        self, module: nn.Module, place: Place, forward: Forward, axis: Axis, keeps: bool, input: Tensor
    ) -> Tensor:
        group = self.group
        output: Tensor = _linear(place, forward, group.move(input, moves.ENTER))
        return (
            group.wrap(output, axis)
            if keeps or module is self._head_that_keeps
            else group.move(output, moves.JOIN, axis)
        )

    def _rows(self, module: nn.Linear, place: Place, _forward: Forward, axis: Axis | None, input: Tensor) -> Tensor:
        group, (weight, bias) = self.group, place.views or (module.weight, module.bias)
        part = F.linear(group.move(input, moves.CUT, axis) if axis else input, weight)
        if place.is_in_block:
            total = group.move(part, moves.ADD_UP_AND_CUT, Axis(_SEQUENCE, part.shape[_SEQUENCE]))
        else:
            if place.reseeds:
                group.leave_own_randomness()
            total = group.move(part, moves.ADD_UP)
        return total if bias is None else total + bias.to(total.dtype)

    def _embedding(
        self, _module: nn.Module, _place: Place, forward: Forward, span: range, rows: int, input: Tensor
    ) -> Tensor:
        # An id outside the full table goes to a rank at its end, and fails there as it would without the split.
        is_here = ((input >= span.start) | (not span.start)) & ((input < span.stop) | (span.stop == rows))
        found = forward(torch.where(is_here, input - span.start, 0))
        return self.group.move(torch.where(is_here.unsqueeze(-1), found, 0), moves.ADD_UP)

    def _sublayer(self, _module: nn.Module, place: Place, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Attention takes its shapes from its input, so the sequence is joined here and not in its layers."""
        entered, group = [], self.group

        def join(chunk: Tensor) -> Tensor:
            full = group.move(chunk, moves.JOIN, axis := self._axis_of(chunk))
            entered.append((full, group.move(chunk, moves.JOIN_AND_ENTER, axis, known=full)))
            return full

        if place.gets_chunks:
            args, kwargs = _with_hidden(args, kwargs, join)
        with self._calling(_running.sequence, entered):
            output = forward(*args, **kwargs)
        if place.reseeds and not place.is_in_block:
            group.leave_own_randomness()
        return output

    def _block(
        self, module: nn.Module, _place: Place, _forward: Forward, is_last: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        group, axes = self.group, []

        def cut(hidden: Tensor) -> Tensor:
            if hidden.dim() != 3:
                raise ZerofitError(
                    f"sequence_parallel needs (batch, sequence, features), but got {tuple(hidden.shape)}."
                )
            full = Axis(_SEQUENCE, hidden.shape[_SEQUENCE])
            chunk, axis = group.unwrap(hidden, _SEQUENCE) or (group.move(hidden, moves.CUT, full), full)
            axes.append(axis)
            return chunk

        args, kwargs = _with_hidden(args, kwargs, cut)
        if module.training:
            group.enter_own_randomness()
        with self._calling(torch.empty(0, axes[0].length, device="cpu"), []):
            output = self._inside_blocks[module](*args, **kwargs)
        group.leave_own_randomness()
        chunk = output if isinstance(output, Tensor) else output[0]
        hidden = group.move(chunk, moves.JOIN, axes[0]) if is_last else group.wrap(chunk, axes[0])
        return hidden if isinstance(output, Tensor) else (hidden, *output[1:])

    def _language_model(
        self, _module: Any, _place: Place, forward: Forward, model: LanguageModel, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._head_that_keeps = model.head_for_loss(kwargs)
        try:
            return forward(*args, **kwargs)
        finally:
            self._head_that_keeps = None
