"""A load: first check everything that it will read, and only then change the engine."""

import copy
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from zerofit import torch_internals
from zerofit.checkpoint.format import manifest as manifests
from zerofit.checkpoint.format.tensor_file import dtype_name, dtype_named
from zerofit.checkpoint.io.failures import Together
from zerofit.checkpoint.io.reader import Reader
from zerofit.checkpoint.state.attachments import SavedAttachments
from zerofit.checkpoint.state.hyperparameters import Hyperparameters
from zerofit.checkpoint.state.inventory import Inventory, Item, portable
from zerofit.checkpoint.state.matching import match
from zerofit.checkpoint.state.optimizer_state import SavedState
from zerofit.device import write_back
from zerofit.errors import CheckpointError, some_of
from zerofit.zero.model import ShardedModel
from zerofit.zero.state.windows import Array, Windows
from zerofit.zero.storage.flat import Flat
from zerofit.zero.storage.stores import Store

_CALL = "engine.load_checkpoint()"
_log = logging.getLogger("zerofit")


@dataclass(frozen=True)
class LoadOptions:
    strict: bool = True
    optimizer: bool = True
    scheduler: bool = True
    attachments: bool = True


def agree_on_folders(model: ShardedModel, directory: Path, look: Callable[[], list[Path]]) -> list[Path]:
    """Hosts may each have their own disk, so all go by the first rank that finds any."""
    together = Together(lambda message: model.meet(_CALL, message), f"Nothing was loaded from {directory}.")
    found = together.gather(lambda: [str(folder.relative_to(directory)) for folder in look()])
    return [directory / name for name in next((names for names in found.values() if names), [])]


