"""From a file or a dict to a checked Config."""

import itertools
import os
import reprlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import hjson
from pydantic import ValidationError

from zerofit.config.messages import explain, nearest_key
from zerofit.config.older import dotted_key, modernised
from zerofit.config.schema import Config
from zerofit.config.section import is_comment
from zerofit.config.text import read_text
from zerofit.errors import ConfigError, some_of

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]

MAX_DEPTH = 32
MAX_VALUES = 10_000
MAX_UNKNOWN_KEYS = 500
MAX_KEY_LENGTH = 1_000
_MOST_FAULTS_SHOWN = 20
_RIGHT_FILE = "Check that this is the right file."
_TOO_DEEP = f"is nested more than {MAX_DEPTH} deep. {_RIGHT_FILE}"


class _Pairs(list[tuple[str, Any]]):
    """An object as the file has it, duplicate keys included."""


def load_config(source: ConfigSource) -> Config:
    if isinstance(source, Config):
        return source
    if isinstance(source, Mapping):
        return validate(source, "config")
    if isinstance(source, str | os.PathLike):
        return validate(_parse(Path(source)), str(source))
    raise ConfigError(f"The config is a {type(source).__name__}. Pass a dict, a Config or the path of a file.")


def read_settings(path: Path) -> Any:
    """Of another file that is written like a config."""
    return _plain(_parse(path), str(path), itertools.count())


def _parse(path: Path) -> Any:
    text = read_text(path)
    try:
        parsed = hjson.loads(text, object_pairs_hook=_Pairs)
    except RecursionError:
        raise ConfigError(f"{path}: {_TOO_DEEP}") from None
    except hjson.HjsonDecodeError as error:
        raise ConfigError(
            f"{path}, line {error.lineno}, column {error.colno}: {error.msg}. Fix the JSON or Hjson there."
        ) from None
    except (IndexError, OverflowError, ValueError) as error:  # hjson's answer to an open comment, or to 1e999
        raise ConfigError(f"{path}: is not JSON or Hjson ({error}). Check its comments and numbers.") from None
    if not parsed or not isinstance(parsed, _Pairs):
        raise ConfigError(f'{path}: holds no settings. A config looks like {{"train_batch_size": 8}}.')
    return parsed


def _plain(value: Any, name: str, counter: Iterator[int], path: tuple[str, ...] = ()) -> Any:
    """Nested dicts and lists, checked for duplicate keys, for depth and for size."""
    if next(counter) > MAX_VALUES:
        raise ConfigError(f"{name}: holds more than {MAX_VALUES:,} values. {_RIGHT_FILE}")
    if not isinstance(value, Mapping | list | tuple | set | frozenset | range):
        return value
    if len(path) >= MAX_DEPTH:
        raise ConfigError(f"{name}: {_TOO_DEEP}")
    if not isinstance(value, Mapping | _Pairs):
        return [_plain(item, name, counter, (*path, str(index))) for index, item in enumerate(value)]
    section: dict[str, Any] = {}
    for key, item in value.items() if isinstance(value, Mapping) else value:
        here = (*path, str(key))
        if len(here[-1]) > MAX_KEY_LENGTH:
            problem = f"the key {reprlib.repr(key)} is longer than {MAX_KEY_LENGTH:,} characters"
            raise ConfigError(f"{name}: {problem}. {_RIGHT_FILE}")
        item = _plain(item, name, counter, here)
        if key in section and not is_comment(key):
            first, second = reprlib.repr(section[key]), reprlib.repr(item)
            raise ConfigError(f"{name}: {'.'.join(here)} appears twice, as {first} and as {second}. Keep one.")
        section[key] = item
    return section


def _leftovers(data: dict[str, Any], name: str) -> list[str]:
    """Real files carry top-level keys of other tools. One that is near a valid key is more likely a slip."""
    valid = Config.spellings()
    unknown = [key for key in data if key not in valid and not is_comment(key)]
    if len(unknown) > MAX_UNKNOWN_KEYS:
        listed = some_of([reprlib.repr(key) for key in unknown])
        raise ConfigError(f"{name}: has more than {MAX_UNKNOWN_KEYS} unknown keys: {listed}. {_RIGHT_FILE}")
    return [key for key in unknown if dotted_key(key) or not nearest_key(key, valid)]


def _faults(error: ValidationError) -> list[str]:
    lines = list(itertools.islice(explain(error), _MOST_FAULTS_SHOWN + 1))
    if len(lines) > _MOST_FAULTS_SHOWN:
        lines[-1] = f"There are more faults than these {_MOST_FAULTS_SHOWN}. {_RIGHT_FILE}"
    return lines


def validate(raw: Any, name: str) -> Config:
    data = modernised(_plain(raw, name, itertools.count()))
    leftovers = _leftovers(data, name)
    try:
        config = Config.model_validate({key: value for key, value in data.items() if key not in leftovers})
    except ValidationError as error:
        raise ConfigError("\n".join(f"{name}: {line}" for line in _faults(error))) from None
    config._source, config._leftovers, config._settings = name, tuple(map(str, leftovers)), data
    return config


def settings_of(config: Config) -> dict[str, Any]:
    """As they were written, but for older spellings, so that validating them again gives the same config."""
    return config._settings or config.model_dump(exclude_unset=True)
