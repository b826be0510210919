"""The output of a head or an embedding, put off until it is known which tokens are wanted, and what for.

The model's own code goes on with it. What that does to each token alone, such as capping logits, is noted and done to
each tile later, and `cross_entropy` runs on tiles.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.parallel.lazy import Lazy, in_full
from zerofit.tiling.loss import HeadLoss

Step = Callable[[Tensor], Tensor]

_ON_EACH_VALUE = set(
    """mul div add sub neg tanh sigmoid clamp clip true_divide __mul__ __rmul__ __truediv__ __add__ __radd__ __sub__
    __neg__ float double half bfloat16 to contiguous""".split()
)
_RESHAPES = ("view", "reshape", "flatten")
_LOSS_ARGUMENTS = inspect.signature(F.cross_entropy)


class Deferral:
    """While it is entered, the module's calls give `Deferred` tensors. They run on one token, for the shape."""

    def __init__(
        self, module: nn.Module, tile_size: Callable[[int, int], int | None], refusal: Callable[[str], str | None]
    ) -> None:
        """`tile_size` gets the features of the input and the output. `refusal` gets the name of a function that asks
        for all values meanwhile, and gives the error's text, if that is an error."""
        self._module, self.tile_size, self._refusal = module, tile_size, refusal
        self._source: Tensor | None = None
        self._is_entered = self._runs_itself = False
        self._state = self._state_of_module()

    @contextmanager
    def entered(self) -> Iterator[None]:
        # The outermost hooks, so that the user's own see the real calls.
        with ExitStack() as exits:
            disabled = torch.compiler.disable
            exits.enter_context(self._module.register_forward_pre_hook(disabled(self._before), prepend=True))
            exits.enter_context(self._module.register_forward_hook(disabled(self._after)))
            exits.callback(setattr, self, "_is_entered", False)
            self._is_entered = True
            yield

    def _before(self, _module: nn.Module, args: tuple[Any, ...]) -> Any:
        if self._runs_itself or len(args) != 1 or not isinstance(source := args[0], Tensor):
            return None
        leading = source.dim() - source.is_floating_point()  # ids have no dimension for features
        if leading < 1 or not source.numel():
            return None
        self._source = source
        shape = *[1] * leading, *source.shape[leading:]
        return torch.zeros(shape, dtype=source.dtype, device=source.device, requires_grad=source.requires_grad)

    def _after(self, _module: nn.Module, _args: Any, sample: Tensor) -> Any:
        source, self._source = self._source, None
        if source is None:
            return None
        leading = source.shape[: source.dim() - source.is_floating_point()]
        kind = source.device.type
        autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        sample = sample.detach().requires_grad_(sample.requires_grad)  # its graph would hold views of the weights
        return Deferred.of(Recipe(self, source, leading, autocast), leading, sample)

    def run(self, source: Tensor) -> Tensor:
        before, self._runs_itself = self._runs_itself, True
        try:
            output: Tensor = self._module(source)
            return output
        finally:
            self._runs_itself = before

    def _state_of_module(self) -> list[Any]:
        """Its weights' versions, and its switches, such as those that turn an adapter off or choose one."""
        with torch_internals.unguarded():
            state: list[Any] = [torch_internals.version_of(each) for each in self._module.parameters()]
        for name, value in (named for module in self._module.modules() for named in vars(module).items()):
            if name != "training" and isinstance(value, bool | str | list):
                state.append(str(value))
        return state

    def check_weights(self) -> None:
        if not self._is_entered and self._state != self._state_of_module():
            raise ZerofitError(
                "These logits were never made, because of tiling.loss or sequence_parallel_size, and the head has "
                "changed since. Read them before engine.step(), or before its adapters are switched."
            )

    def before_making(self, reader: str) -> None:
        if self._is_entered and (problem := self._refusal(reader)):
            raise ZerofitError(problem)
        self.check_weights()


@dataclass(frozen=True)
class Recipe:
    deferral: Deferral
    source: Tensor
    leading: torch.Size
    """The source's dimensions for tokens."""
    autocast: tuple[str, torch.dtype, bool]
    steps: tuple[Step, ...] = ()
    """They act on each token alone."""
    moves: tuple[Step, ...] = ()
    """They choose and arrange tokens, each at most once."""

    def run(self, source: Tensor) -> Tensor:
        """On any of the source's tokens, without the moves."""
        with torch.autocast(*self.autocast):
            values = self.deferral.run(source)
            for step in self.steps:
                values = step(values)
        return values

    def moved(self, values: Tensor) -> Tensor:
        for move in self.moves:
            values = move(values)
        return values