class Load:
    """Making one checks all that `apply` will read, on every rank."""

    def __init__(
        self, model: ShardedModel, hyperparameters: Hyperparameters, folder: Path, options: LoadOptions
    ) -> None:
        self._model, self._rank = model, model.world.rank
        self._hyperparameters, self._options = hyperparameters, options
        self._together = together = Together(lambda message: model.meet(_CALL, message), f"{folder} was not loaded.")
        self._windows = Windows(model.tiers)
        model.meet_and_keep_writes(_CALL)
        model.fence()
        text = together.gather(lambda: None if self._rank else manifests.read_text(folder))[0]
        self.manifest = together.run(lambda: manifests.parse(text, folder))
        self._reader = Reader(folder, self.manifest)
        together.run(self._check)
        self._check_what_was_left_out()

    def _check(self) -> None:
        model, manifest, options, reader = self._model, self.manifest, self._options, self._reader
        self._inventory = inventory = Inventory(model)
        self._match = found = match(inventory, manifest, strict=options.strict, quiet=self._rank > 0)
        # The checkpoint's name for a tied parameter may be another of the model's names for it.
        names = {item.tensor: key.removeprefix("model/") for item, key in (found.left_out | found.stored).items()}
        names = {p: names.get(p) or inventory.name_of(p) for p in (*model.places, *model.unmanaged)}
        updater = model.updater if options.optimizer else None
        optimizer = self._hyperparameters.entry(names.__getitem__) if updater else None
        self._hyperparameters.check(manifest, optimizer, scheduler=options.scheduler)

        self.record = reader.record(self._rank if self._rank < len(manifest.shards) else 0)
        if (first := self._rank - model.mesh.place.tensor) != self._rank:  # a tensor-parallel group draws alike
            self.record["random"] = reader.record(first if first < len(manifest.shards) else 0)["random"]
        self._weights = [Array.of_weights(flat, inventory.keys_in(flat, found.stored)) for flat in model.flats]
        self._state = updater and SavedState(reader, model, updater, names)
        self._gradients: dict[Flat, dict[int, str]] = {}
        for flat in model.gradients.accumulators if updater else ():
            keys = {at: f"gradient/{names[parameter]}" for at, parameter in enumerate(flat.parameters)}
            if keys := {at: key for at, key in keys.items() if key in manifest.tensors}:
                self._gradients[flat] = keys

        gradients = [Array.of_flat(flat, flat.master, keys) for flat, keys in self._gradients.items()]
        for run in (run for array in (*self._weights, *gradients) for run in array.runs):
            reader.verify(run.key, run.start, run.stop)
        if self._state:
            self._state.verify()
        self.attachments = SavedAttachments(reader, model, names)
        if options.attachments:
            self.attachments.verify()
        for item in found.stored:
            if key := self._own_key(item):
                reader.verify(key)

    def _own_key(self, item: Item) -> str | None:
        """For a tensor that every rank has whole. Rank 0 reads it for all, but a rank may have saved its own."""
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
        replies = self._together.gather(lambda: [key for key in mine if mine[key]["checksum"] != theirs[key]])
        if not (differing := [item for item in saved if any(item.key in keys for keys in replies.values())]):
            return
        dtypes = saved[differing[0]].dtype, dtype_name(differing[0].spec.dtype)
        problem = (
            "It was saved without its frozen weights, and this model's are not the same: "
            f"{some_of([item.names[0] for item in differing])}. Start from the base weights that it was trained with"
            + (f", in {dtypes[0]} and not in {dtypes[1]}" if dtypes[0] != dtypes[1] else "")
        )
        if self._options.strict:
            raise CheckpointError(f"{self._together.failure} {problem}, or pass load_module_strict=False.")
        if not self._rank:
            _log.warning("zerofit: %s: %s.", self._reader.folder, problem)

    @torch.no_grad()
    def apply(self, gradient_factor: float) -> None:
        """`gradient_factor` brings the gradients of an unfinished accumulation to this run's scale."""
        model = self._model
        self._load_through_user_code()
        self._together.failure = (
            f"{self._reader.folder} passed its checks, but failed while it was being read, so the engine now holds a "
            "part of it. Load a checkpoint again."
        )
        model.gradients.clear()
        stores = self._together.run(lambda: self._read_shards(gradient_factor))
        model.share_loaded(stores)
        with torch_internals.unguarded():
            for item in (item for item in self._match.stored if not item.sharded):
                self._replicate(item)
        model.gradients.settle_for_reading()
        self._together.run(self._read_own_buffers)
        if self._state and not self._rank:
            self._hyperparameters.warn_of_overridden_options(self.record)

    def _load_through_user_code(self) -> None:
        """It may raise, so it comes first, and is undone if it does on any rank."""
        options, hyperparameters, saved = self._options, self._hyperparameters, self.record["extra_state"]
        extra = {name: value for name, value in self._inventory.extra.items() if portable(name) in saved}
        before, changes_any = copy.deepcopy(extra), options.optimizer or options.scheduler
        settings = copy.deepcopy(hyperparameters.record()) if changes_any else None

        def load(extra: dict[str, Any], record: dict[str, Any] | None) -> None:
            if extra:
                self._model.module.load_state_dict(extra, strict=False)
            if record:
                hyperparameters.load(record, optimizer=options.optimizer, scheduler=options.scheduler)

        try:
            self._together.run(lambda: load({name: saved[portable(name)] for name in extra}, settings and self.record))
        except CheckpointError:
            load(before, settings)
            raise

    def _fill(self, array: Array, factor: float = 1) -> None:
        for part, values in self._windows.edit(array):
            self._reader.read_into(part.key, part.start, values)
            if factor != 1:
                values.mul_(factor)

    def _read_shards(self, gradient_factor: float) -> list[tuple[Flat, Store]]:
        for array in self._weights:
            self._fill(array)
        for flat, keys in self._gradients.items():
            accumulator = self._model.gradients.accumulators[flat]
            accumulator.start_from_zero(keys)
            self._fill(Array.of_flat(flat, accumulator.total, keys), gradient_factor)
        if not self._rank:
            self._read_own_buffers()
        if self._state and self._model.updater and self._model.updater.streamed:
            self._model.updater.streamed.steps = self.record["roundings"]
        return self._state.load(self._fill) if self._state else []

    def _read_own_buffers(self) -> None:
        for item in self._match.stored:
            if key := self._own_key(item):
                array = Array.of_tensor(key, item.tensor, self._model.tiers)
                self._fill(array)
                write_back(item.tensor, array.store.load().view(item.tensor.shape))

    def _replicate(self, item: Item) -> None:
        array = Array.of_tensor(item.key, item.tensor, self._model.tiers)
        self._model.world.transport.broadcast(array.store.load(), 0, f"receiving {item.names[0]}")
        write_back(item.tensor, array.store.load().view(item.tensor.shape))
