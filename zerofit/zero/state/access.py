"""Whole weights for the user: to read, to write, and to save."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from zerofit.errors import ZerofitError
from zerofit.zero.model import ShardedModel
from zerofit.zero.storage.flat import Flat


def _parameters_of(model: ShardedModel, things: Sequence[Any], call: str) -> list[Tensor]:
    found: dict[Tensor, None] = {}
    for thing in things:
        if isinstance(thing, nn.Module):
            found |= dict.fromkeys(thing.parameters())
        elif isinstance(thing, Tensor):
            found[thing] = None
        else:
            found |= dict.fromkeys(_parameters_of(model, list(thing), call))
    if strangers := [tensor for tensor in found if tensor not in model.places and tensor not in model.unmanaged]:
        raise ZerofitError(
            f"{call} got a tensor of shape {tuple(strangers[0].shape)} that is no parameter of this "
            "engine's model. Pass the model's own modules or parameters."
        )
    return [parameter for parameter in model.places if parameter in found]


@contextmanager
def gathered(model: ShardedModel, things: Sequence[Any], writer: int | None = None) -> Iterator[None]:
    """With a `writer`, that rank's values count, whoever else wrote."""
    parameters = _parameters_of(model, things or [model.module], "engine.gathered()")
    if split := [model.name_of(parameter) for parameter in parameters if model.places[parameter][1].plan.splits]:
        raise ZerofitError(
            f"{split[0]} is split over a tensor-parallel group, so no rank can have it whole in place. Use "
            "engine.full_tensor() and engine.set_full_tensor(), or engine.full_state_dict()."
        )
    units = sorted({model.places[parameter][0] for parameter in parameters}, key=lambda unit: unit.index)
    asked = model.meet_and_keep_writes("engine.gathered()", [model.name_of(parameter) for parameter in parameters])
    model.fence()
    if any(names != asked[0] for names in asked.values()):
        raise ZerofitError(f"Ranks {list(asked)} passed different parameters to engine.gathered(). Pass the same.")
    with ExitStack() as exits:
        if weights := model.weights:
            exits.callback(weights.residency.release_all)
            weights.residency.fetch_together(units)
            for unit in units:
                weights.residency.hold(unit, may_write=True)
                exits.callback(weights.residency.let_go, unit)
            exits.enter_context(weights.saved.watching())
        try:
            yield
        except Exception as error:
            model.world.sequencer.announce(error)
            raise
        model.meet_and_keep_writes("the end of engine.gathered()", suspects=parameters, writer=writer)
        model.fence()


def freeze(model: ShardedModel, things: Sequence[Any]) -> None:
    parameters = _parameters_of(model, things, "engine.freeze_and_free()")
    is_waiting = any(each.used for each in model.gradients.accumulators.values())
    asked = model.meet("engine.freeze_and_free()", [[model.name_of(p) for p in parameters], is_waiting])
    if any(theirs for _, theirs in asked.values()):
        raise ZerofitError("engine.freeze_and_free() would drop gradients that wait for a step. Call it after step().")
    if len(asked) > 1:
        raise ZerofitError(f"Ranks {list(asked)} passed different parameters to freeze_and_free(). Pass the same.")
    for parameter in parameters:
        parameter.requires_grad_(False)
    model.world.sequencer.forget_scripts()  # or their reductions would be replayed, with zeros
    if model.updater:
        model.updater.forget(set(parameters))


def whole_parameters(
    model: ShardedModel, flat: Flat, owned: Tensor, positions: Iterable[int]
) -> Iterator[tuple[int, Tensor]]:
    """A collective. From a tensor that covers the flat's owned span on every rank, some parameters' whole values."""
    whole = owned
    if owned.numel() != flat.layout.size:
        whole = owned.new_empty(flat.layout.size)
        model.transport.all_gather(whole, owned, f"gathering {flat.names[0]}")()
    for position in positions:
        part, split = flat.view(whole, position), flat.splits[position]
        yield position, split.join(part, model.mesh, flat.names[position]) if split else part


def full_state_dict(
    model: ShardedModel, *, rank0_only: bool, rounded: bool = False, exclude_frozen: bool = False
) -> dict[str, Any]:
    """`rounded` gives the compute weights in place of the master weights."""
    model.meet_and_keep_writes("engine.full_state_dict()")
    keeps = model.world.rank == 0 or not rank0_only
    left_out = {p for p in model.module.parameters() if exclude_frozen and not p.requires_grad}
    values: dict[Tensor, Tensor] = {}
    for flat in (flat for flat in model.flats if not left_out.issuperset(flat.parameters)):
        owned = flat.weights.load() if rounded else flat.load_master()
        for position, whole in whole_parameters(model, flat, owned, range(len(flat.parameters))):
            if keeps:
                values[flat.parameters[position]] = whole.to("cpu", copy=True)
    if not keeps:
        return {}
    state = model.module.state_dict(keep_vars=True)
    for name, value in list(state.items()):
        if isinstance(value, torch.Tensor) and value in left_out:
            del state[name]
        elif isinstance(value, torch.Tensor):
            state[name] = values[value] if value in values else value.detach().to("cpu", copy=True)
    return state
