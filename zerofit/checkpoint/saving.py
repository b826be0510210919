"""A save: collect this rank's share, write and sync it, agree, and publish."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zerofit.checkpoint.format import folders
from zerofit.checkpoint.format.manifest import Manifest
from zerofit.checkpoint.format.parts import Part
from zerofit.checkpoint.io.contents import Contents, ShardFile
from zerofit.checkpoint.io.failures import Meet, Together
from zerofit.checkpoint.io.staging import Staging
from zerofit.checkpoint.state.attachments import Stateful, add_attachments
from zerofit.checkpoint.state.hyperparameters import Hyperparameters
from zerofit.checkpoint.state.inventory import Inventory, checksum_of, portable
from zerofit.checkpoint.state.optimizer_state import add_state
from zerofit.comm.bootstrap import find_rank_info
from zerofit.errors import CheckpointError
from zerofit.integrations.hugging_face import export as hugging_face
from zerofit.launcher.memory import free_host_bytes
from zerofit.version import __version__
from zerofit.zero.model import ShardedModel
from zerofit.zero.state.windows import Array, Run

_CALL = "engine.save_checkpoint()"
_log = logging.getLogger("zerofit")


def _can_spare(size: int, ranks: int) -> bool:
    """Whether each rank on this host can take that many bytes, and leave half of the free memory."""
    return 2 * size * min(ranks, find_rank_info().local_size or 8) < free_host_bytes()


@dataclass(frozen=True)
class SaveOptions:
    directory: Path
    tag: str
    save_latest: bool
    exclude_frozen: bool
    keep_last: int | None
    background: bool


class Save:
    """`begin` needs the engine to stand still. `finish` does not, and can run on another thread."""

    def __init__(self, model: ShardedModel, options: SaveOptions) -> None:
        self._model, self._options, self._rank = model, options, model.world.rank
        self._failure = f"The checkpoint {options.tag!r} was not saved."
        self._staging: Staging | None = None
        self._shard: ShardFile | None = None
        self._unwritten: Iterable[tuple[Run, Tensor]] = ()
        self._header: dict[str, Any] = {}
        self._part: dict[str, Any] = {}

    def begin(self, hyperparameters: Hyperparameters, record: dict[str, Any], states: Mapping[str, Stateful]) -> None:
        model, options = self._model, self._options
        together = Together(lambda message: model.meet(_CALL, message), self._failure)
        accumulators = model.gradients.accumulators.values()
        used = model.settle_gradients(_CALL, lambda: [sorted(each.used) for each in accumulators])
        model.fence()
        asked = together.gather(lambda: [folders.check_tag(options.tag), options.exclude_frozen, options.background])
        if len(asked) > 1:
            raise CheckpointError(
                f"The ranks passed different tags or options to {_CALL}: {asked}. Pass the same on all ranks."
            )
        inventory = together.run(lambda: Inventory(model))
        left_out = [item for item in inventory.items.values() if item.kind == "frozen" and options.exclude_frozen]
        self._part["left_out"] = inventory.checksums({item: item.spec.dtype for item in left_out})
        buffers = [item for item in inventory.items.values() if item.kind == "buffer"]
        checksums = {item.key: checksum_of(item.tensor) for item in buffers}
        of_rank_0 = together.gather(lambda: checksums)[0]

        def collect() -> Contents:
            contents = Contents(self._rank, model.tiers)
            self._add_model(contents, inventory, {key for key in checksums if checksums[key] != of_rank_0.get(key)})
            self._add_gradients(contents, inventory, list(used.values()))
            self._part["state"] = add_state(contents, model, model.updater, inventory) if model.updater else {}
            self._part["states"] = add_attachments(contents, model, states, inventory.name_of)
            extra = {portable(name): value for name, value in inventory.extra.items()}
            roundings = model.updater.streamed.steps if model.updater and model.updater.streamed else 0
            contents.add_record({**record, **hyperparameters.record(), "extra_state": extra, "roundings": roundings})
            self._header = {
                "global_steps": record["engine"]["global_steps"],
                "model": inventory.entries(),
                "optimizer": hyperparameters.entry(inventory.name_of),
                "scheduler": hyperparameters.scheduler_type,
                "hugging_face": hugging_face.describe(model.module, inventory) if not self._rank else {},
            }
            return contents

        contents = together.run(collect)
        try:
            # Rank 0 stages first, so that it leads on its file system.
            serial = together.gather(lambda: None if self._rank else self._stage(None))[0]
            together.run(lambda: self._write(contents, serial))
        except BaseException:
            self._close()
            raise

    def _add_model(self, contents: Contents, inventory: Inventory, differing: set[str]) -> None:
        items = [item for item in inventory.items.values() if item.kind != "frozen" or not self._options.exclude_frozen]
        keys = {item: item.key for item in items}
        for flat in (flat for flat in self._model.flats if flat.is_original):
            contents.add(Array.of_weights(flat, inventory.keys_in(flat, keys)))
        for item in items:
            if item.sharded and not item.spec.nbytes:
                contents.add_whole(item.key, torch.empty(item.spec.shape, dtype=item.spec.dtype, device="cpu"))
            elif not item.sharded and not self._rank:
                contents.add_whole(item.key, item.tensor)
            elif item.key in differing:  # as batch statistics do
                contents.add_whole(f"rank{self._rank}/{item.key}", item.tensor)

    def _add_gradients(self, contents: Contents, inventory: Inventory, used: list[list[list[int]]]) -> None:
        """There are some only in the middle of an accumulation."""
        for index, (flat, accumulator) in enumerate(self._model.gradients.accumulators.items()):
            positions = {position for of_rank in used for position in of_rank[index]}
            keys = {at: f"gradient/{inventory.name_of(flat.parameters[at])}" for at in positions}
            if keys and flat.is_original:
                contents.add(Array.of_flat(flat, accumulator.total, keys))

    def _stage(self, serial: int | None) -> int:
        directory = self._options.directory
        serial = serial or folders.next_serial(directory)
        self._staging = self._staging or Staging(directory, serial)
        if self._staging.leads:
            folders.check_can_hold(directory / self._options.tag)
        return serial

    def _write(self, contents: Contents, serial: int) -> None:
        self._stage(serial)
        assert self._staging
        self._shard = shard = contents.file_at(self._staging.folder / folders.shard_name(serial, self._rank))
        fits = not contents.lies_on_disk() and _can_spare(shard.file.size, self._model.world.size)
        if self._options.background and fits:  # otherwise only the sync is left for the background
            self._unwritten = contents.copy_for(shard)
            return
        for part, values in contents.stream():
            shard.write(part, values)

    def finish(self, meet: Meet | None = None) -> None:
        together = Together(meet or (lambda message: self._model.meet(_CALL, message)), self._failure)
        staging, tag = self._staging, self._options.tag
        assert staging
        try:
            parts = together.gather(self._sync)
            # Rank 0's manifest is the one that a load goes by, so it is the last to change.
            together.run(lambda: self._publish(parts) if self._rank and staging.leads else None)
            together.run(lambda: None if self._rank else self._publish(parts))
            together.failure = f"The checkpoint {tag!r} was saved, but `latest` may not name it."
            together.run(lambda: self._tidy_up(staging) if staging.leads else None)
        finally:
            self._close()

    def _sync(self) -> dict[str, Any]:
        assert self._shard
        for part, values in self._unwritten:
            self._shard.write(part, values)
        self._unwritten = ()
        return self._shard.finish() | self._part

    def _publish(self, parts: dict[int, Any]) -> None:
        tensors: dict[str, Any] = {}
        for part in parts.values():
            for key, tensor in part["tensors"].items():
                tensors.setdefault(key, tensor | {"pieces": []})["pieces"] += tensor["pieces"]
        for key, tensor in list(tensors.items()):
            if split := Part.named(key):
                tensors.setdefault(split.whole, {"dtype": tensor["dtype"], "shape": split.shape, "parts": []})[
                    "parts"
                ].append(key)
        if optimizer := self._header["optimizer"]:
            optimizer.state = {name: state for part in parts.values() for name, state in part["state"].items()}
        states: dict[str, dict[str, Any]] = {}
        for name, state in (entry for part in parts.values() for entry in part["states"].items()):
            states[name] = state | states.get(name, {})  # of a key that several ranks have, the lowest's value
        manifest = Manifest(
            states=states,
            tag=self._options.tag,
            saved_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            saved_by=f"zerofit {__version__}",
            shards=[part["shard"] for part in parts.values()],
            tensors=tensors,
            left_out={key: entry for part in parts.values() for key, entry in part["left_out"].items()},
            **self._header,
        )
        assert self._staging
        self._staging.publish(self._options.tag, manifest.text())

    def _tidy_up(self, staging: Staging) -> None:
        options = self._options
        if options.save_latest:
            staging.mark_latest(options.tag)
        try:
            staging.remove_replaced_shards(options.tag)
            if options.keep_last:
                folders.prune(options.directory / options.tag, options.keep_last)
        except (OSError, CheckpointError) as error:
            _log.warning("zerofit: the checkpoint is saved, but an older one could not be removed: %s", error)
        staging.close()

    def _close(self) -> None:
        self._unwritten = ()
        if self._shard:
            self._shard.file.close()
        if self._staging:
            self._staging.close()
