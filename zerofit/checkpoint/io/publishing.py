"""A save's shards are written where they will stay. They become a checkpoint when the manifest is put beside them."""

import contextlib
import logging
import time
from pathlib import Path

from zerofit.checkpoint.format import folders, names
from zerofit.checkpoint.format.manifest import MANIFEST
from zerofit.checkpoint.io import claims, removal
from zerofit.checkpoint.io.files import make_folder, put_in_place, remove_if_empty, sync_folder, write_synced
from zerofit.errors import CheckpointError

_FOLDER_ATTEMPTS = 5
_REMOVAL_SECONDS = 10
_log = logging.getLogger("zerofit")


class Publication:
    """One rank's part in one save. The rank that makes the save's claim *leads*: it alone publishes and removes.

    So each file system has one leader. The claim stands from before the first shard until after `latest` is written,
    and no other job removes a file of a save whose claim is live.
    """

    def __init__(self, folder: Path, serial: int, rank: int) -> None:
        self._folder, self._serial = folder, serial
        self.shard = folder / names.shard_name(serial, rank)
        self._claim: claims.Claim | None = None
        self._replaced: dict[Path, int] = {}
        self._is_published = False

    @property
    def leads(self) -> bool:
        return self._claim is not None

    def open(self) -> None:
        if (self._folder / names.claim_name("saving", self._serial)).exists():
            return
        folders.check_can_hold(self._folder)
        make_folder(self._folder.parent)
        for attempts_left in reversed(range(_FOLDER_ATTEMPTS)):
            try:
                make_folder(self._folder)
                self._claim = claims.Claim(self._folder, "saving", self._serial)
                break
            except FileExistsError:
                return
            except FileNotFoundError:  # another job has removed the folder, which was empty
                if not attempts_left:
                    raise
        sync_folder(self._folder)
        removal.remove_what_killed_saves_left(self._folder.parent)

    def publish(self, manifest: str) -> None:
        folder = self._folder
        folders.check_can_hold(folder)
        staged = self._stage(MANIFEST, manifest)
        sync_folder(folder)
        deadline = time.monotonic() + _REMOVAL_SECONDS
        while claims.live_claims(folder, "removing") and time.monotonic() < deadline:
            time.sleep(0.01)  # another job is about to unlink the old manifest
        # Listed first: a save that ends after this may also publish after this one.
        replaced = removal.finished_files(folder)
        if not (self._claim and self._claim.path.exists() and self.shard.exists()):
            raise CheckpointError(
                f"Its files in {folder} were removed. Another job does that to a save that has written nothing for "
                f"{claims.SILENT_SECONDS // 60} minutes. Save again."
            )
        put_in_place(staged, folder / MANIFEST)
        sync_folder(folder)
        self._is_published, self._replaced = True, replaced

    def _stage(self, name: str, text: str) -> Path:
        write_synced(staged := self._folder / names.staged_name(self._serial, name), text)
        return staged

    def mark_latest(self) -> None:
        put_in_place(self._stage(folders.LATEST, self._folder.name), self._folder.parent / folders.LATEST)
        sync_folder(self._folder.parent)

    def remove_replaced_files(self, lineage: removal.Lineage) -> None:
        if any(serial not in lineage for serial in self._replaced.values()):
            _log.warning(
                "zerofit: this save replaces the one that another job or engine made in %s. To keep both, give each "
                "its own directory or tags.",
                self._folder,
            )
        for path in self._replaced:
            path.unlink(missing_ok=True)

    def withdraw_shard(self) -> None:
        """Only before any rank can have published it."""
        with contextlib.suppress(OSError):
            self.shard.unlink()

    def close(self) -> None:
        claim, self._claim = self._claim, None
        if claim:
            try:
                if not self._is_published:
                    removal.discard_unless_published(self._folder, self._serial)
                claim.release()
            except (OSError, CheckpointError):
                pass  # the claim stays, so the next save tries again
            finally:
                claim.abandon()
        if not self._is_published:
            remove_if_empty(self._folder)
