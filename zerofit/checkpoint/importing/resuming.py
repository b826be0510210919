"""Puts an imported checkpoint's optimizer and scheduler into the terms of the engine that loads it.

DeepSpeed saves neither's class, and leaves out frozen parameters and empty groups. Where the engine's own fit what
was saved, this fills those in, in memory. What does not fit is left as it is, for the load's usual checks to name.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from zerofit.checkpoint.format.manifest import Manifest, OptimizerEntry
from zerofit.checkpoint.importing.optimizer import POSITION
from zerofit.checkpoint.importing.optimizer_types import ADAM_OR_ADAMW, UNKNOWN
from zerofit.checkpoint.state.hyperparameters import Hyperparameters
from zerofit.errors import CheckpointError
from zerofit.optim.schedules import DEEPSPEEDS_POSITION, Schedule

NameOf = Callable[[Tensor], str]

# These have the same state and differ only in options, which a load restores where the checkpoint has them.
_ADAMS = {"Adam", "AdamW", "UncorrectedAdam"}
_SETUP = {"fused", "foreach", "capturable", "differentiable"}
_VARY_WITH_TORCHS_VERSION = {"verbose", "default_min_lr"}


def _may_be(optimizer: Optimizer, saved_type: str, options: dict[str, Any]) -> bool:
    classes = {cls.__name__ for cls in type(optimizer).__mro__}
    if saved_type in classes or (saved_type in ("Adam", "AdamW", ADAM_OR_ADAMW) and classes & _ADAMS):
        return True
    if type(optimizer).__module__.startswith(("torch.optim.", "zerofit.")):  # an import tells these apart
        return False
    # Any other is known only by its options.
    return all(name in options or name in _SETUP or callable(value) for name, value in optimizer.defaults.items())


def _name_by_position(saved: OptimizerEntry, optimizer: Optimizer, name_of: NameOf) -> None:
    """As torch's own `load_state_dict` does."""
    mine = [group["params"] for group in optimizer.param_groups if group["params"]]
    sizes, saved_sizes = list(map(len, mine)), [len(group) for group in saved.groups if group]
    if sizes != saved_sizes:  # one of the two may hold the frozen parameters too, which have no state
        mine = [[parameter for parameter in group if parameter.requires_grad] for group in mine]
        saved.groups = [[place for place in group if place in saved.state] for group in saved.groups]
    if [len(group) for group in mine if group] != [len(group) for group in saved.groups if group]:
        raise CheckpointError(
            f"Its optimizer has groups of {saved_sizes} parameters, and this engine's of {sizes}. Build the same "
            "groups, or pass load_optimizer_states=False."
        )
    places = (place for group in saved.groups for place in group)
    names = dict(zip(places, (name_of(parameter) for group in mine for parameter in group), strict=True))
    saved.groups = [[names[place] for place in group] for group in saved.groups]
    saved.state = {names[place]: state for place, state in saved.state.items()}


def _check_shapes(manifest: Manifest, saved: OptimizerEntry) -> None:
    """They are all that can show that parameters which go by position are in another order."""
    for name, state in saved.state.items():
        weight = manifest.tensors.get(f"model/{name}")
        keys = [value["$tensor"] for value in state.values() if isinstance(value, dict) and "$tensor" in value]
        shapes = [manifest.tensors[key].shape for key in keys]
        if weight and shapes and weight.shape not in shapes:
            raise CheckpointError(
                f"Its optimizer has state of shape {tuple(shapes[0])} in the place of {name}. Give the optimizer its "
                "parameters in the order that they had under DeepSpeed, or pass load_optimizer_states=False."
            )


def _match_groups(saved: OptimizerEntry, optimizer: Optimizer, name_of: NameOf) -> list[int | None] | None:
    """For each of the engine's groups, the saved one with the same parameters. None if they do not pair."""
    stepped = {name for group in saved.groups for name in group}
    unmatched = [index for index, group in enumerate(saved.groups) if group]
    places: list[int | None] = []
    for group in optimizer.param_groups:
        members = {name_of(p) for p in group["params"] if name_of(p) in stepped or (p.requires_grad and p.numel())}
        if members and not (unmatched and members == set(saved.groups[unmatched[0]])):
            return None
        places.append(unmatched.pop(0) if members else None)
    return None if unmatched else places


def _public(state: dict[str, Any]) -> set[str]:
    """The keys whose values are data."""
    kinds = (type(None), bool, int, float, str, list, tuple, dict, torch.Tensor)
    names = {name for name, value in state.items() if isinstance(value, kinds) and not str(name).startswith("_")}
    return names - _VARY_WITH_TORCHS_VERSION


def _is_state_of(scheduler: Any, saved: dict[str, Any]) -> bool:
    if not hasattr(scheduler, "state_dict"):
        return False
    if isinstance(scheduler, Schedule):
        return DEEPSPEEDS_POSITION in saved
    if hasattr(lr_scheduler, type(scheduler).__name__):  # some of torch's have only a part of another's keys
        return _public(scheduler.state_dict()) == _public(saved)
    return _public(scheduler.state_dict()) <= set(saved)


def _regroup(saved: list[Any], places: list[int | None], mine: list[Any]) -> list[Any]:
    return [own if place is None else saved[place] for place, own in zip(places, mine, strict=True)]


def _regroup_scheduler(saved: dict[str, Any], mine: dict[str, Any], places: list[int | None], groups: int) -> None:
    """Its lists with a value for each group. `groups` is the saved number."""
    for name, own in mine.items():
        theirs = saved.get(name)
        if isinstance(own, list) and isinstance(theirs, list) and (len(own), len(theirs)) == (len(places), groups):
            saved[name] = _regroup(theirs, places, own)


def fit_to_engine(
    manifest: Manifest, record: dict[str, Any], mine: Hyperparameters, name_of: NameOf, *, loads_optimizer: bool
) -> None:
    """It changes `manifest` and `record`. `name_of` gives the checkpoint's name for one of the engine's parameters."""
    saved, optimizer, scheduler = manifest.optimizer, mine.optimizer, mine.scheduler
    if not (saved and optimizer):
        return
    if _may_be(optimizer, saved.types[0], record["param_groups"][0]):
        if loads_optimizer and any(name.startswith(POSITION) for group in saved.groups for name in group):
            _name_by_position(saved, optimizer, name_of)
            if saved.types[0] not in ("Adafactor", UNKNOWN):  # whose state need not have its parameter's shape
                _check_shapes(manifest, saved)
        saved.types = [type(optimizer).__name__]
    is_my_scheduler = manifest.scheduler and scheduler is not None and _is_state_of(scheduler, record["scheduler"])
    if is_my_scheduler:
        manifest.scheduler = mine.scheduler_type
    elif manifest.scheduler and manifest.scheduler == mine.scheduler_type:  # the script's took the config's place
        manifest.scheduler = UNKNOWN

    if (places := _match_groups(saved, optimizer, name_of)) is None:
        return
    if is_my_scheduler and len(places) != len(saved.groups):
        _regroup_scheduler(record["scheduler"], scheduler.state_dict(), places, len(saved.groups))
    for name in ("param_groups", "param_groups_at_start"):
        record[name] = _regroup(record[name], places, [{}] * len(places))
    saved.groups = [list(map(name_of, group["params"])) for group in optimizer.param_groups]
