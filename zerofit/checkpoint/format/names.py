"""The names of the files that a save or an export makes. Each holds its serial, so no two jobs write the same file."""

import os
import re
from pathlib import Path
from typing import Literal

Purpose = Literal["saving", "removing", "writing", "publishing"]

SHARD = re.compile(r"shard-([0-9a-f]{16})-\d+\.safetensors")
STAGED = re.compile(r"\.zerofit-([0-9a-f]{16})-.+\.part")


def shard_name(serial: int, rank: int) -> str:
    return f"shard-{serial:016x}-{rank:05}.safetensors"


def staged_name(serial: int, name: str) -> str:
    """Of a file until it is whole."""
    return f".zerofit-{serial:016x}-{name}.part"


def claim_name(purpose: Purpose, serial: int) -> str:
    return f".zerofit-{purpose}-{serial:016x}"


def serials_in(folder: Path, *kinds: re.Pattern[str]) -> dict[Path, int]:
    """The files of these kinds. There are none in a folder that another job has just removed."""
    try:
        names = sorted(os.listdir(folder))  # noqa: PTH208  (a path for each of a thousand shards is slow)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return {}
    matches = (kind.fullmatch(name) for kind in kinds for name in names)
    return {folder / match[0]: int(match[1], 16) for match in matches if match}


def shards_in(folder: Path) -> dict[Path, int]:
    return serials_in(folder, SHARD)


def claims_in(folder: Path, purpose: Purpose) -> dict[Path, int]:
    return serials_in(folder, re.compile(rf"\.zerofit-{purpose}-([0-9a-f]{{16}})"))
