"""Descriptions of the config that are made from its fields: the manual's page and the JSON Schema."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any, get_args

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from zerofit.config.activations import TilingConfig
from zerofit.config.compiling import CompileConfig
from zerofit.config.optimizers import TypedSection
from zerofit.config.schema import Config
from zerofit.config.section import Kind, Section, kind_of, spellings_of

_INTRODUCTION = """\
# Config reference

<!-- Made from the pydantic fields by `make docs`. Edit zerofit/config/, not this page. -->

[Configuration](configuration.md) explains the file format, the batch sizes and `"auto"`. A key marked *hint* is
accepted and named once at start-up as unused. A key marked *refused* is accepted only while it asks for nothing.
"""


def _section_in(field: FieldInfo) -> type[Section] | None:
    members = (field.annotation, *get_args(field.annotation))
    return next((member for member in members if isinstance(member, type) and issubclass(member, Section)), None)


def _sections(section: type[Section] = Config, path: str = "") -> Iterator[tuple[str, str, type[Section]]]:
    """The path, the note on when it applies, and the class of each section."""
    yield path, "", section
    if issubclass(section, TypedSection):
        for params in dict.fromkeys(section.all_types().values()):
            names = ", ".join(name for name, other in section.all_types().items() if other is params)
            yield f"{path}params.", names, params
        return
    for name, field in section.keys().items():
        if inner := _section_in(field):
            yield from _sections(inner, f"{path}{name}.")


@cache
def all_paths() -> tuple[str, ...]:
    return tuple(path + key for path, _, section in _sections() for key in section.spellings())


def _row(section: type[Section], name: str, field: FieldInfo) -> str:
    keys = ", ".join(f"`{key}`" for key in spellings_of(name, field))
    if issubclass(section, TypedSection) and name == "type":
        return f"| {keys} | required | {', '.join(section.all_types())}, in any letter case. |"
    if kind_of(field) is not Kind.SETTING:
        return f"| {keys} | *{kind_of(field).value}* | {field.description} |"
    if _section_in(field):
        return f"| {keys} | | {field.description or 'A section: see below.'} |"
    default = "" if field.default is None else f"`{json.dumps(field.default)}`"
    return f"| {keys} | {default} | {field.description} |"


def markdown() -> str:
    lines = [_INTRODUCTION]
    for path, types, section in _sections():
        title = f"`{path.rstrip('.')}`" if path else "Top level"
        lines += [f"## {title}{types and ' for ' + types}", "", "| key | default | meaning |", "|---|---|---|"]
        lines += [*(_row(section, name, field) for name, field in section.keys().items()), ""]
    return "\n".join(lines)


def _key_schema(field: FieldInfo) -> dict[str, Any]:
    described = {"description": field.description} if field.description else {}
    if kind_of(field) is not Kind.SETTING:
        return {"description": f"({kind_of(field).value}) {field.description}"}
    if inner := _section_in(field):
        switch = {"type": ["object", "boolean"]} if inner in (CompileConfig, TilingConfig) else {}
        return _section_schema(inner) | switch | described
    value = TypeAdapter(field.rebuild_annotation()).json_schema()
    return {"anyOf": [value, {"const": "auto"}], "default": field.default} | described


def _section_schema(section: type[Section]) -> dict[str, Any]:
    fields = section.keys()
    schema: dict[str, Any] = {
        "type": "object",
        "properties": {key: _key_schema(fields[name]) for key, name in section.spellings().items()},
        "patternProperties": {"^([_#$]|//|comments?$)": {}},
        "additionalProperties": False,
    }
    if issubclass(section, TypedSection):
        schema["required"] = ["type"]
        schema["properties"] |= {"type": {"enum": list(section.all_types())}, "params": {"type": "object"}}
        schema["allOf"] = [
            {
                "if": {"properties": {"type": {"const": name}}},
                "then": {"properties": {"params": _section_schema(params)}},
            }
            for name, params in section.all_types().items()
        ]
    return schema


def json_schema() -> dict[str, Any]:
    """The usual spelling of every key and value, for editors. The loader forgives more."""
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "zerofit config"}
    return header | _section_schema(Config)
