"""An import: read what describes the source, plan the shards, and only then write."""

import contextlib
import shutil
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

from zerofit.checkpoint.format import folders
from zerofit.checkpoint.format.manifest import LeftOut, Manifest, ModelEntry, OptimizerEntry
from zerofit.checkpoint.format.names import shard_name
from zerofit.checkpoint.importing import other_files
from zerofit.checkpoint.importing.model import Model, module_of, read_model
from zerofit.checkpoint.importing.optimizer import SavedOptimizer, read_optimizer
from zerofit.checkpoint.importing.optimizer_types import UNKNOWN
from zerofit.checkpoint.importing.partitions import Joined, flats_of
from zerofit.checkpoint.importing.records import record_of
from zerofit.checkpoint.importing.shards import Shard
from zerofit.checkpoint.importing.source import Source, find_tag_folder, read_source
from zerofit.checkpoint.io.claims import new_serial
from zerofit.checkpoint.io.files import remove_if_empty, sync_folder
from zerofit.checkpoint.io.publishing import Publication
from zerofit.checkpoint.state.matching import ALL_FROZEN
from zerofit.errors import CheckpointError, some_of, summarize
from zerofit.version import __version__


class Imported(NamedTuple):
    source: Path
    folder: Path
    notes: list[str]
    """What the user should know before resuming."""


class _Plan(NamedTuple):
    shards: list[Shard]
    header: dict[str, Any]
    """The manifest, less what is known only once the shards are written."""
    notes: list[str]
    script_made_optimizer: bool


def _optimizer_entry(optimizer: SavedOptimizer, shard: Shard) -> OptimizerEntry:
    state: dict[str, dict[str, Any]] = {}
    for name, entries in optimizer.state.items():
        for kind, value in entries.items():
            if isinstance(value, Joined):
                encoded = {"$tensor": shard.add(f"optimizer/{kind}/{name}", value)}
            else:
                encoded = shard.encode(value, f"The optimizer's {kind} of {name}")
            state.setdefault(name, {})[kind] = encoded
    return OptimizerEntry(types=[optimizer.type], groups=optimizer.groups, state=state)


def _add_model(source: Source, model: Model, shards: list[Shard]) -> None:
    for key, tensor in model.tensors.items():
        shards[0].add(key, tensor)
    for shard in shards[1:]:
        module = module_of(source.models[shard.rank])
        for name in model.names_of("buffer"):
            if model.entries[name].tensor == f"model/{name}":  # a tied one is saved once
                shard.add(f"rank{shard.rank}/model/{name}", module[name])


def _notes(directory: Path, model: Model, foreign: dict[str, str]) -> Iterator[str]:
    if model.lacks_frozen:
        yield "It was saved without its frozen weights. Resume with the base weights that it was trained with."
    if model.unsaved:
        yield (
            f"DeepSpeed did not save {some_of(model.unsaved)}, which were neither frozen nor in the optimizer. Load "
            "with load_module_strict=False."
        )
    if foreign:
        objects = some_of([f"{where} ({name})" for where, name in foreign.items()])
        yield f"An import runs no code, so these come back as their items or attributes, without a class: {objects}."
    if best := other_files.json_in(directory / other_files.TRAINER_STATE).get("best_model_checkpoint"):
        yield (
            f"trainer_state.json names {best} as the best checkpoint. For load_best_model_at_end, import that one "
            "too, and move the result to that path."
        )


