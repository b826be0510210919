"""`optimizer.state_dict()` and `load_state_dict()`, with the full state, as one process has it."""

import functools
import io
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zerofit.errors import ZerofitError
from zerofit.optim.combined import parts_of
from zerofit.optim.kinds import Reach
from zerofit.zero.state.sharded_state import ShardedState
from zerofit.zero.step.optimizer_state import loaded
from zerofit.zero.storage.flat import Flat
from zerofit.zero.storage.stores import Stored

_SAVE, _LOAD = "optimizer.state_dict()", "optimizer.load_state_dict()"
StateDict = dict[str, Any]


class _InFragments:
    """In an entry that travels, marks a value of which a rank has only a fragment or a part."""


class OptimizerDicts:
    """Owns the hooks through which torch's two methods get the full state, and give it. Call both on every rank."""

    def __init__(self, state: ShardedState, calling: Callable[[str], AbstractContextManager[None]]) -> None:
        self._state, self._calling, self._hooks = state, calling, ExitStack()
        self.are_lazy = False
        """Whether the state is gathered only when it is looked at, for a caller that usually throws it away."""
        self._loading: tuple[Any, list[dict[str, Any]], StateDict] | None = None
        for optimizer in (
            dict.fromkeys([state.optimizer.optimizer, *state.optimizer.reaches]) if state.optimizer else ()
        ):
            # Innermost, so that the user's own hooks see the full state too.
            self._hooks.enter_context(optimizer.register_state_dict_post_hook(self._after_saving, prepend=True))
            self._hooks.enter_context(optimizer.register_load_state_dict_pre_hook(self._before_loading))
            self._hooks.enter_context(optimizer.register_load_state_dict_post_hook(self._after_loading, prepend=True))

    def close(self) -> None:
        self._hooks.close()
        del self._calling

    # Saving

    def _after_saving(self, optimizer: Optimizer, saved: StateDict) -> None:
        numbered = _numbered(optimizer, saved)
        others = {key: value for key, value in saved["state"].items() if key not in numbered}
        assert self._state.optimizer
        gather = functools.partial(self._gather, numbered, others, self._state.optimizer.changes)
        saved["state"] = _Lazy(gather) if self.are_lazy else gather()

    def _gather(self, numbered: dict[int, Tensor], others: dict[Any, Any], changes: int) -> dict[Any, Any]:
        state = self._state
        if not state.optimizer or state.optimizer.changes != changes:
            raise ZerofitError(f"This {_SAVE} is from before a step. Look at its state before the next one.")
        with self._calling(_SAVE):
            entries = self._share_entries(numbered)
            in_fragments: dict[tuple[Flat, str], dict[int, dict[str, Any]]] = {}
            for number, entry in entries.items():
                for key in (key for key, value in entry.items() if value is _InFragments):
                    _, flat, position = state.table.refs[numbered[number]]
                    in_fragments.setdefault((flat, key), {})[position] = entry
            for (flat, key), by_position in in_fragments.items():
                for position, full in flat.full_tensors(state.optimizer.as_array(flat, key, by_position), by_position):
                    by_position[position][key] = full.to("cpu", copy=True)
        return {**entries, **others}

    def _share_entries(self, numbered: dict[int, Tensor]) -> dict[int, dict[str, Any]]:
        """Each comes from the lowest rank that has some of it."""
        state = self._state
        assert state.optimizer
        mine = {number: entry for number, parameter in numbered.items() if (entry := state.optimizer.of(parameter))}
        senders: dict[int, int] = {}
        for rank, numbers in state.control.all_gather(_SAVE, list(mine)).items():
            senders = dict.fromkeys(numbers, rank) | senders
        held = state.optimizer.holdings()
        in_full = {ref.parameter for _, ref, in_fragments in held if not (in_fragments or ref.flat.plan.splits)}
        entries = {}
        for number, sender in sorted(senders.items()):
            sent = None
            if sender == state.rank:
                sent = _with_marks(mine[number], numbered[number] in in_full)
            entries[number] = self._broadcast(sent, sender)
        return entries

    def _broadcast(self, entry: Any, sender: int) -> Any:
        """As a pickle, since an optimizer may keep any object. It comes from a rank of this job."""
        transport, device, file = self._state.mesh.everyone, self._state.device, io.BytesIO()
        torch.save(entry, file)
        data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8).to(device)
        size = torch.tensor([len(data)], device=device)
        transport.broadcast(size, sender, _SAVE)
        data = data if sender == self._state.rank else data.new_empty(int(size))
        transport.broadcast(data, sender, _SAVE)
        return torch.load(io.BytesIO(data.cpu().numpy().tobytes()), map_location="cpu", weights_only=False)

    # Loading

    def _before_loading(self, optimizer: Optimizer, saved: StateDict) -> StateDict:
        """torch takes only the options. It would put all of the state on the device, in the compute type."""
        sizes = [[len(group["params"]) for group in each] for each in (optimizer.param_groups, saved["param_groups"])]
        with self._calling(_LOAD):
            if sizes[0] == sizes[1]:  # else torch says what is wrong
                self._check_shapes(optimizer, saved)
        self._loading = optimizer.state, optimizer.param_groups, saved
        return saved | {"state": {}}

    def _check_shapes(self, optimizer: Optimizer, saved: StateDict) -> None:
        state = self._state
        assert state.optimizer
        parts = [part for part in parts_of(optimizer) if state.optimizer.reaches[part] is Reach.ELEMENT]
        in_fragments = {parameter for part in parts for group in part.param_groups for parameter in group["params"]}
        for number, parameter in _numbered(optimizer, saved).items():
            if parameter not in in_fragments or not (ref := state.table.refs.get(parameter)):
                continue
            split = ref.flat.splits[ref.position]
            shape = tuple(split.shape if split else parameter.shape)
            for key, value in saved["state"].get(number, {}).items():
                if isinstance(value, Tensor) and value.dim() and value.shape != shape:
                    raise ZerofitError(
                        f"{_LOAD} got a {key} of shape {tuple(value.shape)} for {ref.name}, which has {shape}. Build "
                        "the optimizer that was saved, with its parameters in the same order."
                    )

    def _after_loading(self, optimizer: Optimizer) -> None:
        assert self._loading and self._state.optimizer
        (own_state, groups, saved), self._loading = self._loading, None
        # torch has made new dicts, and the engine and the schedulers refer to the old.
        for group, options in zip(groups, optimizer.param_groups, strict=True):
            group.update(options)
        optimizer.state, optimizer.param_groups = own_state, groups
        numbered = _numbered(optimizer, saved)
        full_state = {numbered[number]: entry for number, entry in saved["state"].items() if number in numbered}
        for part in parts_of(optimizer):
            own = [parameter for group in part.param_groups for parameter in group["params"]]
            self._state.optimizer.replace(part, {each: full_state[each] for each in own if each in full_state})
        optimizer.state.update({key: value for key, value in saved["state"].items() if key not in numbered})


class _Lazy(Mapping[Any, Any]):
    def __init__(self, make: Callable[[], dict[Any, Any]]) -> None:
        self._content = functools.cache(make)

    def __getitem__(self, key: Any) -> Any:
        return self._content()[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._content())

    def __len__(self) -> int:
        return len(self._content())

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())


def _numbered(optimizer: Optimizer, saved: StateDict) -> dict[int, Tensor]:
    pairs = zip(saved["param_groups"], optimizer.param_groups, strict=True)
    return {number: p for theirs, own in pairs for number, p in zip(theirs["params"], own["params"], strict=True)}


def _with_marks(entry: dict[str, Any], is_full: bool) -> dict[str, Any]:
    def is_fragment(value: Any) -> bool:
        return not is_full and (isinstance(value, Stored) or (isinstance(value, Tensor) and value.dim() > 0))

    return {key: _InFragments if is_fragment(value) else loaded(value) for key, value in entry.items()}
