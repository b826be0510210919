"""torch.compile for each block. Only `forward` is compiled, so the hooks that gather weights stay outside the graph,
and blocks of one class share one compilation."""

from collections.abc import Callable
from typing import Any

import torch

from zerofit.config.compiling import CompileConfig
from zerofit.errors import ConfigError


def check_backend(section: CompileConfig, source: str) -> None:
    if section.backend not in (known := torch.compiler.list_backends(exclude_tags=())):
        raise ConfigError(f'{source}: compile.backend is "{section.backend}". Use one of {", ".join(known)}.')


def compiler_for(section: CompileConfig) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda forward: torch.compile(forward, backend=section.backend, mode=section.mode, dynamic=section.dynamic)
