"""Lets a block's second forward pass start where its first did, and leave no trace. torch sees only to its own
global generators."""

import copy
import random
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from zerofit import torch_internals
from zerofit.engine.blocks.buffers import buffers_of, copied, install
from zerofit.errors import ZerofitError

_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}
_CONTAINERS = (list, dict, set, deque)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_SMALL, _SHORT = 1 << 16, 64

Attributes = dict[nn.Module, dict[str, Any]]

IN_SECOND_PASS = ContextVar("in a block's second pass", default=False)


def _attributes_of(block: nn.Module) -> Attributes:
    modules = (module for module in block.modules() if not torch_internals.is_scripted(module))
    return {each: {name: vars(each)[name] for name in vars(each).keys() - _OF_EVERY_MODULE} for each in modules}


def _items_in(value: Any) -> Any:
    """Those of a short container. A long one is more likely a vocabulary than state."""
    is_short = type(value) in (list, tuple, deque, dict) and len(value) <= _SHORT
    return (value.values() if type(value) is dict else value) if is_short else ()


def _copy_of(attributes: Attributes) -> Attributes:
    """As deep as a forward pass is likely to change them. What modules share stays shared."""
    copies: dict[int, Any] = {}
    for value in (value for values in attributes.values() for value in values.values()):
        if any(_has_graph(item) for item in (value, *_items_in(value))):
            copies[id(value)] = torch_internals.tree_map(_without_graph, value)
        elif type(value) in _CONTAINERS:
            copies[id(value)] = copy.copy(value)
        elif type(value) in _GENERATORS:
            copies[id(value)] = copy.deepcopy(value)
    return {each: {n: copies.get(id(v), v) for n, v in values.items()} for each, values in attributes.items()}


def _has_graph(value: Any) -> bool:
    return type(value) is Tensor and value.grad_fn is not None


def _without_graph(value: Any) -> Any:
    """An earlier call's graph holds that call's replay, which would hold the graph before it, and so on."""
    return value.detach().requires_grad_() if _has_graph(value) else value


def _install(attributes: Attributes) -> None:
    for module, values in attributes.items():
        for name in vars(module).keys() - _OF_EVERY_MODULE - values.keys():
            del vars(module)[name]
        vars(module).update(values)


class WrittenTensors:
    """Which of a block's parameters and tensor attributes its forward writes. To copy all would undo the sharding.

    A write through `.data` leaves no trace. So the first pass compares them all, and small frozen ones always count.
    """

    def __init__(self) -> None:
        self.known: Any = WeakIdKeyDictionary()
        self.has_compared = False

    def may_include(self, tensor: Tensor) -> bool:
        return not self.has_compared or tensor in self.known or (not tensor.requires_grad and tensor.numel() <= _SMALL)


class Replay:
    """For one call of a block."""

    def __init__(self, block: nn.Module, written: WrittenTensors) -> None:
        self._block, self._written = block, written
        self._python: Any = random.getstate()
        self._numpy: Any = np.random.get_state()
        self.has_run_again = False
        self._buffers, self._attributes = copied(buffers_of(block)), _copy_of(_attributes_of(block))
        self._before: dict[Tensor, Tensor] = {}
        self._unforeseen: dict[Tensor, str] = {}
        """Written for the first time in this call, so their values from before it are gone."""

    def forget_attributes(self) -> None:
        self._attributes = {}

    def _tensors(self) -> dict[Tensor, str]:
        found: dict[Tensor, str] = {parameter: name for name, parameter in self._block.named_parameters()}
        for name, value in (named for values in self._attributes.values() for named in values.items()):
            found |= {
                each: name for each in (value, *_items_in(value)) if type(each) is Tensor and not each.requires_grad
            }
        with torch_internals.unguarded():
            return {tensor: name for tensor, name in found.items() if _can_be_written(tensor)}

    @contextmanager
    def first_pass(self) -> Iterator[None]:
        tensors, written = self._tensors(), self._written
        with torch_internals.unguarded():
            versions = [torch_internals.version_of(tensor) for tensor in tensors]
            suspects = [tensor for tensor in tensors if written.may_include(tensor)]
        before = {tensor: _clone(tensor) for tensor in suspects}
        yield
        # Another thread may be drawing too, so a generator is rewound only if this pass can have used it.
        self._python = None if random.getstate() == self._python else self._python
        self._numpy = None if all(map(np.array_equal, np.random.get_state(), self._numpy)) else self._numpy
        with torch_internals.unguarded():
            bumped = [t for t, old in zip(tensors, versions, strict=True) if torch_internals.version_of(t) != old]
        compared = () if written.has_compared else before
        for tensor in (*bumped, *(each for each in compared if not torch.equal(_values(each), before[each]))):
            written.known[tensor] = True
        written.has_compared = True
        self._before = {tensor: values for tensor, values in before.items() if written.may_include(tensor)}
        self._unforeseen = {tensor: tensors[tensor] for tensor in bumped if tensor not in before}

    @contextmanager
    def second_pass(self) -> Iterator[None]:
        with ExitStack() as exits:
            self.has_run_again = True
            exits.callback(IN_SECOND_PASS.reset, IN_SECOND_PASS.set(True))
            if self._python:
                exits.callback(random.setstate, random.getstate())
                random.setstate(self._python)
            if self._numpy:
                exits.callback(np.random.set_state, np.random.get_state())
                np.random.set_state(self._numpy)
            exits.callback(install, buffers_of(self._block))
            exits.callback(_install, _attributes_of(self._block))
            install(copied(self._buffers))
            _install(_copy_of(self._attributes))
            exits.enter_context(torch_internals.keeping_versions([*self._before, *self._unforeseen]))
            for tensor, values in self._before.items():
                exits.callback(_set, tensor, _clone(tensor))
                _set(tensor, values)
            for tensor, name in self._unforeseen.items():
                exits.callback(self._check_unchanged, name, tensor, _clone(tensor))
            yield

    def _check_unchanged(self, name: str, tensor: Tensor, values: Tensor) -> None:
        """A write such as a clamp does nothing the second time."""
        if not torch.equal(_values(tensor), values):
            _set(tensor, values)
            raise ZerofitError(
                f"The forward of {type(self._block).__name__} has begun to write {name} only in mid-run, so its "
                "recomputation lacks the values from before. Make it a buffer, or turn activation_checkpointing off."
            )


def _can_be_written(tensor: Tensor) -> bool:
    if not torch_internals.is_plain(tensor) or tensor.is_inference() or tensor.is_meta:
        return False
    is_expanded = 0 in tensor.stride() and not isinstance(tensor, nn.Parameter)  # a resharded one only looks so
    return not is_expanded and tensor.is_leaf


def _values(tensor: Tensor) -> Tensor:
    values = tensor.data  # at stage 3 this gathers
    with torch_internals.unguarded():
        return values.as_subclass(Tensor)


def _clone(tensor: Tensor) -> Tensor:
    values = _values(tensor)
    with torch_internals.unseen_by_modes():  # it is no activation to whoever counts those
        return values.clone()


def _set(tensor: Tensor, values: Tensor) -> None:
    if tensor.shape == values.shape:
        _values(tensor).copy_(values)
    else:
        tensor.data = values.clone()
