"""Checks that a file is one for a model, and reads the model's tensors from it."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from zerofit.errors import ZerofitError, some_of
from zerofit.integrations.hugging_face.adapters import check_independent_of_base
from zerofit.integrations.hugging_face.conversions import Conversion
from zerofit.integrations.hugging_face.folders import weight_files
from zerofit.integrations.hugging_face.matching import Origin, match
from zerofit.integrations.hugging_face.plain_model import pretrained_models, unwrapped
from zerofit.integrations.hugging_face.quantised import Quantisation, Scale, dequantise, module_of
from zerofit.zero.init.weights_file import WeightsFile

_SAMPLE = 1 << 16


class StoredValues:
    """Making one reads only the files' headers. Each of `tensors` is then read, dequantised and converted on demand."""

    def __init__(self, model: nn.Module, path: Path) -> None:
        beside = [name for each in pretrained_models(model) for name in getattr(type(each.config), "extra_files", ())]
        self._file = WeightsFile(path, weight_files(path, beside))
        self._match = match(model, self._file.stand_ins)
        self._quantisation = Quantisation(self._file)
        keys = self._match.keys
        ignored = re.compile("|".join(self._match.ignored) or "$^")
        spare = {key for key in self._file.stand_ins if key not in keys}
        unexpected = sorted(key for key in spare if not ignored.search(key))
        self._check(unexpected)
        self._scales: dict[str, Scale] = self._quantisation.scales(self._keys_to_widen(), spare)
        if self._match.used_mappings:
            check_independent_of_base(model)
        self.notices = []
        if self._match.new:
            self.notices.append(f"weights: {path} has no values for {some_of(self._match.new, 8)}, so these are new.")
        if unused := self._quantisation.unused_with(self._scales, unexpected):
            self.notices.append(f"weights: the model has no use for {some_of(unused)}.")

    @property
    def tensors(self) -> Collection[Tensor]:
        return self._match.origins.keys()

    def _check(self, unexpected: list[str]) -> None:
        found, path = self._match, self._file.path
        integers = [
            origins[0]
            for tensor, origins in found.origins.items()
            if isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
            if not origins[0].stand_in.is_floating_point()
        ]
        # A config may say "quantised" of weights that are not, if they were dequantised and saved with it.
        modules = {module_of(key) for key in found.keys}
        is_odd = found.missing or found.faults or integers or any(module_of(key) in modules for key in unexpected)
        if is_odd and (form := self._quantisation.form(unexpected)):
            raise self._quantisation.refusal(form)
        if integers:
            raise self._quantisation.refusal("integers", f": {integers[0]} is of type {integers[0].stand_in.dtype}")
        if found.faults:
            raise ZerofitError(
                f"weights: in {path}, {found.faults[0]}. Build the model from the config that these weights belong to."
            )
        if found.missing:
            raise ZerofitError(
                f"weights: {path} lacks {some_of(found.missing)}. Check that they are this model's weights."
            )

    def _keys_to_widen(self) -> dict[str, None]:
        """An ordered set. A model that is itself quantised takes its weights as they are, and so does a converter that
        is given the scales too."""
        origins = (each for tensor, each in self._match.origins.items() if tensor.dtype.itemsize > 1)
        conversions = dict.fromkeys(origin.conversion for each in origins for origin in each)
        plain = (each for each in conversions if not (each.converter and any("_scale" in key for key in each.keys)))
        return {key: None for conversion in plain for key in conversion.keys}

    def read(self, tensors: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        origins = {tensor: self._match.origins[tensor] for tensor in tensors}
        conversions = dict.fromkeys(origin.conversion for each in origins.values() for origin in each)
        made = {conversion: self._convert(conversion) for conversion in conversions}
        values = {}
        for tensor, (first, *others) in origins.items():
            values[tensor] = made[first.conversion][first.name]
            for other in others:
                self._check_tie(first, other, values[tensor], made[other.conversion][other.name])
        return values

    @torch.no_grad()
    def _convert(self, conversion: Conversion) -> dict[str, Tensor]:
        scales = {key: self._scales[key] for key in conversion.keys if key in self._scales}
        stored = self._file.read([*conversion.keys, *(scale.key for scale in scales.values())])
        for key, scale in scales.items():
            stored[key] = dequantise(stored[key], stored[scale.key], scale.block)
        return conversion.apply(stored)

    def _check_tie(self, first: Origin, other: Origin, ours: Tensor, theirs: Tensor) -> None:
        if not torch.equal(ours, theirs.to(ours.dtype)):
            raise ZerofitError(
                f"weights: the model ties {other.name} to {first.name}, but they differ in {self._file.path}. Give "
                f"{other.name} a Parameter of its own before you make the optimizer."
            )

    def untie(self) -> None:
        """Only the first values are compared, since every rank does it. `read` compares the rest."""
        for tensor, (first, *others) in self._match.origins.items():
            for other in others if isinstance(tensor, nn.Parameter) else ():
                ours, theirs = (self._convert(o.conversion)[o.name].flatten()[:_SAMPLE] for o in (first, other))
                path, _, attribute = other.name.rpartition(".")
                layer = unwrapped(other.model.get_submodule(path))
                if not torch.equal(ours, theirs.to(ours.dtype)) and getattr(layer, attribute) is tensor:
                    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
                    setattr(layer, attribute, nn.Parameter(blank, tensor.requires_grad))
                    getattr(other.model, "all_tied_weights_keys", {}).pop(other.name, None)

    def finish(self) -> None:
        """As `from_pretrained` does, so that the model is saved in the form that it came in."""
        for model, used in self._match.used_mappings.items():
            model._weight_conversions = used  # type: ignore[assignment]
