"""The files of a search, which lie beside its output. The record of the trials is what a search resumes from."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from zerofit.autotuning.settings import candidate_in
from zerofit.autotuning.trial import Trial
from zerofit.config.loading import validate
from zerofit.errors import ZerofitError

FORMAT = 2
_LARGEST_INPUT_BYTES = 1 << 22


@dataclass
class Record:
    format: int = FORMAT
    request: str = ""
    """A digest of the command, the hosts and the limits."""
    inputs: dict[str, str] = field(default_factory=dict)
    """A digest of each small file that the command names, and of the config's."""
    finished: bool = False
    trials: list[Trial] = field(default_factory=list)


def _from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """Its candidates say nothing of the settings that were not searched then, which are the base's."""
    surveys = [survey for trial in saved["trials"] if (survey := trial["findings"]["survey"])]
    if surveys:
        base = validate(surveys[0]["settings"], surveys[0]["source"])
        own = asdict(
            candidate_in(
                base, surveys[0]["ranks"] * base.ranks_per_batch, base.tensor_parallel.size * base.expert_parallel.size
            )
        )
        candidates = [each["candidate"] for each in (*saved["trials"], *surveys) if each["candidate"]]
        for sharding in (*(each["sharding"] for each in candidates), *(each for each, _ in surveys[0]["footprints"])):
            sharding.update({name: own["sharding"][name] for name in ("unsharded_units", "mesh")})
        for candidate in candidates:
            candidate.update({name: own[name] for name in ("keep", "offload_activations", "tiling", "compile")})
    return saved | {"format": FORMAT}


def digest(text: str | bytes) -> str:
    return hashlib.sha256(text if isinstance(text, bytes) else text.encode(errors="surrogateescape")).hexdigest()


def digests_of(names: Iterable[str]) -> dict[str, str]:
    found = {}
    for name in names:
        with contextlib.suppress(OSError, ValueError):
            if (path := Path(name)).is_file() and path.stat().st_size <= _LARGEST_INPUT_BYTES:
                found[name] = digest(path.read_bytes())
    return found


def write_whole(path: Path, text: str) -> None:
    """A reader, or a crash, sees the old file or the new one."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text, encoding="utf-8", errors="replace")
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise ZerofitError(f"{path} cannot be written ({error.strerror}). Choose another --output.") from None


class Files:
    def __init__(self, output: Path) -> None:
        self.config = output
        stem = output.name.removesuffix(".json")
        ends = ".trials.json", ".report.html", ".command.sh", ".sections.json"
        self.record, self.report, self.command, self.sections = (output.parent / (stem + end) for end in ends)

    def check(self) -> None:
        """Before any time is spent."""
        if self.config.is_dir():
            raise ZerofitError(f"--output {self.config} is a folder. Name a file, such as best.json.")
        try:
            self.config.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.config.parent).close()
        except OSError as error:
            raise ZerofitError(f"--output {self.config} cannot be written ({error.strerror}).") from None

    def unfinished(self, request: str) -> Record | None:
        """Of this same request, if none of its inputs has changed."""
        try:
            saved = json.loads(self.record.read_bytes())
            if saved["format"] > FORMAT:
                raise ZerofitError(f"{self.record} is from a newer zerofit. Upgrade, or choose another --output.")
            record = TypeAdapter(Record).validate_python(_from_format_1(saved) if saved["format"] == 1 else saved)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, ValidationError, KeyError, TypeError):
            raise ZerofitError(
                f"{self.record} is not a record of trials. Remove it, or choose another --output."
            ) from None
        is_same = record.request == request and record.inputs == digests_of(record.inputs)
        return record if is_same and record.trials and not record.finished else None

    def save(self, record: Record) -> None:
        write_whole(self.record, json.dumps(TypeAdapter(Record).dump_python(record, mode="json"), indent=1) + "\n")
