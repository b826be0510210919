"""A folder of checkpoints: their tags, their order, `latest`, and the removal of old ones."""

import contextlib
import logging
import re
import time
from pathlib import Path

from zerofit.checkpoint.format import manifest
from zerofit.checkpoint.format.manifest import MANIFEST, Damaged
from zerofit.errors import CheckpointError

LATEST = "latest"

_SHARD = re.compile(r"shard-([0-9a-f]{16})-\d+\.safetensors")
_log = logging.getLogger("zerofit")


def check_tag(tag: str) -> str:
    if not manifest.is_plain_name(tag) or tag != tag.strip() or tag == LATEST:
        raise CheckpointError(
            f"{tag!r} cannot be a tag. It names a folder inside the checkpoint directory, so it has no slash, does "
            f'not start with a dot, and is not "{LATEST}".'
        )
    return tag


def shard_name(serial: int, rank: int) -> str:
    """Each save has its own serial, so saving a tag again overwrites nothing before it is published."""
    return f"shard-{serial:016x}-{rank:05}.safetensors"


def shards_in(folder: Path) -> dict[Path, int]:
    """With their serials."""
    matches = ((path, _SHARD.fullmatch(path.name)) for path in folder.glob("shard-*"))
    return {path: int(match[1], 16) for path, match in matches if match}


def _serial_of(folder: Path) -> int:
    return max(shards_in(folder).values(), default=0)


def newest_first(directory: Path) -> list[Path]:
    """The checkpoints in a directory, damaged ones included."""
    folders = (path for path in directory.glob("[!.]*") if path.is_dir())
    ours = (folder for folder in folders if _serial_of(folder) or _has_our_manifest(folder))
    return sorted(ours, key=lambda folder: (_serial_of(folder), folder.name), reverse=True)


def _has_our_manifest(folder: Path) -> bool:
    with contextlib.suppress(OSError), (folder / MANIFEST).open("rb") as file:
        return manifest.FORMAT.encode() in file.read(256)
    return False


def check_can_hold(folder: Path) -> None:
    in_the_way = folder / MANIFEST if folder.is_dir() else folder
    if in_the_way.exists() and folder not in newest_first(folder.parent):
        raise CheckpointError(f"{in_the_way} exists and is not zerofit's. Move it, or use another tag.")


def next_serial(directory: Path) -> int:
    """The time, unless a clock has gone back."""
    return max([time.time_ns(), *(_serial_of(folder) + 1 for folder in newest_first(directory))])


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
        if _serial_of(directory) or _has_our_manifest(directory) or next(directory.glob("*_model_states.pt"), None):
            return directory
        if directory.is_file():
            raise CheckpointError(f"{directory} is a file. Name the directory that the checkpoints were saved in.")
        return next(iter(newest_first(directory)), None)
    folder = directory / (check_tag(tag) if tag is not None else latest_tag(directory) or "")
    if folder.is_dir():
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


def prune(saved: Path, keep: int) -> None:
    """Only those whose tags differ from the saved one's in their numbers, so a "best" outlives a run's steps."""
    directory, family = saved.parent, re.sub(r"\d+", "0", saved.name)
    others = [folder for folder in newest_first(directory) if folder != saved and not folder.is_symlink()]
    alike = [folder for folder in others if re.sub(r"\d+", "0", folder.name) == family]
    for folder in alike[keep - 1 :]:
        if folder.name == latest_tag(directory) or not _has_our_manifest(folder):
            continue
        # The manifest goes last, so that the next save finishes an interrupted removal.
        for path in (*shards_in(folder), folder / MANIFEST):
            path.unlink()
        if not any(folder.iterdir()):
            folder.rmdir()