class Deferred(Lazy):
    recipe: Recipe
    sample: Tensor
    """The values for some one token."""
    viewed: "tuple[Deferred, Step] | None" = None
    """If it is a view: of what, and how. A write to either must show in the other."""

    @classmethod
    def of(cls, recipe: Recipe, leading: tuple[int, ...], sample: Tensor) -> "Deferred":
        lazy: Deferred = cls.shaped((*leading, sample.shape[-1]), sample)
        lazy.recipe, lazy.sample = recipe, sample
        return lazy

    def is_unmade(self) -> bool:
        return super().is_unmade() and (self.viewed is None or self.viewed[0].is_unmade())

    def make(self, reader: str) -> Tensor:
        if self.viewed:
            return self.viewed[1](self.viewed[0].made(reader))
        self.recipe.deferral.before_making(reader)
        return self.recipe.moved(self.recipe.run(in_full(self.recipe.source)))

    def defer(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name == "cross_entropy":
            return self._cross_entropy(_LOSS_ARGUMENTS.bind(*args, **kwargs))
        if not args or args[0] is not self:
            return None
        rest = args[1:]

        def step(values: Tensor) -> Any:
            return function(values, *rest, **kwargs)

        if name in _ON_EACH_VALUE and all(map(_is_alike_for_all_tokens, (*rest, *kwargs.values()))):
            result = self._with_step(step)
            is_view = result is not None and result.sample is self.sample
        elif name in _RESHAPES:
            result, is_view = self._reshaped(step), True
        elif name == "__getitem__":
            result, is_view = self._indexed(*rest), True
        else:
            return None
        if result is not None and is_view:
            result.viewed = self, step
        return result

    def _reshaped(self, reshape: Step) -> "Deferred | None":
        shape = reshape(torch.empty(self.shape, device="meta")).shape
        is_same_row = len(shape) > 1 and shape[-1] == self.shape[-1]
        return self._with_move(lambda values: values.reshape(*shape[:-1], -1)) if is_same_row else None

    def _with_step(self, step: Step) -> "Deferred | None":
        sample = step(self.sample)
        if sample.dim() != self.sample.dim() or sample.device != self.sample.device:
            return None
        return Deferred.of(replace(self.recipe, steps=(*self.recipe.steps, step)), self.shape[:-1], sample)

    def _with_move(self, move: Step) -> "Deferred":
        leading = move(torch.empty(*self.shape[:-1], 1, device="meta")).shape[:-1]
        return Deferred.of(replace(self.recipe, moves=(*self.recipe.moves, move)), leading, self.sample)

    def _indexed(self, index: Any) -> "Deferred | None":
        """Slices only, as to shift the logits or to drop a padded vocabulary."""
        parts = list(index) if isinstance(index, tuple) else [index]
        if not all(part is ... or isinstance(part, slice) for part in parts):
            return None
        at = parts.index(...) if ... in parts else len(parts)
        before, after = parts[:at], parts[at + 1 :]
        slices = before + [slice(None)] * (self.dim() - len(before) - len(after)) + after
        *of_tokens, of_features = slices
        moved = self._with_move(lambda values: values[tuple(of_tokens)])
        return moved if of_features == slice(None) else moved._with_step(lambda values: values[..., of_features])

    def _cross_entropy(self, call: inspect.BoundArguments) -> Tensor | None:
        call.apply_defaults()
        given, recipe = call.arguments, self.recipe
        targets, ignored = given["target"], given["ignore_index"]
        is_usual = all(given[name] is None for name in ("weight", "size_average", "reduce"))
        if not is_usual or given["input"] is not self or targets.shape != self.shape[:-1] or targets.dim() != 1:
            return None
        recipe.deferral.check_weights()
        # The targets go to where their tokens lie in the source, so that the hidden states need not move.
        places = torch.arange(math.prod(recipe.leading), device=targets.device)
        chosen = recipe.moved(places.view(*recipe.leading, 1)).squeeze(-1)
        placed = torch.full_like(places, ignored).index_put((chosen,), targets.long()).view(recipe.leading)
        size = recipe.deferral.tile_size(recipe.source.shape[-1], self.shape[-1])
        loss = HeadLoss(recipe.run, size, ignored, given["label_smoothing"])
        result = loss.reduced(recipe.source, placed, given["reduction"])
        return result.reshape(-1)[chosen] if given["reduction"] == "none" else result


def _is_alike_for_all_tokens(operand: Any) -> bool:
    """A number, or a constant or a weight with a value for each feature."""
    if not isinstance(operand, Tensor):
        return True
    return not isinstance(operand, Lazy) and operand.is_leaf and math.prod(operand.shape[:-1]) == 1
