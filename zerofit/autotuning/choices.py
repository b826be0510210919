"""Which values of each setting a search may have, by `--fix` and `autotuning.candidates`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from zerofit.autotuning.candidates import Candidate, MeshSizes
from zerofit.config.loading import validate
from zerofit.config.tuning import AutotuningConfig, CandidatesConfig
from zerofit.errors import ConfigError

Fixes = Mapping[str, Sequence[Any] | None]
"""By field of CandidatesConfig, the values that `--fix` allows. None keeps the base's."""


def read_fixes(texts: Sequence[str]) -> dict[str, Any]:
    """From `KEY` or `KEY=VALUE,VALUE`."""
    spellings, fixes = CandidatesConfig.spellings(), {}
    for key, given, values in (text.partition("=") for text in texts):
        if (name := spellings.get(key.replace("-", "_"))) is None:
            raise ConfigError(f"--fix {key}: the tuner does not vary that. Use {', '.join(CandidatesConfig.keys())}.")
        listed = validate({"autotuning": {"candidates": {name: values.split(",")} if given else {}}}, "--fix")
        fixes[name] = getattr(listed.autotuning.candidates, name)
    return fixes


class Choices:
    def __init__(self, base: Candidate, section: AutotuningConfig, fixes: Fixes) -> None:
        self.own = base.values
        self.listed = {name: list(values) for name in self.own if (values := getattr(section.candidates, name))}
        self.listed |= {name: list(values or [self.own[name]]) for name, values in fixes.items()}

    def of(self, name: str, usual: Iterable[Any] = ()) -> list[Any]:
        """Those that were listed, or else the usual ones and the base's."""
        return list(dict.fromkeys(self.listed.get(name) or [*usual, self.own[name]]))

    def allows(self, name: str, value: Any) -> bool:
        return value in self.listed.get(name, [value])

    def is_the_tuners_idea(self, name: str, value: Any) -> bool:
        return name not in self.listed and value != self.own[name]

    def new_axes(self, mesh: MeshSizes) -> list[str]:
        """Those whose size is the tuner's idea."""
        return [axis for axis, size in vars(mesh).items() if self.is_the_tuners_idea(axis, size)]
