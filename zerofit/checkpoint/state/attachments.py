"""What methods keep in a checkpoint beside the engine's own state: per-parameter state, and named states."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from torch import Tensor

from zerofit.checkpoint.format.encoding import decode
from zerofit.checkpoint.io.contents import Contents
from zerofit.checkpoint.io.reader import Reader
from zerofit.errors import CheckpointError
from zerofit.zero.state.sharded_state import ShardedState
from zerofit.zero.state.windows import KeyedStore, Windows
from zerofit.zero.storage.array import ShardedArray
from zerofit.zero.storage.flat import Flat


class Stateful(Protocol):
    """What `engine.add_state` takes."""

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any], /) -> object: ...


def _keys(kind: str, flat: Flat, name_of: Callable[[Tensor], str]) -> dict[int, str]:
    return {at: f"companion/{kind}/{name_of(parameter)}" for at, parameter in enumerate(flat.parameters)}


def add_attachments(
    contents: Contents, sharded: ShardedState, states: Mapping[str, Stateful], name_of: Callable[[Tensor], str]
) -> dict[str, Any]:
    """Gives the manifest's description of this rank's states."""
    for kind, per_parameter in sharded.per_parameter.items():
        for flat, array in per_parameter.arrays.items():
            if flat.is_original:
                contents.add(KeyedStore.of_array(flat, array, _keys(kind, flat, name_of)))
    described = {}
    for name, stateful in states.items():
        state = stateful.state_dict()
        if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
            raise CheckpointError(f"The state_dict() of {name} must give a dict whose keys are strings.")
        described[name] = {key: contents.encode(value, f"{name}[{key!r}]") for key, value in state.items()}
    return described


class _SavedState(Mapping[str, Any]):
    """Reads a value when it is asked for, since no rank may have room for all."""

    def __init__(self, encoded: dict[str, Any], reader: Reader) -> None:
        self._encoded, self._reader = encoded, reader

    def __getitem__(self, key: str) -> Any:
        return decode(self._encoded[key], self._reader.tensor)

    def __contains__(self, key: object) -> bool:
        return key in self._encoded

    def __iter__(self) -> Iterator[str]:
        return iter(self._encoded)

    def __len__(self) -> int:
        return len(self._encoded)

    def copy(self) -> dict[str, Any]:
        """torch's optimizers call it."""
        return dict(self)


class SavedAttachments:
    """It outlives its load: a method may be attached only after `initialize` has resumed."""

    def __init__(self, reader: Reader, state: ShardedState, names: dict[Tensor, str]) -> None:
        self._reader, self._state, self._names = reader, state, names
        self.kinds = {key.split("/")[1] for key in reader.manifest.tensors if key.startswith("companion/")}
        self.states = set(reader.manifest.states)

    def _keyed(self, kind: str, flat: Flat, array: ShardedArray) -> KeyedStore:
        keys = _keys(kind, flat, self._names.__getitem__)
        saved = {position: key for position, key in keys.items() if key in self._reader.manifest.tensors}
        return KeyedStore.of_array(flat, array, saved)

    def verify(self) -> None:
        reader, world = self._reader, self._state.mesh.everyone.link
        for kind in self.kinds:
            for flat in self._state.table.flats:
                reader.verify_extents(self._keyed(kind, flat, flat.master).extents)

        def verify_share(key: str) -> None:
            """Any rank may read a named state, and the ranks share the work of checking them."""
            if any(piece.shard % world.size == world.rank for piece in reader.entry(key).pieces[:1]):
                reader.verify(key)

        for state in reader.manifest.states.values():
            decode(list(state.values()), verify_share)

    def load_per_parameter(self, kind: str) -> None:
        """What the checkpoint lacks starts afresh."""
        per_parameter, windows = self._state.per_parameter[kind], Windows(self._state.tiers)
        per_parameter.reset()
        for flat, array in per_parameter.arrays.items():
            for part, values in windows.edit(self._keyed(kind, flat, array)):
                self._reader.read_into(part.key, part.start, values)

    def load_state(self, name: str, stateful: Stateful) -> None:
        if name in self.states:
            stateful.load_state_dict(_SavedState(self._reader.manifest.states[name], self._reader))
