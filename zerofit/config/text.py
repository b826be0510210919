"""Reading a text file that a person saved, in whatever editor."""

import json
from pathlib import Path

from zerofit.errors import ConfigError

MAX_BYTES = 1 << 20


def read_text(path: Path) -> str:
    """The file's text, with plain line ends and spaces."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{path}: is larger than 1 MiB. Check that this is the right file.")
    try:
        text = raw.decode(json.detect_encoding(raw))  # UTF-8, 16 or 32, with or without a mark
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: byte {error.start} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " ")
