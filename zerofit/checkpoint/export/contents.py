"""Which tensors an export has, under which names and in which types."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerofit.checkpoint.export.recipes import Rearranged
from zerofit.checkpoint.format.manifest import REPLACED, HuggingFace, ModelEntry, Recipe
from zerofit.checkpoint.format.tensor_file import CODES, Spec, dtype_name
from zerofit.errors import CheckpointError


@dataclass(frozen=True)
class Source:
    entries: dict[str, ModelEntry]
    specs: dict[str, Spec]
    """By the key that the entries give."""
    extra: dict[str, Any]
    hugging_face: HuggingFace
    packed: Collection[str] = ()
    """The names of the parts of quantised weights."""


class Output(NamedTuple):
    tensor: Rearranged
    dtype: torch.dtype
    """The one that it is written in."""

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.tensor.spec.shape)


class Contents:
    """Only floating-point weights are cast to `dtype`. Buffers and quantised weights keep their types."""

    def __init__(self, source: Source, dtype: torch.dtype | None) -> None:
        check_dtype(dtype)
        self._source, self._dtype = source, dtype
        self.extra = {name: value for name, value in source.extra.items() if is_storable(value)}
        self.keys = {
            name: entry.tensor
            for name, entry in source.entries.items()
            if entry.tensor and entry.tensor in source.specs and not name.startswith(REPLACED)
        }
        """For each of the model's names, the key of its values."""
        packed = set(source.packed)
        self._weights = [name for name in self.keys if source.entries[name].kind != "buffer" and name not in packed]
        self._specs = {name: source.specs[key] for name, key in self.keys.items()}
        self._specs |= {name: Spec(value.dtype, value.shape) for name, value in self.extra.items()}

    @property
    def main_dtype(self) -> torch.dtype | None:
        return next((output.dtype for output in self._outputs({n: n for n in self._weights[:1]}).values()), None)

    def whole_model(self) -> dict[str, Output]:
        """Without recipes, a tied tensor comes under each of its names, since `load_state_dict` wants them all."""
        return self._outputs(self._source.hugging_face.tensors or {name: name for name in self._specs})

    def without_frozen(self) -> dict[str, Output]:
        entries = self._source.entries
        return self._outputs(
            {name: name for name in self._specs if name in self.extra or entries[name].kind != "frozen"}
        )

    def adapter(self) -> dict[str, Output]:
        return self._outputs(
            {key: name for key, name in self._source.hugging_face.adapter.items() if name in self.keys}
        )

    def _outputs(self, recipes: Mapping[str, Recipe]) -> dict[str, Output]:
        outputs, weights = {}, set(self._weights)
        for name, recipe in recipes.items():
            try:
                tensor = Rearranged(recipe, self._specs)
            except ValueError as error:
                raise CheckpointError(f"The manifest's recipe for {name} is damaged: {error}.") from None
            stored = tensor.spec.dtype
            outputs[name] = Output(tensor, cast_dtype(stored, self._dtype) if tensor.sources[0] in weights else stored)
        return outputs


def is_storable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and value.dtype in CODES


def check_dtype(dtype: object) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype in CODES):
        raise CheckpointError(f"dtype is {dtype!r}. Pass a floating-point type, such as torch.bfloat16.")


def cast_dtype(stored: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    return wanted if wanted and stored.is_floating_point and stored.itemsize > 1 else stored


def check_cast(name: str, values: Tensor, cast: Tensor) -> None:
    if cast.dtype == values.dtype:
        return
    overflows = (cast.float() if cast.dtype.itemsize == 1 else cast).isinf()
    if overflows.any() and int(overflows.sum()) > int(values.isinf().sum()):
        raise CheckpointError(f"{name} has values too large for {dtype_name(cast.dtype)}. Use bf16 or fp32.")
