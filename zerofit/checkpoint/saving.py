"""A save: collect this rank's share, write and sync it, agree, and publish."""

import functools
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerofit.checkpoint.format import folders
from zerofit.checkpoint.format.manifest import HuggingFace, Manifest
from zerofit.checkpoint.format.parts import Part
from zerofit.checkpoint.io.claims import new_serial
from zerofit.checkpoint.io.contents import Contents, ShardFile
from zerofit.checkpoint.io.failures import checkpoint_error
from zerofit.checkpoint.io.publishing import Publication
from zerofit.checkpoint.io.removal import Lineage, prune
from zerofit.checkpoint.state.attachments import Stateful, add_attachments
from zerofit.checkpoint.state.hyperparameters import Hyperparameters
from zerofit.checkpoint.state.inventory import Describe, Inventory, Item, checksum_of, portable
from zerofit.checkpoint.state.optimizer_state import add_state
from zerofit.comm.bootstrap import find_rank_info
from zerofit.comm.ordering.control import Control
from zerofit.errors import CheckpointError
from zerofit.launcher.memory import free_host_bytes
from zerofit.version import __version__
from zerofit.zero.state.sharded_state import ShardedState
from zerofit.zero.state.windows import Extent, KeyedStore

CALL = "engine.save_checkpoint()"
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


class _Asked(NamedTuple):
    """What must be the same on all ranks."""

    tag: str
    exclude_frozen: bool
    background: bool


class _Written(NamedTuple):
    """One rank's part of the manifest."""

    shard: dict[str, Any]
    tensors: dict[str, Any]
    left_out: dict[str, Any]
    optimizer_state: dict[str, Any]
    states: dict[str, Any]


