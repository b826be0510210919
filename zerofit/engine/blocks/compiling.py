"""torch.compile for each block. Only `forward` is compiled, so the hooks that gather weights stay outside the graph,
and blocks of one class share one compilation."""

import functools

import torch
from torch import nn

from zerofit.config.compiling import CompileConfig
from zerofit.errors import ConfigError
from zerofit.zero.hooks import Handle, WrappedMethod


def check_backend(section: CompileConfig, source: str) -> None:
    if section.backend not in (known := torch.compiler.list_backends(exclude_tags=())):
        raise ConfigError(f'{source}: compile.backend is "{section.backend}". Use one of {", ".join(known)}.')


def compile_block(block: nn.Module, section: CompileConfig) -> Handle:
    compiler = functools.partial(torch.compile, backend=section.backend, mode=section.mode, dynamic=section.dynamic)
    return WrappedMethod(block, "forward", compiler)
