"""The sequencer's calls around the exchanges, in which a rank serves those of the others."""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from zerofit import torch_internals
from zerofit.comm.mesh import Mesh
from zerofit.comm.ordering.intents import UserCollective
from zerofit.comm.ordering.sequencer import CallKey, Sequencer
from zerofit.config.mesh import SEQUENCE_AXES
from zerofit.zero.hooks import WrappedMethod


class ExpertOrder:
    """One engine's `Order`."""

    def __init__(
        self, sequencer: Sequencer, mesh: Mesh, is_in_tile: Callable[[], bool], *, tiles_experts: bool
    ) -> None:
        self._sequencer, self.register, self._is_in_tile = sequencer, sequencer.register, is_in_tile
        smaller, larger = sorted([mesh.shape.sequence_size, mesh.shape.expert])
        self._may_always_differ = tiles_experts or larger % smaller > 0
        self._may_have_differed = False
        """Whether ranks that split a sequence may need different exchanges: for one more tile, or in another group."""
        peers = mesh.shape.by_batch.group_of(mesh.rank, SEQUENCE_AXES)
        self._with_peers = UserCollective("sequence-parallel all-to-all", peers, mesh.rank)

    def request(self, number: int) -> None:
        self._may_have_differed |= self._may_always_differ or self._is_in_tile()
        self._sequencer.request(number)

    def serve_sequence_group(self) -> None:
        """Before each of that group's collectives, in which a rank serves nobody."""
        must_wait, self._may_have_differed = self._may_have_differed, False
        if must_wait and self._sequencer.in_call:
            self._sequencer.wait_for_collective(self._with_peers)

    def make_calls(
        self, label: str, model: nn.Module, blocks: list[nn.Module], experts: Collection[nn.Module]
    ) -> Iterator[WrappedMethod]:
        """Of the model's passes and its `generate`, as stage 3 does. A rank that is done then serves until all are."""
        inner = {module for outer in (*blocks, *experts) for module in outer.modules()}
        for name, module in model.named_modules():
            if module in inner or not any(each in experts for each in module.modules()):
                continue
            for method, kind in (("forward", f"{label} {name}"), ("generate", None)):
                if getattr(type(module), method, nn.Module.forward) is not nn.Module.forward:
                    yield WrappedMethod(module, method, functools.partial(self._as_call, module, kind))

    def _as_call(self, module: nn.Module, kind: str | None, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            key = CallKey(kind, f"{module.training} {torch.is_grad_enabled()}") if kind else None
            with _Call(self._sequencer, key):
                return method(*args, **kwargs)

        return call


class _Call:
    """A class, so that torch.compile can be kept out of its two ends alone."""

    def __init__(self, sequencer: Sequencer, key: CallKey | None) -> None:
        self._sequencer, self._key, self._exits = sequencer, key, ExitStack()

    @torch.compiler.disable
    def __enter__(self) -> None:
        if not torch_internals.inside_autograd():  # a recomputation is a part of its backward pass
            self._exits.enter_context(self._sequencer.forward_call(self._key))

    @torch.compiler.disable
    def __exit__(self, *error: Any) -> None:
        self._exits.__exit__(*error)
