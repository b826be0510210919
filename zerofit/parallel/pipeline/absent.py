"""What other stages have, as this one sees it: tensors with a shape and no values.

The model's code before this stage's blocks runs on them. What it makes from one is absent too, and remembers the
origin. So if a tensor passes around a cut, it is an absent one that reaches a block or the loss.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from zerofit import torch_internals
from zerofit.errors import ZerofitError, some_of
from zerofit.zero.guard import Guard, ShardedByEngine


class Origin(NamedTuple):
    names: tuple[str, ...]
    stage: int
    are_weights: bool = False

    def joined(self, other: "Origin") -> "Origin":
        """All the weights, since each must be replicated. That cannot help where a block's output is among them."""
        if self.are_weights and other.are_weights:
            return self._replace(names=tuple(dict.fromkeys(self.names + other.names)))
        return other if self.are_weights else self

    def refusal(self, reader: str) -> ZerofitError:
        """For a reader that needs the values."""
        fix = "Name each weight in pipeline.replicated" if self.are_weights else "Move the cut with pipeline.cuts"
        return ZerofitError(
            f"A tensor passes around a cut of the pipeline: {reader} depends on {some_of(list(self.names), 10)}, of "
            f"stage {self.stage}. Only the output of the block before a cut crosses it. {fix}, have each block pass "
            "the tensor on in its output, or use ZeRO stage 3 without a pipeline."
        )


class Absent(Tensor):
    origin: Origin
    spoilt: ClassVar[list[Origin] | None] = None
    """On the model's way to a first block that is passed over: what was written to real tensors, which then get NaN."""

    __torch_function__ = torch_internals.no_torch_function  # type: ignore[assignment]

    @classmethod
    def of(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, origin: Origin) -> "Absent":
        return cls._like(torch.empty(shape, dtype=dtype, device="meta"), device, origin)

    @classmethod
    def _like(cls, outline: Tensor, device: torch.device, origin: Origin) -> "Absent":
        absent: Absent = torch_internals.tensor_without_memory(cls, outline, device)
        absent.origin = origin
        return absent

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(in pipeline stage {self.origin.stage}, size={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = next(leaf for leaf in torch_internals.tree_leaves((args, kwargs)) if isinstance(leaf, Absent))
        origin = origin_of((args, kwargs)) or first.origin
        name = operation.__name__.partition(".")[0]
        if name.endswith("_like") or name.startswith("new_"):
            return _on_zeros(operation, args, kwargs)
        written = torch_internals.written_by(operation, args, kwargs)
        for target in (each for each in written if isinstance(each, Tensor) and not isinstance(each, Absent)):
            if cls.spoilt is None or not target.is_floating_point():
                raise origin.refusal(f"a call of {name}")
            cls.spoilt.append(origin)
            target.fill_(torch.nan)  # it cannot become absent itself
        if torch.Tag.nondeterministic_seeded in operation.tags:  # all stages must draw alike
            _on_zeros(operation, args, kwargs)
        if len(written) == 1 and torch.Tag.inplace_view not in operation.tags:
            written[0].origin = origin
            return written[0]
        if operation is torch.ops.aten.embedding.default:  # the usual one, whose meta kernel is slow Python
            return cls.of((*args[1].shape, args[0].shape[1]), args[0].dtype, first.device, origin)
        device = kwargs.get("device") or first.device
        args, kwargs = torch_internals.tree_map(_on_meta, (args, kwargs))
        try:
            result = operation(*args, **kwargs)
        except RuntimeError as error:  # as for item() and nonzero()
            raise origin.refusal(f"a call of {name}") from error
        return torch_internals.tree_map_only(Tensor, lambda each: cls._like(each, device, origin), result)


def _on_zeros(operation: Any, args: Any, kwargs: Any) -> Any:
    def zeros(absent: Absent) -> Tensor:
        return torch.zeros(absent.shape, dtype=absent.dtype, device=absent.device)

    args, kwargs = torch_internals.tree_map_only(Absent, zeros, (args, kwargs))
    return operation(*args, **kwargs)


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def origin_of(value: Any) -> Origin | None:
    """Of the absent tensors in it."""
    origins = [leaf.origin for leaf in torch_internals.tree_leaves(value) if isinstance(leaf, Absent)]
    return functools.reduce(Origin.joined, origins) if origins else None


class AbsentWeights:
    """Guards the parameters of the other stages, for good. They are absent tensors in a pass, and else an error."""

    def __init__(self, origins: Mapping[Tensor, Origin]) -> None:
        self._origins = {id(parameter): origin for parameter, origin in origins.items()}
        self.is_in_pass = self.is_destroyed = False
        self._guard = Guard(ShardedByEngine)
        self._guard.set_reader(self._read)
        self._guard.put_on(origins)

    def _read(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def absent(leaf: Any) -> Any:
            if not self._guard.is_on(leaf):
                return leaf
            origin = self._origins[id(leaf)]
            if not self.is_in_pass:
                when = "Before engine.destroy(), on all ranks" if self.is_destroyed else "On all ranks"
                raise ZerofitError(
                    f"{origin.names[0]} lies in pipeline stage {origin.stage}, so its values are not on this rank. "
                    f"{when}, use engine.full_tensor(), engine.full_state_dict() or engine.export()."
                )
            return Absent.of(leaf.shape, leaf.dtype, leaf.device, origin)

        args, kwargs = torch_internals.tree_map(absent, (args, kwargs))
        return function(*args, **kwargs)
