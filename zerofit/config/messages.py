"""pydantic's findings as sentences that give the key's path, its value and the fix."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from zerofit.config.reference import all_paths
from zerofit.config.section import BadKey, UnknownKeys

# A union reports once for each of its members, under a label such as "tuple[float, ...]".
_UNION_LABEL = re.compile(r"(function-\w+|tuple)\[.*\]|\[key\]")
_FIXES = {
    "missing": "Add it: it has no default.",
    "model_type": "Use a section: { ... }.",
    "bool_parsing": "Use true or false.",
    "bool_type": "Use true or false.",
    "int_parsing": "Use a whole number.",
    "int_from_float": "Use a whole number.",
    "int_type": "Use a whole number.",
    "float_parsing": "Use a number.",
    "float_type": "Use a number.",
    "tuple_type": "Use a list: [ ... ].",
}


def nearest_key(key: Any, valid: Iterable[str], cutoff: float = 0.75) -> str | None:
    """The valid key that was probably meant: a near spelling, or the same key in its proper section."""
    text = str(key).strip().lower().replace("-", "_")
    for path in all_paths():
        if text == path:
            return path
    close = difflib.get_close_matches(text, list(valid), n=1, cutoff=cutoff)
    elsewhere = (path for path in all_paths() if path.endswith(f".{text}") and path.count(".") == 1)
    return close[0] if close else next(elsewhere, None)


def _shown(value: Any) -> str:
    text = json.dumps(value, default=repr, ensure_ascii=False, skipkeys=True)
    return text if len(text) <= 80 else text[:77] + "..."


def _unknown(path: list[str], found: UnknownKeys) -> Iterator[str]:
    for key in found.keys:
        near = nearest_key(key, found.valid) or nearest_key(key, found.valid, cutoff=0)
        if near in found.valid:
            fix = f"The nearest valid name is {near}."
        else:
            section, _, name = str(near).rpartition(".")
            fix = f"Put {name} inside {section}." if section else f"Put {name} at the top level."
        yield f"{'.'.join([*path, key])} is not a known key. {fix}"


def _sentences(finding: ErrorDetails, path: list[str]) -> Iterator[str]:
    cause = finding.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKeys):
        yield from _unknown(path, cause)
        return
    value = None if finding["type"] == "missing" else finding["input"]
    if isinstance(cause, BadKey):
        path, value = [*path, cause.key], cause.value
    fix = str(cause) if cause else _FIXES.get(finding["type"], finding["msg"].replace("Input", "It") + ".")
    yield f"{'.'.join(path)} is {'missing' if value is None else _shown(value)}. {fix}"


def explain(error: ValidationError) -> Iterator[str]:
    """One at a time, because looking for the nearest name is slow."""
    by_path: dict[tuple[str, ...], ErrorDetails] = {}
    for finding in error.errors():
        path = tuple(str(part) for part in finding["loc"] if not _UNION_LABEL.fullmatch(str(part)))
        by_path.setdefault(path, finding)
    # A list with a bad item is also reported as being no number.
    lists = {path[:-1] for path in by_path if path and path[-1].isdigit()}
    for path, finding in by_path.items():
        if path not in lists:
            yield from _sentences(finding, list(path))
