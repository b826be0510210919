"""torch.compile for each block. Only `forward` is compiled, so the hooks that gather weights stay outside the graph,
and blocks of one class share one compilation."""

import functools

import torch

from zerofit.config.compiling import CompileConfig
from zerofit.errors import ConfigError
from zerofit.zero.hooks import WrappedMethod
from zerofit.zero.model import ShardedModel


def check_backend(section: CompileConfig, source: str) -> None:
    if section.backend not in (known := torch.compiler.list_backends(exclude_tags=())):
        raise ConfigError(f'{source}: compile.backend is "{section.backend}". Use one of {", ".join(known)}.')


def compile_blocks(model: ShardedModel, section: CompileConfig) -> None:
    compiler = functools.partial(torch.compile, backend=section.backend, mode=section.mode, dynamic=section.dynamic)
    root, *blocks = model.units
    model.handles += [WrappedMethod(unit.module, "forward", compiler) for unit in blocks or [root]]