class Save:
    """One save, on all ranks. `begin` needs the engine to stand still. `finish` does not, and can run on a thread.

    Each stage ends on all ranks or raises on all, and nothing that a load would find changes before `_publish`.
    """

    def __init__(self, state: ShardedState, describe: Describe, options: SaveOptions, lineage: Lineage) -> None:
        self._state, self._describe, self._options, self._rank = state, describe, options, state.rank
        self._not_saved = checkpoint_error(f"The checkpoint {options.tag!r} was not saved.")
        self._lineage = lineage
        self._publication: Publication | None = None
        self._may_be_published = False
        self._shard: ShardFile | None = None
        self._unwritten: Iterable[tuple[Extent, Tensor]] = ()
        self._header: dict[str, Any] = {}
        self._written = _Written({}, {}, {}, {}, {})

    def begin(
        self,
        hyperparameters: Hyperparameters,
        record: dict[str, Any],
        states: Mapping[str, Stateful],
        *,
        with_gradients: bool,
    ) -> None:
        state, options, control = self._state, self._options, self._state.control
        on_all_ranks = functools.partial(control.raising_on_all_ranks, CALL, self._not_saved)
        flats = state.table.trainable_flats
        if with_gradients:
            used = state.flush_gradients(CALL, lambda: [state.used_positions(flat) for flat in flats])
        else:
            used = state.flush_weights(CALL, [[] for _ in flats])
        state.share_buffers()
        with on_all_ranks():
            mine = _Asked(folders.check_tag(options.tag), options.exclude_frozen, options.background)
            inventory = Inventory(state)
            hugging_face = HuggingFace() if self._rank else self._describe(state.table.module, inventory)
        if len(asked := control.all_gather(CALL, mine)) > 1:
            shown = {rank: list(theirs) for rank, theirs in asked.items()}
            raise CheckpointError(
                f"The ranks passed different tags or options to {CALL}: {shown}. Pass the same on all ranks."
            )
        frozen = [item for item in inventory.items.values() if item.kind == "frozen" and options.exclude_frozen]
        if options.exclude_frozen:  # resized embeddings are frozen, and yet a part of the adapter
            of_adapter = set(control.all_gather(CALL, list(hugging_face.adapter.values()))[0])
            frozen = [item for item in frozen if of_adapter.isdisjoint(item.names)]
        left_out = inventory.checksums({item: item.spec.dtype for item in frozen})
        checksums = {item.key: checksum_of(item.tensor) for item in inventory.items.values() if item.kind == "buffer"}
        of_rank_0 = control.all_gather(CALL, checksums)[0]

        with on_all_ranks():
            contents = Contents(self._rank, state.tiers)
            differing = {key for key in checksums if checksums[key] != of_rank_0.get(key)}
            self._add_model(contents, inventory, set(frozen), differing)
            self._add_gradients(contents, inventory, list(used.values()))
            self._written = self._written._replace(
                left_out=left_out,
                optimizer_state=add_state(contents, state.optimizer, inventory, state.tiers) if state.optimizer else {},
                states=add_attachments(contents, state, states, inventory.name_of),
            )
            extra = {portable(name): value for name, value in inventory.extra.items()}
            roundings = state.optimizer.roundings if state.optimizer else 0
            contents.add_record({**record, **hyperparameters.record(), "extra_state": extra, "roundings": roundings})
            self._header = {
                "global_steps": record["engine"]["global_steps"],
                "model": inventory.entries(),
                "packed": inventory.packed_names(),
                "optimizer": hyperparameters.entry(inventory.name_of),
                "scheduler": hyperparameters.scheduler_type,
                "hugging_face": hugging_face,
            }
        try:
            with on_all_ranks():  # rank 0 claims first, so that it leads on its file system
                serial = 0 if self._rank else self._open_first()
            serial = control.all_gather(CALL, serial)[0]
            with on_all_ranks():
                self._write(contents, serial)
        except BaseException:
            self._close()
            raise

    def _add_model(self, contents: Contents, inventory: Inventory, left_out: set[Item], differing: set[str]) -> None:
        items = [item for item in inventory.items.values() if item not in left_out]
        keys = {item: item.key for item in items}
        for flat in (flat for flat in self._state.table.flats if flat.is_original):
            contents.add(KeyedStore.of_array(flat, flat.master, inventory.keys_in(flat, keys)))
        for item in items:
            if item.sharded and not item.spec.nbytes:
                contents.add_tensor(item.key, torch.empty(item.spec.shape, dtype=item.spec.dtype, device="cpu"))
            elif not item.sharded and not self._rank:
                contents.add_tensor(item.key, item.tensor)
            elif item.key in differing:  # as batch statistics do
                contents.add_tensor(f"rank{self._rank}/{item.key}", item.tensor)

    def _add_gradients(self, contents: Contents, inventory: Inventory, used_by_rank: list[list[list[int]]]) -> None:
        """There are some only in the middle of an accumulation."""
        for flat, *used in zip(self._state.table.trainable_flats, *used_by_rank, strict=True):
            keys = {at: f"gradient/{inventory.name_of(flat.parameters[at])}" for positions in used for at in positions}
            if keys and flat.is_original:
                contents.add(KeyedStore.of_array(flat, self._state.array(flat, "gradient"), keys))

    def _open_first(self) -> int:
        serial = new_serial(max(folders.serials_newest_first(self._options.directory).values(), default=0) + 1)
        if not self._open(serial).leads:
            raise CheckpointError("Another job has begun to save this tag at the same instant. Save again.")
        return serial

    def _open(self, serial: int) -> Publication:
        self._lineage.saved.add(serial)
        self._publication = Publication(self._options.directory / self._options.tag, serial, self._rank)
        self._publication.open()
        return self._publication

    def _write(self, contents: Contents, serial: int) -> None:
        publication = self._publication or self._open(serial)
        self._shard = shard = contents.file_at(publication.shard)
        fits = not contents.lies_on_disk() and _can_spare(shard.file.size, self._state.mesh.everyone.link.size)
        if self._options.background and fits:  # otherwise only the sync is left for the background
            self._unwritten = contents.copy_for(shard)
            return
        for part, values in contents.stream():
            shard.write(part, values)

    def finish(self, control: Control, name: str = CALL) -> None:
        publication, tag = self._publication, self._options.tag
        assert publication
        try:
            with control.raising_on_all_ranks(name, self._not_saved):
                mine = self._sync()
            self._may_be_published = True
            parts = list(control.all_gather(name, mine).values())
            with control.raising_on_all_ranks(name, self._not_saved):
                if self._rank and publication.leads:
                    self._publish(parts)
            # Rank 0's manifest is the one that a load goes by, so it is the last to change.
            with control.raising_on_all_ranks(name, self._not_saved):
                if not self._rank:
                    self._publish(parts)
            half_saved = checkpoint_error(f"The checkpoint {tag!r} was saved, but `latest` may not name it.")
            with control.raising_on_all_ranks(name, half_saved):
                if publication.leads:
                    self._tidy_up(publication)
        finally:
            self._close()

    def _sync(self) -> _Written:
        assert self._shard
        for part, values in self._unwritten:
            self._shard.write(part, values)
        self._unwritten = ()
        return self._written._replace(shard=self._shard.finish(), tensors=self._shard.tensors)

    def _publish(self, parts: list[_Written]) -> None:
        tensors: dict[str, Any] = {}
        for part in parts:
            for key, tensor in part.tensors.items():
                tensors.setdefault(key, tensor | {"pieces": []})["pieces"] += tensor["pieces"]
        for key, tensor in list(tensors.items()):
            if split := Part.named(key):
                full = tensors.setdefault(split.full, {"dtype": tensor["dtype"], "shape": split.shape, "parts": []})
                full["parts"].append(key)
        if optimizer := self._header["optimizer"]:
            optimizer.state = {name: state for part in parts for name, state in part.optimizer_state.items()}
        states: dict[str, dict[str, Any]] = {}
        for name, state in (entry for part in parts for entry in part.states.items()):
            states[name] = state | states.get(name, {})  # of a key that several ranks have, the lowest's value
        manifest = Manifest(
            states=states,
            tag=self._options.tag,
            saved_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            saved_by=f"zerofit {__version__}",
            shards=[part.shard for part in parts],
            tensors=tensors,
            left_out={key: entry for part in parts for key, entry in part.left_out.items()},
            **self._header,
        )
        assert self._publication
        self._publication.publish(manifest.text())

    def _tidy_up(self, publication: Publication) -> None:
        options = self._options
        if options.save_latest:
            publication.mark_latest()
        try:
            publication.remove_replaced_files(self._lineage)
            if options.keep_last:
                prune(options.directory / options.tag, options.keep_last, self._lineage)
        except (OSError, CheckpointError) as error:
            _log.warning("zerofit: the checkpoint is saved, but an older one could not be removed: %s", error)
        publication.close()

    def _close(self) -> None:
        self._unwritten = ()
        if not self._publication:
            return
        if self._shard:
            self._shard.file.close()
            if not self._may_be_published:  # an object store shows it to the leader only now that it is closed
                self._publication.withdraw_shard()
        self._publication.close()
