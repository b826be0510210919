"""Reading and replacing one part of a batch that is a tuple, a list or a dict."""

import copy
from typing import Any

from torch import Tensor

from zerofit.errors import ZerofitError

Key = int | str


def part_of(batch: Any, key: Key, argument: str) -> Tensor:
    try:
        part = None if isinstance(batch, Tensor) else batch[key]
    except (KeyError, IndexError, TypeError):
        part = None
    if not isinstance(part, Tensor):
        has = f" with the keys {list(batch)}" if hasattr(batch, "keys") else ""
        raise ZerofitError(
            f"The batch is a {type(batch).__name__}{has}, and has no tensor at {key!r}. Set `{argument}=`."
        )
    return part


def with_parts(batch: Any, parts: dict[Key, Tensor]) -> Any:
    changed: Any = list(batch) if isinstance(batch, tuple) else copy.copy(batch)
    for key, part in parts.items():
        changed[key] = part
    if isinstance(batch, tuple):
        return type(batch)(*changed) if hasattr(batch, "_fields") else tuple(changed)
    return changed
