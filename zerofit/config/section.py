"""What all sections of the config share: the three kinds of key, "auto", and forgiving spellings.

A key is a *setting* (it takes effect), a *hint* (DeepSpeed tuning that cannot change results here), or
*refused* (accepted only while it is off). `hint()` and `refused()` declare the last two beside the field.
"""

from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Annotated, Any, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic.fields import FieldInfo
from pydantic.json_schema import SkipJsonSchema


class Kind(str, Enum):
    SETTING = "setting"
    HINT = "hint"
    REFUSED = "refused"


def hint(why_unused: str, *spellings: str) -> Any:
    aliases = AliasChoices(*spellings) if spellings else None
    return Field(None, description=why_unused, validation_alias=aliases, json_schema_extra={"kind": "hint"})


def unmet(instead: str, *, harmless: Any = None) -> Any:
    """A hint that its user may count on, for memory or precision. Its notice says what happens in its place."""
    return Field(None, description=instead, json_schema_extra={"kind": "hint", "unmet": True, "harmless": harmless})


def refused(instead: str, *, harmless: Any = None) -> Any:
    """`harmless` is a value, beyond false, 0 and a disabled section, that asks for nothing."""
    return Field(None, description=instead, json_schema_extra={"kind": "refused", "harmless": harmless})


def fixed(value: Any, instead: str) -> Any:
    """Refused unless it has this value, for a key whose false or 0 asks for something."""
    return Field(None, description=instead, json_schema_extra={"kind": "refused", "only": value})


def _declared(field: FieldInfo) -> dict[str, Any]:
    return field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}


def kind_of(field: FieldInfo) -> Kind:
    return Kind(_declared(field).get("kind", "setting"))


def spellings_of(name: str, field: FieldInfo) -> list[str]:
    alias = field.validation_alias
    return [str(choice) for choice in alias.choices] if isinstance(alias, AliasChoices) else [name]


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Use a number.")
    if isinstance(value, str):
        try:
            return float(value)  # pydantic reads 5e8 as a whole number, but not "5e8"
        except ValueError:
            pass
    return value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def any_case(*names: str, **synonyms: str) -> BeforeValidator:
    """Read a name in any letter case, or a synonym of it, as the name itself."""
    known = {name.lower(): name for name in names} | synonyms

    def canonical(value: Any) -> Any:
        text = str(value).strip().lower().removeprefix("torch.")
        return known.get(text, value)

    return BeforeValidator(canonical)


Whole = Annotated[int, Field(ge=0), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_number)]
Real = Annotated[float, Field(ge=0), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)]
PerGroup = Real | tuple[Real, ...]
Patterns = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class BadKey(ValueError):
    """A fault that a section's own validator finds in one of its keys."""

    def __init__(self, key: str, value: Any, fix: str) -> None:
        super().__init__(fix)
        self.key, self.value = key, value


class UnknownKeys(ValueError):
    def __init__(self, keys: list[str], valid: list[str]) -> None:
        super().__init__(f"unknown keys {keys}")
        self.keys, self.valid = keys, valid


def is_comment(key: Any) -> bool:
    return isinstance(key, str) and (key.startswith(("_", "#", "//", "$")) or key in ("comment", "comments"))


def _switches(section: Mapping[Any, Any]) -> list[Any]:
    """The outermost values that say whether a section is on."""
    if own := [section[key] for key in ("enabled", "device") if key in section]:
        return own[:1]
    return [switch for inner in section.values() if isinstance(inner, Mapping) for switch in _switches(inner)]


def is_off(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(is_off, _switches(value) or (inner for key, inner in value.items() if not is_comment(key))))
    return not value or _lower(value) in ("false", "none", "0")


def _asks_for_nothing(value: Any, field: FieldInfo) -> bool:
    declared = _declared(field)
    if "only" in declared:
        return _lower(value) in (None, declared["only"])
    return is_off(value) or _lower(value) == declared["harmless"]


_S = TypeVar("_S", bound="Section")


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    unfilled: SkipJsonSchema[tuple[str, ...]] = Field((), exclude=True, repr=False)
    """The keys whose value was "auto". They hold their defaults until someone fills them in."""

    @classmethod
    def keys(cls) -> dict[str, FieldInfo]:
        return {name: field for name, field in cls.model_fields.items() if name != "unfilled"}

    @classmethod
    def spellings(cls) -> dict[str, str]:
        """Every accepted spelling of a key, with the name of its field."""
        return {key: name for name, field in cls.keys().items() for key in spellings_of(name, field)}

    @classmethod
    def peek(cls: type[_S], data: Any, *keys: str) -> _S | None:
        """These keys alone of a section that is not validated yet. None if one is faulty or "auto"."""
        given = {key: data[key] for key in keys if key in data} if isinstance(data, Mapping) else {}
        try:
            section = cls.model_validate(given)
        except ValidationError:
            return None
        return None if section.unfilled else section

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        spellings = cls.spellings()
        given = {key: value for key, value in data.items() if not is_comment(key)}
        if unknown := [str(key) for key in given if key not in spellings]:
            raise UnknownKeys(unknown, list(spellings))

        kept: dict[str, Any] = {"unfilled": []}
        spelled: dict[str, str] = {}
        for key, value in given.items():
            if value is None:
                continue
            name = spellings[key]
            field = cls.model_fields[name]
            if spelled.setdefault(name, key) != key:
                raise BadKey(key, value, f"It is another name for {spelled[name]}. Keep one of the two.")
            if kind_of(field) is Kind.REFUSED:
                if not _asks_for_nothing(value, field):
                    raise BadKey(key, value, f"zerofit does not offer this. {field.description}")
            elif _lower(value) == "auto" and kind_of(field) is Kind.SETTING:
                kept["unfilled"].append(name)
            else:
                kept[key] = value
        return kept

    def require(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) is None and name not in self.unfilled:
                raise BadKey(name, None, "Add it: it has no default.")

    def walk(self, prefix: str = "") -> Iterator[tuple[str, "Section", str]]:
        """The path, section and name of every key here and in the sections below."""
        for name in self.keys():
            value = getattr(self, name)
            if isinstance(value, Section):
                yield from value.walk(f"{prefix}{name}.")
            else:
                yield prefix + name, self, name

    def settings(self) -> dict[str, Any]:
        """The values of the keys that take effect."""
        return {name: getattr(self, name) for name, field in self.keys().items() if kind_of(field) is Kind.SETTING}

    def unfilled_keys(self) -> list[str]:
        return [path for path, section, name in self.walk() if name in section.unfilled]

    def unused_hints(self) -> list[str]:
        return [
            path
            for path, section, name in self.walk()
            if name in section.model_fields_set and kind_of(section.keys()[name]) is Kind.HINT
        ]

    def unmet_hints(self) -> dict[str, str]:
        """Those that ask for something, each with what happens in its place."""
        fields = ((path, section.keys()[name], getattr(section, name)) for path, section, name in self.walk())
        return {
            path: str(field.description)
            for path, field, value in fields
            if _declared(field).get("unmet") and not _asks_for_nothing(value, field)
        }
