"""Keeping a module's buffers as they were, for a forward pass that is run again."""

import torch
from torch import Tensor, nn

Buffers = list[tuple[nn.Module, str, Tensor]]


def buffers_of(root: nn.Module) -> Buffers:
    return [(module, *named) for module in root.modules() for named in module.named_buffers(recurse=False)]


def copied(buffers: Buffers) -> Buffers:
    return [(module, name, buffer.clone()) for module, name, buffer in buffers]


def install(buffers: Buffers) -> None:
    for module, name, buffer in buffers:
        setattr(module, name, buffer)


class Snapshot:
    """Restoring keeps each buffer's identity, so those that modules share stay shared."""

    def __init__(self, root: nn.Module) -> None:
        self._buffers = buffers_of(root)
        self._values = copied(self._buffers)

    @torch.no_grad()
    def restore(self) -> None:
        install(self._buffers)
        for (*_, buffer), (*_, values) in zip(self._buffers, self._values, strict=True):
            if not torch.equal(buffer, values):  # a constant one may be expanded, and refuse a write
                buffer.copy_(values)
