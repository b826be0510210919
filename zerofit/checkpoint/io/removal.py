"""Removes old checkpoints and what failed saves left, while other jobs may be saving into the same directory."""

import contextlib
import re
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path

from zerofit.checkpoint.format import folders, manifest, names
from zerofit.checkpoint.format.manifest import MANIFEST
from zerofit.checkpoint.io import claims
from zerofit.checkpoint.io.files import remove_if_empty
from zerofit.errors import CheckpointError


@dataclass
class Lineage:
    """An engine's own saves and those that came before it. Any other is a job's or an engine's that runs beside it."""

    inherited_until: int = field(default_factory=time.time_ns)
    saved: set[int] = field(default_factory=set)

    def __contains__(self, serial: int) -> bool:
        return serial <= self.inherited_until or serial in self.saved

    def inherit(self, loaded: Path) -> None:
        self.inherited_until = max(self.inherited_until, folders.serial_of(loaded))


def finished_files(folder: Path) -> dict[Path, int]:
    """Those of saves that are over, and so will publish nothing more."""
    files = names.serials_in(folder, names.SHARD, names.STAGED)
    under_way = set(names.claims_in(folder, "saving").values())  # listed second, as a claim comes before its files
    return {path: serial for path, serial in files.items() if serial not in under_way}


def discard_unless_published(folder: Path, serial: int) -> None:
    """A rename that failed may have taken effect, so only the manifest can tell. If it cannot be read, this raises."""
    if (folder / MANIFEST).exists() and names.shard_name(serial, 0) in manifest.read_text(folder):
        return
    for path, theirs in names.serials_in(folder, names.SHARD, names.STAGED).items():
        if theirs == serial:
            path.unlink(missing_ok=True)


def remove_what_killed_saves_left(directory: Path) -> None:
    for folder in directory.glob("[!.]*"):
        with contextlib.suppress(OSError):
            if names.claims_in(folder, "removing") and not claims.live_claims(folder, "removing"):
                remove_if_empty(folder)
        for claim, serial in names.claims_in(folder, "saving").items():
            with contextlib.suppress(OSError, CheckpointError):
                if claims.is_abandoned(claim, serial):
                    discard_unless_published(folder, serial)
                    claim.unlink()
                    remove_if_empty(folder)
    for folder in directory.glob(".zerofit-staging-*"):  # where earlier releases wrote their shards
        if claims.is_silent([folder, *names.shards_in(folder)]):
            shutil.rmtree(folder, ignore_errors=True)


def prune(saved: Path, keep: int, lineage: Lineage) -> None:
    """Only those whose tags differ from the saved one's in their numbers, so a "best" outlives a run's steps."""
    directory, family = saved.parent, re.sub(r"\d+", "0", saved.name)
    serials = folders.serials_newest_first(directory)
    linked = {folder.resolve() for folder in serials if folder.is_symlink()}  # as by `ln -s global_step500 best`
    older = [
        folder
        for folder, serial in serials.items()
        if folder != saved and not folder.is_symlink() and re.sub(r"\d+", "0", folder.name) == family
        if serial in lineage and folders.has_our_manifest(folder)
    ]
    for folder in older[keep - 1 :]:
        if folder.name != folders.latest_tag(directory) and folder.resolve() not in linked:
            with contextlib.suppress(FileNotFoundError):  # another job was quicker
                _remove(folder, serials[folder])


def _remove(folder: Path, serial: int) -> None:
    files = finished_files(folder)
    if names.claims_in(folder, "saving") or folders.serial_of(folder) != serial:
        return
    for path in files:
        path.unlink(missing_ok=True)
    # The manifest goes last, so that the next save finishes an interrupted removal. By now it may be another job's.
    claim = claims.Claim(folder, "removing", claims.new_serial())
    try:
        if not names.claims_in(folder, "saving") and not names.shards_in(folder):
            (folder / MANIFEST).unlink()
    finally:
        claim.release()
    remove_if_empty(folder)
