"""A folder of checkpoints: their tags, their order, and `latest`. Other jobs may be changing it."""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from zerofit.checkpoint.format import manifest, names
from zerofit.checkpoint.format.manifest import MANIFEST, Damaged
from zerofit.errors import CheckpointError

LATEST = "latest"

Result = TypeVar("Result")
_READ_ATTEMPTS = 10
_log = logging.getLogger("zerofit")


def check_tag(tag: str) -> str:
    if not manifest.is_plain_name(tag) or tag != tag.strip() or tag == LATEST:
        raise CheckpointError(
            f"{tag!r} cannot be a tag. It names a folder inside the checkpoint directory, so it has no slash, does "
            f'not start with a dot, and is not "{LATEST}".'
        )
    return tag


def serial_of(folder: Path) -> int:
    """That of its published save, or 0. A save that is under way or was killed does not count."""
    serials = set(names.shards_in(folder).values())
    finished = serials - set(names.claims_in(folder, "saving").values())
    if finished or not (folder / MANIFEST).exists():
        return max(finished, default=0)
    return max(serials, default=0)


def has_our_manifest(folder: Path) -> bool:
    return manifest.FORMAT.encode() in _start_of(folder / MANIFEST)


def _start_of(path: Path) -> bytes:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(256)
    return b""


def _is_checkpoint(folder: Path) -> bool:
    return bool(serial_of(folder)) or has_our_manifest(folder)


def _is_unpublished(folder: Path) -> bool:
    """Whether the first save of its tag is under way, or was killed."""
    try:
        is_ours = names.claims_in(folder, "saving") or not any(folder.iterdir())
    except FileNotFoundError:
        return True
    return bool(is_ours) and not _is_checkpoint(folder)


def serials_newest_first(directory: Path) -> dict[Path, int]:
    """The checkpoints in a directory, damaged ones included."""
    serials = {path: serial_of(path) for path in directory.glob("[!.]*") if path.is_dir()}
    ours = [folder for folder, serial in serials.items() if serial or has_our_manifest(folder)]
    ours.sort(key=lambda folder: (serials[folder], folder.name), reverse=True)
    return {folder: serials[folder] for folder in ours}


def newest_first(directory: Path) -> list[Path]:
    return list(serials_newest_first(directory))


def check_can_hold(folder: Path) -> None:
    is_foreign = folder.is_file() or ((folder / MANIFEST).exists() and not _is_checkpoint(folder))
    in_the_way = folder if folder.is_file() else folder / MANIFEST
    if is_foreign and in_the_way.exists():  # asked again, since another job may have just removed its checkpoint
        raise CheckpointError(f"{in_the_way} exists and is not zerofit's. Move it, or use another tag.")


def latest_tag(directory: Path) -> str | None:
    path = directory / LATEST
    try:
        tag = path.read_text("utf-8", "replace").strip()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read ({error.strerror}).") from None
    if not manifest.is_plain_name(tag):
        raise Damaged(f"{path} holds {tag[:80]!r}, which is not a folder inside {directory}. Name a tag.")
    return tag


def find(directory: Path, tag: str | None) -> Path | None:
    """The checkpoint that a user means, or None if nothing was saved. `directory` may be a checkpoint itself."""
    if tag is None and not (directory / LATEST).exists():
        if _is_checkpoint(directory) or next(directory.glob("*_model_states.pt"), None):
            return directory
        if directory.is_file():
            raise CheckpointError(f"{directory} is a file. Name the directory that the checkpoints were saved in.")
        return next(iter(newest_first(directory)), None)
    folder = directory / (check_tag(tag) if tag is not None else latest_tag(directory) or "")
    if folder.is_dir() and not _is_unpublished(folder):
        return folder
    if not (tags := [each.name for each in newest_first(directory)]) and tag is not None:
        return None
    known = f"The tags there are {', '.join(tags[:10])}." if tags else "There is no other."
    raise Damaged(f"{directory} has no checkpoint {folder.name!r}{'' if tag else f', which {LATEST} names'}. {known}")


def to_resume_from(directory: Path) -> list[Path]:
    """The one that `latest` names, and then the others from the newest on."""
    folders = newest_first(directory)
    try:
        named = [directory / tag] if (tag := latest_tag(directory)) else []
    except Damaged as error:
        _log.warning("zerofit: %s Trying the newest checkpoint instead.", error)
        named = []
    return list(dict.fromkeys([*named, *folders]))


def _published_in(directory: Path) -> list[bytes]:
    """It changes with each save, since a manifest starts with its checksum."""
    paths = [directory / LATEST, directory / MANIFEST]
    with contextlib.suppress(OSError):  # the read itself reports that, and on all ranks
        paths += [folder / MANIFEST for folder in sorted(directory.glob("[!.]*"))]
    return [start for path in paths if (start := _start_of(path))]


def read_despite_saves(
    directory: Path, read: Callable[[], Result], *, watches: bool = True, agree: Callable[[bool], bool] = bool
) -> Result:
    """Calls `read` again if it found files missing because another job has replaced or pruned them meanwhile.

    Of several ranks, one `watches` the directory, and `agree` tells all whether it saw a change.
    """
    for _ in range(_READ_ATTEMPTS - 1):
        before = _published_in(directory) if watches else []
        try:
            return read()
        except Damaged:
            if not agree(watches and _published_in(directory) != before):
                raise
    return read()
