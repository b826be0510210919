"""A load: first check everything that it will read, and only then change the engine."""

import copy
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from zerofit import torch_internals
from zerofit.checkpoint.format import manifest as manifests
from zerofit.checkpoint.format.tensor_file import dtype_name, dtype_named
from zerofit.checkpoint.importing.resuming import fit_to_engine
from zerofit.checkpoint.io.failures import checkpoint_error
from zerofit.checkpoint.io.reader import Reader
from zerofit.checkpoint.state.attachments import SavedAttachments
from zerofit.checkpoint.state.hyperparameters import Hyperparameters
from zerofit.checkpoint.state.inventory import Inventory, Item, portable
from zerofit.checkpoint.state.matching import match
from zerofit.checkpoint.state.optimizer_state import SavedState
from zerofit.comm.ordering.control import Control
from zerofit.config.mesh import TENSOR_AXES
from zerofit.device import dense, write_back
from zerofit.errors import CheckpointError, some_of
from zerofit.zero.state.sharded_state import ShardedState
from zerofit.zero.state.windows import KeyedStore, Windows
from zerofit.zero.storage.array import ShardedArray
from zerofit.zero.storage.flat import Flat

_CALL = "engine.load_checkpoint()"
_log = logging.getLogger("zerofit")


@dataclass(frozen=True)
class LoadOptions:
    strict: bool = True
    optimizer: bool = True
    scheduler: bool = True
    attachments: bool = True


def agree_on_folders(control: Control, directory: Path, look: Callable[[], list[Path]]) -> list[Path]:
    """Hosts may each have their own disk, so all go by the first rank that finds any."""
    with control.raising_on_all_ranks(_CALL, checkpoint_error(f"Nothing was loaded from {directory}.")):
        mine = [str(folder.relative_to(directory)) for folder in look()]
    found = control.all_gather(_CALL, mine).values()
    return [directory / name for name in next(filter(None, found), [])]


