"""Files that get their names only when all are whole, in a folder that other jobs may be writing to as well."""

import contextlib
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from zerofit.checkpoint.format import names
from zerofit.checkpoint.io import claims
from zerofit.checkpoint.io.files import make_folder, open_synced, put_in_place, sync_folder
from zerofit.errors import CheckpointError

_TURN_SECONDS = 120


class StagedFiles:
    def __init__(self, folder: Path) -> None:
        self._folder, self._serial = folder, claims.new_serial()
        self._claim: claims.Claim | None = None

    def open(self) -> None:
        make_folder(self._folder)
        self._claim = claims.Claim(self._folder, "writing", self._serial)
        for claim, serial in names.claims_in(self._folder, "writing").items():
            if claims.is_abandoned(claim, serial):
                self._remove_files_of(serial)
                claim.unlink(missing_ok=True)

    def path_of(self, name: str) -> Path:
        return self._folder / names.staged_name(self._serial, name)

    def publish(self, name: str) -> None:
        put_in_place(self.path_of(name), self._folder / name)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Jobs take turns at publishing, or the folder would hold some files of each."""
        deadline = time.monotonic() + _TURN_SECONDS
        while True:
            claim = claims.Claim(self._folder, "publishing", self._serial)
            try:
                others = [path for path in claims.live_claims(self._folder, "publishing") if path != claim.path]
                if not others:
                    yield
                    return sync_folder(self._folder)
            finally:
                claim.release()
            if time.monotonic() > deadline:
                raise CheckpointError(
                    f"Another export into {self._folder} has not finished within {_TURN_SECONDS} s. Name another "
                    f"folder, or if that job is gone, delete {others[0]}."
                )
            time.sleep(secrets.randbelow(200) / 1000)  # so that two which came together do not meet again

    def _remove_files_of(self, serial: int) -> None:
        for path, theirs in names.serials_in(self._folder, names.STAGED).items():
            if theirs == serial:
                with contextlib.suppress(OSError):
                    path.unlink()

    def close(self) -> None:
        claim, self._claim = self._claim, None
        if claim:
            self._remove_files_of(self._serial)
            claim.release()


@contextlib.contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """For writing. The file gets its name only once it is whole."""
    with contextlib.closing(StagedFiles(path.parent)) as staged:
        staged.open()
        with open_synced(staged.path_of(path.name)) as file:
            yield file
        staged.publish(path.name)
        sync_folder(path.parent)
