"""Follows a recipe, for any range of the tensor that it makes. So neither that nor its sources need fit in memory."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from zerofit.checkpoint.format.manifest import Concatenation, Recipe, View, Zeros
from zerofit.checkpoint.format.tensor_file import Spec
from zerofit.device import CPU
from zerofit.zero.state.windows import WINDOW

Read = Callable[[str, int, int], Tensor]
"""Gives a range of a source's elements in row-major order. The next call may overwrite them."""


def sources_of(recipe: Recipe) -> list[str]:
    """The names in it, each once."""
    if isinstance(recipe, str):
        return [recipe]
    return list(dict.fromkeys(name for inner in _inner_recipes(recipe) for name in sources_of(inner)))


def _inner_recipes(recipe: Recipe) -> list[Recipe]:
    if isinstance(recipe, View):
        return [recipe.of]
    return recipe.parts if isinstance(recipe, Concatenation) else []


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a view's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0


class Rearranged:
    """The tensor that a recipe makes. It has the type of the first source. A recipe that is not sound, as a damaged
    manifest may have, raises ValueError here and not while a file is being written."""

    def __init__(self, recipe: Recipe, specs: Mapping[str, Spec]) -> None:
        self._recipe, self._specs = recipe, specs
        self.sources = sources_of(recipe)
        if not self.sources or not all(name in specs for name in self.sources):
            raise ValueError("it is not made of the model's tensors")
        self.spec = Spec(specs[self.sources[0]].dtype, self._shape_of(recipe))

    def _shape_of(self, recipe: Recipe) -> list[int]:
        if isinstance(recipe, str):
            return list(self._specs[recipe].shape)
        if isinstance(recipe, Zeros):
            return recipe.zeros
        if isinstance(recipe, View):
            if recipe.offset + _span(recipe.shape, recipe.strides) > math.prod(self._shape_of(recipe.of)):
                raise ValueError("a view reaches past its tensor")
            return recipe.shape
        shapes, dim = [self._shape_of(part) for part in recipe.parts], recipe.dim
        if any(dim >= len(shape) for shape in shapes) or len({(*s[:dim], *s[dim + 1 :]) for s in shapes}) > 1:
            raise ValueError("the parts of a concatenation do not fit together")
        return [*shapes[0][:dim], sum(shape[dim] for shape in shapes), *shapes[0][dim + 1 :]]

    def whole(self, read: Read, device: torch.device) -> Tensor:
        """It may be a view of what `read` gave."""
        return self._range(self._recipe, 0, math.prod(self.spec.shape), read, device).view(self.spec.shape)

    def windows(self, read: Read) -> Iterator[Tensor]:
        """Consecutive ranges. Each is valid until the next."""
        size, together = math.prod(self.spec.shape), _made_together(self._recipe)
        step = max(WINDOW // together, 1) * together
        for start in range(0, size, step):
            yield self._range(self._recipe, start, min(start + step, size), read, CPU)

    def _range(self, recipe: Recipe, start: int, stop: int, read: Read, device: torch.device) -> Tensor:
        """What has to be put together is made on `device`."""
        if isinstance(recipe, Zeros) or start == stop:
            return torch.zeros(stop - start, dtype=self.spec.dtype, device=device)
        if isinstance(recipe, str):
            return read(recipe, start, stop)
        if isinstance(recipe, View):
            return self._range_of_view(recipe, start, stop, read, device)
        return self._range_of_concatenation(recipe, start, stop, read, device)

    def _range_of_view(self, view: View, start: int, stop: int, read: Read, device: torch.device) -> Tensor:
        # Narrow the leading dimensions to the smallest box that holds the range, and read what that box spans.
        shape, offset = list(view.shape), view.offset
        for dim, stride in enumerate(view.strides):
            row = math.prod(shape[dim + 1 :])
            first, last = start // row, (stop - 1) // row
            shape[dim], offset = last - first + 1, offset + first * stride
            start, stop = start - first * row, stop - first * row
            if last > first:
                break
        values = self._range(view.of, offset, offset + _span(shape, view.strides), read, device).contiguous()
        return values.as_strided(shape, view.strides).reshape(-1)[start:stop]

    def _range_of_concatenation(
        self, joined: Concatenation, start: int, stop: int, read: Read, device: torch.device
    ) -> Tensor:
        # Seen as matrices with a row for each index before `dim`, the parts lie side by side.
        widths = [math.prod(self._shape_of(part)[joined.dim :]) for part in joined.parts]
        row = sum(widths)
        first, rows = start // row, (stop - 1) // row - start // row + 1
        start, stop = start - first * row, stop - first * row
        left, right = (start, stop) if rows == 1 else (0, row)
        box = torch.empty(rows, right - left, dtype=self.spec.dtype, device=device)
        edge = 0
        for part, width in zip(joined.parts, widths, strict=True):
            low, high = max(left, edge), min(right, edge + width)
            if low < high:
                begin = first * width + low - edge
                values = self._range(part, begin, begin + rows * (high - low), read, device)
                box[:, low - left : high - left] = values.reshape(rows, -1)
            edge += width
        return box.view(-1)[start - left : stop - left]


def _made_together(recipe: Recipe) -> int:
    """The elements of the largest matrix that it transposes. Any one row of that spans the whole source matrix, so
    smaller windows would read it again and again."""
    sizes = [1, *map(_made_together, _inner_recipes(recipe))]
    if isinstance(recipe, View):
        shape, strides = recipe.shape, recipe.strides
        for dim, size in enumerate(shape):
            if size > 1 and strides[dim] < _span(shape[dim + 1 :], strides[dim + 1 :]):
                sizes.append(math.prod(shape[dim:]))
    return max(sizes)
