"""Many keys in one notice."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable

_WIDTH = 100


def listed(heading: str, paths: Iterable[str]) -> str:
    """One line if that is short. Otherwise a line for each section, which is then named only once."""
    paths = list(paths)
    if len(line := f"{heading}: {', '.join(paths)}") <= _WIDTH:
        return line
    by_section = defaultdict(list)
    for path in paths:
        section, _, key = path.rpartition(".")
        by_section[section].append(key)
    lines = [f"{heading}:"]
    for section, keys in sorted(by_section.items()):
        text = f"{section}: {', '.join(keys)}" if section else ", ".join(keys)
        lines += textwrap.wrap(text, _WIDTH, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)
    return "\n".join(lines)