class Load:
    """One load, on all ranks. Making one checks all that `apply` will read, and changes nothing.

    Its shards stay open until `files` is closed.
    """

    def __init__(
        self,
        state: ShardedState,
        hyperparameters: Hyperparameters,
        folder: Path,
        options: LoadOptions,
        files: ExitStack,
    ) -> None:
        self._state, self._rank, self.folder = state, state.rank, folder
        self._hyperparameters, self._options = hyperparameters, options
        self._not_loaded = f"{folder} was not loaded."
        self._windows = Windows(state.tiers)
        state.flush_weights(_CALL)
        with self._on_all_ranks(self._not_loaded):
            text = "" if self._rank else manifests.read_text(folder)
        text = state.control.all_gather(_CALL, text)[0]
        with self._on_all_ranks(self._not_loaded):
            self.manifest = manifests.parse(text, folder)
            self._reader = Reader(folder, self.manifest)
            files.enter_context(self._reader.keeping_shards_open())
            self._check()
        self._check_what_was_left_out()

    def _on_all_ranks(self, outcome: str) -> AbstractContextManager[None]:
        return self._state.control.raising_on_all_ranks(_CALL, checkpoint_error(outcome))

    def _check(self) -> None:
        state, manifest, options, reader = self._state, self.manifest, self._options, self._reader
        table = state.table
        self._inventory = inventory = Inventory(state)
        self._match = found = match(inventory, manifest, strict=options.strict, quiet=self._rank > 0)
        # The checkpoint's name for a tied parameter may be another of the model's names for it.
        names = {item.tensor: key.removeprefix("model/") for item, key in (found.left_out | found.stored).items()}
        names = {p: names.get(p) or inventory.name_of(p) for p in (*table.refs, *table.packed, *table.unmanaged)}
        optimizer = state.optimizer if options.optimizer else None
        hyperparameters, name_of = self._hyperparameters, names.__getitem__
        self.record = reader.record(self._rank if self._rank < len(manifest.shards) else 0)
        for item in found.in_extra_state:
            if list(self.record["extra_state"][item.names[0]].shape) != item.spec.shape:
                raise CheckpointError(f"Its {item.names[0]} has another shape. Quantise the model as it was then.")
        if "imported_from" in self.record and (options.optimizer or options.scheduler):
            fit_to_engine(manifest, self.record, hyperparameters, name_of, loads_optimizer=bool(optimizer))
        self._swaps_experts = hyperparameters.swaps_experts(manifest.optimizer, name_of) if optimizer else None
        if self._swaps_experts and state.mesh.shape.expert > 1:
            raise CheckpointError(
                "It trained the experts with AdamW, where this config has Muon, and such a run cannot go on under "
                "expert_parallel. Remove that section, or pass load_optimizer_states=False."
            )
        with hyperparameters.swapping_experts(self._swaps_experts, keep=False):
            entry = hyperparameters.entry(name_of) if optimizer else None
            hyperparameters.check(manifest, entry, scheduler=options.scheduler)
            self._optimizer_state = SavedState(reader, optimizer, names) if optimizer else None

        if (first := self._rank - state.mesh.index(TENSOR_AXES)) != self._rank:  # a tensor-parallel group draws alike
            self.record["random"] = reader.record(first if first < len(manifest.shards) else 0)["random"]
        self._weights = [
            KeyedStore.of_array(flat, flat.master, inventory.keys_in(flat, found.stored)) for flat in table.flats
        ]
        self._gradients: dict[Flat, dict[int, str]] = {}
        for flat in table.trainable_flats if optimizer else ():
            keys = {at: f"gradient/{names[parameter]}" for at, parameter in enumerate(flat.parameters)}
            if keys := {at: key for at, key in keys.items() if key in manifest.tensors}:
                self._gradients[flat] = keys

        gradients = [KeyedStore.of_array(flat, flat.master, keys) for flat, keys in self._gradients.items()]
        for keyed in (*self._weights, *gradients):
            reader.verify_extents(keyed.extents)
        if self._optimizer_state:
            self._optimizer_state.verify()
        self.attachments = SavedAttachments(reader, state, names)
        if options.attachments:
            self.attachments.verify()
        for item in found.stored:
            if key := self._own_key(item):
                reader.verify(key)

    def _own_key(self, item: Item) -> str | None:
        """For a tensor that every rank has in full. Rank 0 reads it for all, but a rank may have saved its own."""
        key = self._match.stored[item]
        key = f"rank{self._rank}/{key}" if self._rank else key
        stored = self.manifest.tensors.get(key)
        return key if stored and stored.shape == item.spec.shape and not item.sharded else None

    def _check_what_was_left_out(self) -> None:
        saved = {item: self.manifest.left_out[key] for item, key in self._match.left_out.items()}
        if not saved:
            return
        mine = self._inventory.checksums({item: dtype_named(entry.dtype) for item, entry in saved.items()})
        theirs = {item.key: entry.checksum for item, entry in saved.items()}
        replies = self._state.control.all_gather(_CALL, [key for key in mine if mine[key]["checksum"] != theirs[key]])
        if not (differing := [item for item in saved if any(item.key in keys for keys in replies.values())]):
            return
        dtypes = saved[differing[0]].dtype, dtype_name(differing[0].spec.dtype)
        problem = (
            "It was saved without its frozen weights, and this model's are not the same: "
            f"{some_of([item.names[0] for item in differing])}. Start from the base weights that it was trained with"
            + (f", in {dtypes[0]} and not in {dtypes[1]}" if dtypes[0] != dtypes[1] else "")
        )
        if self._options.strict:
            raise CheckpointError(f"{self._not_loaded} {problem}, or pass load_module_strict=False.")
        if not self._rank:
            _log.warning("zerofit: %s: %s.", self._reader.folder, problem)

    @torch.no_grad()
    def apply(self, gradient_factor: float) -> None:
        """`gradient_factor` brings the gradients of an unfinished accumulation to this run's scale."""
        state = self._state
        with self._hyperparameters.swapping_experts(self._swaps_experts, keep=True):
            self._load_through_user_code()
        half_loaded = (
            f"{self._reader.folder} passed its checks, but failed while it was being read, so the engine now holds a "
            "part of it. Load a checkpoint again."
        )
        state.is_half_updated = True
        # Each rank reads only its own shard, so what ranks replicate is completed afterwards.
        with state.replacing_gradients(), state.writing_weights(), self._on_all_ranks(half_loaded):
            arrays = self._read_shards(gradient_factor)
        for array in arrays:
            array.complete_replicas("sharing the optimizer's state that was loaded")
        with torch_internals.unguarded():
            for item in (item for item in self._match.stored if not item.sharded):
                self._replicate(item)
        with self._on_all_ranks(half_loaded):
            self._read_own_buffers()
        state.is_half_updated = False
        if self._optimizer_state and not self._rank:
            self._hyperparameters.warn_of_overridden_options(self.record)
        if self._swaps_experts and not self._rank:
            _log.warning(
                "zerofit: the checkpoint trained the experts with AdamW, so this run does too. To give them to Muon, "
                "start from its weights alone: load_optimizer_states=False."
            )

    def _load_through_user_code(self) -> None:
        """It may raise, so it comes first, and is undone if it does on any rank."""
        options, hyperparameters, saved = self._options, self._hyperparameters, self.record["extra_state"]
        extra = {name: value for name, value in self._inventory.extra.items() if portable(name) in saved}
        # What goes with a 4-bit weight's scales is loaded only with them.
        left_out = {name for item in self._match.left_out if item.is_packed for name in item.names}
        extra = {
            name: each for name, each in extra.items() if portable(name).partition(".quant_state")[0] not in left_out
        }
        before, changes_any = copy.deepcopy(extra), options.optimizer or options.scheduler
        settings = copy.deepcopy(hyperparameters.record()) if changes_any else None

        def load(extra: dict[str, Any], record: dict[str, Any] | None) -> None:
            if extra:
                self._state.table.module.load_state_dict(extra, strict=False)
            if record:
                hyperparameters.load(record, optimizer=options.optimizer, scheduler=options.scheduler)

        try:
            with self._on_all_ranks(self._not_loaded):
                load({name: saved[portable(name)] for name in extra}, self.record if changes_any else None)
        except CheckpointError:
            load(before, settings)
            raise

    def _fill(self, keyed: KeyedStore, factor: float = 1) -> None:
        for part, values in self._windows.edit(keyed):
            self._reader.read_into(part.key, part.start, values)
            if factor != 1:
                values.mul_(factor)

    def _read_shards(self, gradient_factor: float) -> list[ShardedArray]:
        """Gives the arrays of optimizer state that it filled."""
        for keyed in self._weights:
            self._fill(keyed)
        for item in self._match.in_extra_state:
            _, flat, position = self._state.table.refs[item.tensor]
            flat.master.assign(position, self.record["extra_state"][item.names[0]])
        for flat, keys in self._gradients.items():
            self._fill(KeyedStore.of_array(flat, self._state.gradient_to_write(flat, keys), keys), gradient_factor)
        if not self._rank:
            self._read_own_buffers()
        return self._optimizer_state.load(self._fill, self.record["roundings"]) if self._optimizer_state else []

    def _read_own_buffers(self) -> None:
        for item in self._match.stored:
            if key := self._own_key(item):
                keyed = KeyedStore.of_tensor(key, item.tensor, self._state.tiers)
                self._fill(keyed)
                write_back(item.tensor, keyed.store.load().view(item.tensor.shape))

    def _replicate(self, item: Item) -> None:
        values = dense(item.tensor.detach())
        self._state.mesh.everyone.broadcast(values, 0, f"receiving {item.names[0]}")
        write_back(item.tensor, values)
