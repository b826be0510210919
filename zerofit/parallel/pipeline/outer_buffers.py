"""Buffers outside the blocks, such as a stem's batch statistics. Which stage updates one shows only in a pass."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.parallel.pipeline.plan import PipelinePlan


class OuterBuffers:
    """Those of the state_dict."""

    def __init__(self, model: nn.Module, plan: PipelinePlan) -> None:
        in_blocks = plan.stage_of_buffer
        self._model, self._names = (
            model,
            [name for name in torch_internals.persistent_buffers(model) if name not in in_blocks],
        )

    def copies(self) -> dict[str, Tensor]:
        return {name: self._model.get_buffer(name).clone() for name in self._names}

    def changed_since(self, copies: Mapping[str, Tensor]) -> list[str]:
        return [name for name, copy in copies.items() if not torch.equal(self._model.get_buffer(name), copy)]

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Inside, the model has copies. To write the old values back would spoil what earlier passes have saved."""
        with ExitStack() as exits:
            for name, copy in self.copies().items():
                path, _, attribute = name.rpartition(".")
                owner = self._model.get_submodule(path)
                exits.callback(setattr, owner, attribute, getattr(owner, attribute))
                setattr(owner, attribute, copy)
            yield
