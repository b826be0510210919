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
from zerofit.integrations.hugging_face.packed_file import PackedFile
from zerofit.integrations.hugging_face.plain_model import pretrained_models, unwrapped
from zerofit.integrations.hugging_face.quantised import Quantisation, Scale, dequantise, module_of
from zerofit.integrations.hugging_face.quantising import is_known, quantisers_of
from zerofit.low_precision import bitsandbytes
from zerofit.zero.plan.split import Split

_SAMPLE = 1 << 16


class StoredValues:
    """Making one reads only the files' headers, and gives a meta model the quantised layers that it or the file asks
    for. Each of `tensors` is then read, dequantised and converted on demand."""

    def __init__(self, model: nn.Module, path: Path) -> None:
        beside = [name for each in pretrained_models(model) for name in getattr(type(each.config), "extra_files", ())]
        self._file = PackedFile(path, weight_files(path, beside))
        self._quantisation, is_packed = Quantisation(self._file), bool(self._file.packed)
        settings = self._quantisation.config if is_packed and is_known(self._quantisation.config) else None
        if is_packed and all(weight.requires_grad for weight in model.parameters()):
            raise ZerofitError(
                f"weights: {path} is quantised with {next(iter(self._file.packed.values())).library}, and such weights "
                "cannot train. Add an adapter or freeze them, or pass the unquantised model's weights."
            )
        self._quantisers = quantisers_of(model, settings, file_is_packed=is_packed)
        self._match = match(model, self._file.stand_ins)
        keys = self._match.keys
        ignored = re.compile("|".join(self._match.ignored) or "$^")
        spare = {key for key in self._file.stand_ins if key not in keys}
        unexpected = sorted(key for key in spare if not ignored.search(key))
        self._check(unexpected)
        self.to_pack = {
            tensor for tensor in self._match.origins if self._packed_key(tensor) or tensor in self._quantisers
        }
        """Those for `take_packed`."""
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

    def _packed_key(self, tensor: Tensor) -> str | None:
        """Under which the file has it packed, if it has."""
        conversion = self._match.origins[tensor][0].conversion
        if (key := next((key for key in conversion.keys if key in self._file.packed), None)) is None:
            return None
        library = self._file.packed[key].library
        has_layer = library != "bitsandbytes" or bitsandbytes.is_still_to_quantise(tensor)
        if conversion.converter or tensor.requires_grad or not has_layer:
            raise self._quantisation.refusal(library, f", and the model has no frozen, quantised layer for {key}")
        return key

    def take_packed(self, tensor: Tensor, device: torch.device) -> Tensor:
        """The quantised weight for one of `to_pack`, which is then no longer among `tensors`."""
        if key := self._packed_key(tensor):
            weight = self._file.read_packed(key, device)
            if bitsandbytes.parts_of(weight) and type(weight) is not type(tensor):
                raise self._quantisation.refusal("bitsandbytes", f", and {key} has other bits than the model's layer")
        else:
            dtype = tensor.dtype if tensor.is_floating_point() else None
            weight = self._quantisers[tensor](self.read([tensor])[tensor].to(device, dtype))
        del self._match.origins[tensor]
        return weight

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

    def read_part(self, tensor: Tensor, split: Split) -> Tensor:
        """A file has a key for each expert, or stacks like the model's. For any other layout it reads all experts."""
        conversion, name, *_ = self._match.origins[tensor][0]
        count, span = split.shape[0], split.span(split.index)
        scales = [self._scales[key].key for key in conversion.keys if key in self._scales]
        part = None
        if narrowed := conversion.narrowed(count, span):
            part = self._convert(narrowed)[name]
        elif all(self._file.stand_ins[key].shape[:1] == (count,) for key in (*conversion.keys, *scales)):
            part = self._convert(conversion, slice(span.start, span.stop))[name]
        return part if part is not None and part.shape == split.own_shape else split.take(self.read([tensor])[tensor])

    @torch.no_grad()
    def _convert(self, conversion: Conversion, rows: slice | None = None) -> dict[str, Tensor]:
        scales = {key: self._scales[key] for key in conversion.keys if key in self._scales}
        stored = self._file.read([*conversion.keys, *(scale.key for scale in scales.values())])
        if rows:  # the files are mapped, so no other rows are read
            stored = {key: values[rows] for key, values in stored.items()}
        for key, scale in scales.items():
            stored[key] = dequantise(stored[key], stored[scale.key], scale.block)
        return conversion.apply(stored)

    def _check_tie(self, first: Origin, other: Origin, ours: Tensor, theirs: Tensor) -> None:
        if not torch.equal(ours, theirs.to(ours.dtype)):
            raise ZerofitError(
                f"weights: the model ties {other.name} to {first.name}, but they differ in {self._file.path}. Give "
                f"{other.name} a Parameter of its own before you make the optimizer."
            )

    def untie(self, model: nn.Module) -> None:
        """Only the first values are compared, since every rank does it. `read` compares the rest."""
        count = len(list(model.parameters()))
        for tensor, (first, *others) in self._match.origins.items():
            for other in others if isinstance(tensor, nn.Parameter) else ():
                ours, theirs = (self._convert(o.conversion)[o.name].flatten()[:_SAMPLE] for o in (first, other))
                path, _, attribute = other.name.rpartition(".")
                layer = unwrapped(other.model.get_submodule(path))
                if not torch.equal(ours, theirs.to(ours.dtype)) and getattr(layer, attribute) is tensor:
                    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
                    setattr(layer, attribute, nn.Parameter(blank, tensor.requires_grad))
                    getattr(other.model, "all_tied_weights_keys", {}).pop(other.name, None)
        if len(list(model.parameters())) > count:
            self._match = match(model, self._file.stand_ins)

    def finish(self) -> None:
        """As `from_pretrained` does, so that the model is saved in the form that it came in."""
        for model, used in self._match.used_mappings.items():
            model._weight_conversions = used  # type: ignore[assignment]
