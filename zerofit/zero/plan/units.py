"""Cuts a model into units."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.low_precision import bitsandbytes, packed
from zerofit.zero.guard import Part, ShardedByEngine, ShardedByInit
from zerofit.zero.hooks import takes_hooks

ROOT = 0
# Where no list of blocks shows the way, a part is cut further while it holds more than this share of the model,
_LARGEST_SHARE = 1 / 4
# and is left to the root unit if it holds less than this one.
_SMALLEST_SHARE = 1 / 200
# A block is left uncut up to this size, however few blocks there are.
_LARGE_BLOCK = 1 << 24
_LARGE_BUFFERS = 1 << 20
_CODES_IN_BUFFERS = ("qweight", "weight_packed")

Named = tuple[str, nn.Module]


@dataclass
class UnitMembers:
    name: str
    module: nn.Module
    parameters: dict[str, Tensor] = field(default_factory=dict)
    """With the parts of a packed weight in its place."""
    packed: dict[Tensor, list[Tensor]] = field(default_factory=dict)
    """The packed weights, each with its parts."""


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _children(name: str, module: nn.Module) -> Iterator[Named]:
    children = module.named_children() if takes_hooks(module) else ()
    return ((f"{name}.{key}".lstrip("."), child) for key, child in children)


def _can_run(module: nn.Module) -> bool:
    return takes_hooks(module) and type(module).forward is not nn.Module.forward


def _listed_blocks(name: str, module: nn.Module, listed: bool = False) -> Iterator[Named]:
    """The children of the outermost ModuleLists."""
    if listed and _can_run(module):
        yield name, module
    elif "expert" not in name.rpartition(".")[2].lower():  # ranks would each want other experts
        for child in _children(name, module):
            yield from _listed_blocks(*child, listed or isinstance(module, nn.ModuleList))


def _blocks(name: str, module: nn.Module, total: int) -> Iterator[Named]:
    """The parts of `module` that each become a unit."""
    listed = list(_listed_blocks(name, module))
    if 2 * sum(_size(block) for block in {block for _, block in listed}) >= _size(module):
        for path, block in listed:
            is_large = _size(block) > max(total * _LARGEST_SHARE, _LARGE_BLOCK)
            inner = list(_listed_blocks(path, block)) if is_large else []
            yield from inner or [(path, block)]
        return
    for path, child in _children(name, module):
        size = _size(child)
        divisible = any(_size(part) for part in child.children())
        if divisible and (size > total * _LARGEST_SHARE or not _can_run(child)):
            yield from _blocks(path, child, total)
        elif size >= total * _SMALLEST_SHARE and _can_run(child):
            yield path, child


def is_managed(name: str, parameter: nn.Parameter) -> bool:
    """Whether it goes into a flat as it is. A frozen special tensor is packed, or else stays whole and untouched."""
    ordinary = (
        type(parameter) is nn.Parameter
        or isinstance(parameter, ShardedByInit | ShardedByEngine | Part)
        or parameter.requires_grad
    )
    ordinary = ordinary and not bitsandbytes.is_4bit(parameter)  # its codes may lie in a floating-point type
    numeric = parameter.is_complex() or (parameter.is_floating_point() and parameter.element_size() > 1)
    if ordinary and numeric and torch_internals.is_plain(parameter):
        return True
    if parameter.requires_grad:
        raise ZerofitError(
            f"{name} is a trainable {type(parameter).__name__} ({parameter.dtype}, {parameter.layout}), which "
            "cannot be sharded. Make it a dense floating-point nn.Parameter, or freeze it. A tensor subclass can "
            "train if it has FSDP2's all-gather methods, and wraps one tensor that has its values in full precision."
        )
    return False


def whole_tensors(model: nn.Module) -> dict[str, int]:
    """By name, the bytes of what no flat takes. Buffers count once they are more than tables and statistics."""
    weights = [(n, p) for n, p in model.named_parameters() if not (is_managed(n, p) or packed.parts_of(p))]
    buffers = {name: _bytes_of(buffer) for name, buffer in model.named_buffers()}
    is_quantised = any(name.rpartition(".")[2] in _CODES_IN_BUFFERS for name in buffers)
    are_large = is_quantised or sum(buffers.values()) >= _LARGE_BUFFERS
    return {name: _bytes_of(weight) for name, weight in weights} | (buffers if are_large else {})


def _bytes_of(tensor: Tensor) -> int:
    parts = torch_internals.plain_parts(tensor).values() or [tensor]
    return sum(part.numel() * part.element_size() for part in parts)


def find_units(model: nn.Module) -> list[UnitMembers]:
    """The root unit, then the blocks in the model's order. A parameter that units share goes to the root."""
    blocks = {block: name for name, block in reversed(list(_blocks("", model, _size(model))))}
    units = [UnitMembers("the root unit", model)]
    owners: dict[nn.Parameter, UnitMembers] = {}
    seen: set[nn.Module] = set()

    def visit(module: nn.Module, unit: UnitMembers) -> None:
        if module in blocks and unit is units[ROOT]:
            if module in seen:
                return
            seen.add(module)
            unit = UnitMembers(blocks[module], module)
            units.append(unit)
        for parameter in module.parameters(recurse=False):
            owners[parameter] = unit if owners.get(parameter, unit) is unit else units[ROOT]
        for child in module.children():
            visit(child, unit)

    visit(model, units[ROOT])
    for name, parameter in model.named_parameters():
        if is_managed(name, parameter):
            owners[parameter].parameters[name] = parameter
        elif parts := packed.parts_of(parameter):
            owners[parameter].parameters |= {name + suffix: part for suffix, part in parts.items()}
            owners[parameter].packed[parameter] = list(parts.values())
    return [unit for unit in units if unit.parameters or unit is units[ROOT]]