def _plan(source: Source, directory: Path, *, with_optimizer: bool) -> _Plan:
    flats = flats_of(source)
    model = read_model(source, flats)
    optimizer = read_optimizer(source, flats) if with_optimizer else None
    hugging_face = other_files.describe_for_hugging_face(directory, model.names_of("trainable"))
    model.lacks_frozen |= bool(hugging_face.adapter) and not model.names_of("frozen")

    # Shard 0 has the weights and the optimizer's state. Each other has what its rank saved for itself.
    shards = [Shard(rank) for rank in range(len(source.models))]
    _add_model(source, model, shards)
    foreign: dict[str, str] = {}
    for shard in shards:
        shard.add_record(record_of(source, shard.rank, model, optimizer, foreign))
    header = {
        "global_steps": source.model["global_steps"],
        "saved_by": f"zerofit {__version__}, from a DeepSpeed checkpoint",
        "model": model.entries,
        "hugging_face": hugging_face,
    }
    if optimizer:
        header["optimizer"] = _optimizer_entry(optimizer, shards[0])
    if optimizer and source.model["lr_scheduler"] is not None:
        header["scheduler"] = source.setting("scheduler", "type") or UNKNOWN
    if model.lacks_frozen:
        header["model"] = model.entries | {ALL_FROZEN: ModelEntry(kind="frozen", tensor=f"model/{ALL_FROZEN}")}
        header["left_out"] = {f"model/{ALL_FROZEN}": LeftOut(dtype="float32", shape=[0], checksum="")}
    notes = list(_notes(directory, model, foreign))
    return _Plan(shards, header, notes, script_made_optimizer=not source.setting("optimizer"))


def _check_destination(path: Path, destination: Path) -> None:
    if destination.resolve().is_relative_to(path.resolve()):
        raise CheckpointError(f"{destination} is or lies in the source, which an import never changes. Name another.")
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise CheckpointError(f"{destination} exists and is not an empty folder. Name a new one, or remove it.")


@contextlib.contextmanager
def _removing_after_failure(destination: Path, made: list[Path]) -> Iterator[None]:
    existed = destination.exists()
    try:
        yield
    except BaseException:
        for path in made:
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                path.unlink()
        if not existed:
            remove_if_empty(destination)
        raise


def _write(plan: _Plan, folder: Path, copies: dict[Path, Path]) -> None:
    """The manifest comes last, so a killed import leaves nothing that loads."""
    serial = new_serial()
    with contextlib.closing(Publication(folder, serial, rank=0)) as publication:
        publication.open()
        written = [shard.write(folder / shard_name(serial, shard.rank)) for shard in plan.shards]
        for original, copy in copies.items():
            other_files.copy_synced(original, copy)
        if plan.script_made_optimizer:
            other_files.fit_trainers_scheduler(folder.parent)
        sync_folder(folder.parent)
        manifest = Manifest(
            tag=folder.name,
            saved_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            shards=[entry for entry, _ in written],
            tensors={key: tensor for _, tensors in written for key, tensor in tensors.items()},
            **plan.header,
        )
        publication.publish(manifest.text())
        publication.mark_latest()


def _tag_for(source: Source) -> str:
    """The source's own, which Trainer and Lightning look for."""
    try:
        return folders.check_tag(source.folder.absolute().name)
    except CheckpointError:
        return f"global_step{source.model['global_steps']}"


def _import(path: Path, destination: Path, *, with_optimizer: bool) -> Imported:
    tag_folder = find_tag_folder(path)
    directory = other_files.directory_of(path, tag_folder)
    _check_destination(directory, destination)
    try:
        source = read_source(tag_folder)
        plan = _plan(source, directory, with_optimizer=with_optimizer)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise CheckpointError(
            f"The files in {tag_folder} do not hold what DeepSpeed's do ({summarize(error)}). If an old version saved "
            "them, load and save them with a recent one."
        ) from error
    folder = destination / _tag_for(source)
    copies = {file: folder / file.name for file in other_files.found_in(tag_folder, is_tag=True)}
    if tag_folder != directory:
        copies |= {file: destination / file.name for file in other_files.found_in(directory, is_tag=False)}
    with _removing_after_failure(destination, [destination / folders.LATEST, folder, *copies.values()]):
        _write(plan, folder, copies)
    copied = [f"Copied along: {some_of([file.name for file in copies], 10)}."] if copies else []
    return Imported(tag_folder, folder, copied + plan.notes)


def import_checkpoint(path: Path, destination: Path, *, with_optimizer: bool = True) -> Imported:
    """`destination` becomes a directory with one checkpoint, and the other files that `path` has."""
    try:
        return _import(path, destination, with_optimizer=with_optimizer)
    except OSError as error:
        raise CheckpointError(f"Nothing was imported. {error.filename or destination}: {error.strerror}.") from None
