"""Where each of a model's parameters lies."""

from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from zerofit.errors import ZerofitError
from zerofit.zero.plan.units import ROOT
from zerofit.zero.storage.flat import Flat
from zerofit.zero.unit import Unit


class ParamRef(NamedTuple):
    unit: Unit
    flat: Flat
    position: int

    @property
    def parameter(self) -> Tensor:
        return self.flat.parameters[self.position]

    @property
    def name(self) -> str:
        return self.flat.names[self.position]


class ParameterTable:
    """It never changes once the model is sharded. The root unit comes first, and then the blocks in their order."""

    def __init__(self, units: list[Unit]) -> None:
        self.units = units
        self.module = units[ROOT].module
        self.flats = [flat for unit in units for flat in unit.flats]
        self.trainable_flats = [flat for flat in self.flats if flat.plan.trainable]
        self.refs = {
            parameter: ParamRef(unit, flat, position)
            for unit in units
            for flat in unit.flats
            for position, parameter in enumerate(flat.parameters)
        }
        self.packed = {weight: parts for unit in units for weight, parts in unit.packed.items()}
        """Each with its parts, which are in `refs`. A wrapper itself is not."""
        self.absent = {parameter for flat in self.flats if flat.is_absent for parameter in flat.parameters}
        """Those that only other stages of a pipeline hold."""
        self.has_parts = any(flat.plan.splits for flat in self.flats)
        self.persistent = {flat.parameters[position] for flat in self.flats for position in flat.persistent}
        self.unmanaged: dict[Tensor, str] = {
            parameter: name for name, parameter in self.module.named_parameters() if not self.is_sharded(parameter)
        }
        """Frozen weights of unknown kinds, which stay replicated, with their names."""

    def ref_under(self, tensor: Tensor) -> ParamRef:
        """For a packed weight, that of its first part."""
        return self.refs[self.packed[tensor][0] if tensor in self.packed else tensor]

    def is_sharded(self, tensor: object) -> bool:
        return tensor in self.refs or tensor in self.packed

    def __contains__(self, tensor: object) -> bool:
        return self.is_sharded(tensor) or tensor in self.unmanaged

    def sharded_among(self, things: Iterable[Any], call: str) -> list[Tensor]:
        """The sharded parameters of the modules, parameters and lists of those that a user passed to `call`."""
        found = set(_tensors_of(things))
        for tensor in found:
            if tensor not in self:
                raise ZerofitError(
                    f"{call} got a tensor of shape {tuple(tensor.shape)} that is no parameter of this "
                    "engine's model. Pass the model's own modules or parameters."
                )
        found |= {part for tensor in found for part in self.packed.get(tensor, ())}
        return [parameter for parameter in self.refs if parameter in found]


def _tensors_of(things: Iterable[Any]) -> Iterable[Tensor]:
    for thing in things:
        if isinstance(thing, nn.Module):
            yield from thing.parameters()
        elif isinstance(thing, Tensor):
            yield thing
        else:
            yield from _tensors_of(thing)


def check_in_model(optimized: Iterable[Tensor], parameters: Container[Tensor]) -> None:
    for tensor in optimized:
        if tensor not in parameters:
            raise ZerofitError(
                f"The optimizer holds a tensor of shape {tuple(tensor.shape)} that is not a parameter of the model. "
                "Register it in the model, and build the optimizer from the same model that zerofit.initialize gets."
            )
