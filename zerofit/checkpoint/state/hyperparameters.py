"""The optimizer's options and the scheduler's state: what is small, and the same on any layout."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from zerofit.checkpoint.format.encoding import encode
from zerofit.checkpoint.format.manifest import Manifest, OptimizerEntry
from zerofit.errors import CheckpointError
from zerofit.optim.combined import parts_of
from zerofit.optim.kinds import steps_in_parts
from zerofit.optim.muon import MuonWithExperts
from zerofit.optim.schedules import Schedule

# These say where and how the update runs, which is this run's choice.
_NOT_SAVED = {"params", "param_names", "fused", "foreach", "capturable", "preconditioners_on_host"}
_RATES = ("lr", "initial_lr")

_log = logging.getLogger("zerofit")


def _without_functions(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """The script makes its functions again."""
    return {key: value for key, value in mapping.items() if key not in _NOT_SAVED and not callable(value)}


def _own_values(optimizer: Optimizer) -> dict[str, Any]:
    """An optimizer from elsewhere may count its steps in an attribute, or under a key that is no parameter."""
    plain = {} if steps_in_parts(optimizer) else vars(optimizer)
    return {
        "attributes": {name: value for name, value in plain.items() if type(value) in (int, float)},
        "state": {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)},
    }


def _assign(group: dict[str, Any], options: dict[str, Any]) -> None:
    for name, value in options.items():
        if isinstance(group.get(name), Tensor) and name in _RATES:
            group[name].fill_(float(value))
        elif isinstance(group.get(name), Tensor) and isinstance(value, Tensor):
            group[name] = value.to(group[name].device)
        else:
            group[name] = value


def _differ(one: Any, other: Any) -> bool:
    """By their text, since an option may hold tensors. But 0 is 0.0."""
    are_numbers = isinstance(one, int | float) and isinstance(other, int | float)
    return one != other if are_numbers else str(one) != str(other)


class Hyperparameters:
    def __init__(self, optimizer: Optimizer | None, scheduler: Any) -> None:
        self.optimizer, self.scheduler = optimizer, scheduler
        self._groups = optimizer.param_groups if optimizer else []
        groups = [group for part in parts_of(optimizer) for group in part.param_groups] if optimizer else []
        self._starts = {id(group): copy.deepcopy(_without_functions(group)) for group in groups}

    @property
    def _at_start(self) -> list[dict[str, Any]]:
        """By identity, since swapping the experts can change which groups there are."""
        return [self._starts[id(group)] for group in self._groups if id(group) in self._starts]

    @property
    def scheduler_type(self) -> str | None:
        if self.scheduler is None:
            return None
        return self.scheduler.type if isinstance(self.scheduler, Schedule) else type(self.scheduler).__name__

    def entry(self, name_of: Callable[[Tensor], str]) -> OptimizerEntry | None:
        if not self.optimizer:
            return None
        groups = [[name_of(parameter) for parameter in group["params"]] for group in self._groups]
        return OptimizerEntry(types=[type(part).__name__ for part in parts_of(self.optimizer)], groups=groups)

    def swaps_experts(self, saved: OptimizerEntry | None, name_of: Callable[[Tensor], str]) -> bool:
        """Whether the checkpoint has a mixture's experts under AdamW, where the config gives them to Muon."""
        if not (saved and isinstance(self.optimizer, MuonWithExperts)):
            return False
        with self.swapping_experts(True, keep=False):
            mine = self.entry(name_of)
        return mine is not None and list(map(set, mine.groups)) == list(map(set, saved.groups))

    @contextmanager
    def swapping_experts(self, swapped: bool | None, *, keep: bool) -> Iterator[None]:
        """None leaves them where they are. A failure always puts them back."""
        optimizer = self.optimizer
        with ExitStack() as undo:
            if swapped is not None and isinstance(optimizer, MuonWithExperts):
                undo.callback(optimizer.swap, optimizer.swapped)
                optimizer.swap(swapped)
            yield
            if keep:
                undo.pop_all()

    def record(self) -> dict[str, Any]:
        if self.scheduler is not None and not hasattr(self.scheduler, "state_dict"):
            raise CheckpointError(f"The scheduler, a {self.scheduler_type}, needs a state_dict() to be saved.")
        return {
            "param_groups": [_without_functions(group) for group in self._groups],
            "param_groups_at_start": self._at_start,
            "optimizers": [_own_values(part) for part in parts_of(self.optimizer)] if self.optimizer else [],
            "scheduler": self.scheduler and _without_functions(self.scheduler.state_dict()),
        }

    def check_can_be_saved(self) -> None:
        for name, value in self.record().items():
            encode(value, name, lambda _: "")

    def check(self, manifest: Manifest, mine: OptimizerEntry | None, *, scheduler: bool) -> None:
        """`mine` is None if the optimizer is not to be loaded."""
        saved, way_out = manifest.optimizer, "load_optimizer_states=False"
        if mine and (not saved or saved.types != mine.types):
            theirs = " and ".join(saved.types) if saved else "no optimizer"
            raise CheckpointError(f"It has {theirs}, and this engine {' and '.join(mine.types)}. Pass {way_out}.")
        if mine and saved and list(map(set, saved.groups)) != list(map(set, mine.groups)):
            here, there = ({name: at for at, names in enumerate(e.groups) for name in names} for e in (mine, saved))
            name = next((name for name in here | there if here.get(name) != there.get(name)), "")
            difference = f"{name} is in group {there.get(name)} there and in group {here.get(name)} here"
            raise CheckpointError(
                f"Its optimizer has other parameter groups: {difference if name else 'their number differs'}. "
                f"Build the same groups, or pass {way_out}."
            )
        same_groups = saved and len(saved.groups) == len(self._groups)
        if scheduler and self.scheduler is not None and (manifest.scheduler != self.scheduler_type or not same_groups):
            raise CheckpointError(
                f"Its scheduler is {manifest.scheduler}, for {len(saved.groups) if saved else 0} groups, and this "
                f"engine's is {self.scheduler_type}, for {len(self._groups)}. Pass load_lr_scheduler_states=False."
            )

    def load(self, record: dict[str, Any], *, optimizer: bool, scheduler: bool) -> None:
        scheduler = scheduler and self.scheduler is not None
        for group, saved in zip(self._groups, record["param_groups"], strict=False):
            # The learning rate belongs to the scheduler, if there is one.
            rates = scheduler or (optimizer and self.scheduler is None)
            _assign(group, {name: value for name, value in saved.items() if (rates if name in _RATES else optimizer)})
        if optimizer and self.optimizer:
            for part, own in zip(parts_of(self.optimizer), record["optimizers"], strict=True):
                vars(part).update({name: value for name, value in own["attributes"].items() if name in vars(part)})
                part.state.update(own["state"])
        if scheduler:
            self.scheduler.load_state_dict(self.scheduler.state_dict() | record["scheduler"])

    def warn_of_overridden_options(self, record: dict[str, Any]) -> None:
        """As in PyTorch the saved options win, which a user who has just edited one does not expect."""
        for mine, theirs in zip(self._at_start, record["param_groups_at_start"], strict=False):
            for name in (name for name in mine if name in theirs and _differ(mine[name], theirs[name])):
                if name != "lr" or self.scheduler is None:
                    _log.warning(
                        "zerofit: this run sets the optimizer's %s to %s, but goes on with the checkpoint's, which "
                        "began as %s. To change it, set %s in engine.optimizer.param_groups%s after loading.",
                        *("lr" if name == "initial_lr" else name, mine[name], theirs[name], name),
                        ", or base_lrs in a torch scheduler," * (name == "initial_lr"),
                    )
                    return
