"""Decides when a unit's weights are needed, where they are sharded. There are three signs:

- A module of the unit is called. The unit is held until it returns, and again from when the gradient of its
  output arrives until backward reaches another unit.
- Backward unpacks a saved weight (saved.py).
- Something reads a released parameter directly (released.py).
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from zerofit import torch_internals
from zerofit.comm.ordering.sequencer import CallKey, Sequencer
from zerofit.errors import ZerofitError
from zerofit.zero.guard import Guard, name_of
from zerofit.zero.hooks import ModuleHook, WrappedMethod, takes_hooks, tensors_in
from zerofit.zero.params.saved import Place, SavedWeights
from zerofit.zero.params.unsharder import Residency
from zerofit.zero.plan.units import ROOT
from zerofit.zero.storage.flat import Unit
from zerofit.zero.storage.pool import Pools

# After these, memory is used through an address that no tensor keeps alive.
_RAW_ACCESS = {"data_ptr", "untyped_storage", "storage", "__cuda_array_interface__.__get__"}


@dataclass
class _Frame:
    """A running call of a module through which its unit was entered."""

    module: nn.Module
    unit: Unit
    exits: ExitStack
    first_node: int
    error_before: BaseException | None
    recursions: int = 0


class ShardedWeights:
    def __init__(
        self,
        label: str,
        units: list[Unit],
        places: dict[Tensor, Place],
        pools: Pools,
        sequencer: Sequencer,
        prefetch: int,
        on_backward: Callable[[Unit], None],
    ) -> None:
        self._label, self._units, self._places, self._sequencer = label, units, places, sequencer
        self._on_backward = on_backward
        self._guard = Guard(self._read)
        self.residency = Residency(units, pools, sequencer, self._guard, prefetch)
        self.saved = SavedWeights(self.residency, places, self._enter_backward)
        self._frames: list[_Frame] = []
        self._held_to_the_end: list[Unit] = []
        self._in_backward: Unit | None = None
        self._stray_backward: ExitStack | None = None
        self._handles: list[Any] = []
        self._stand_ins: Any = WeakIdKeyDictionary()
        self.gives_stand_ins = False
        """Whether `state_dict()` works for its names and shapes, and only the use of a value is refused."""
        self._attach()

    def _attach(self) -> None:
        root = self._units[ROOT]
        unit_of = {module: unit for unit in self._units for module in unit.module.modules()}
        for name, module in root.module.named_modules():
            unit = unit_of[module]
            if next(module.parameters(), None) is None or not takes_hooks(module):
                continue
            boundary = module is unit.module
            enter = ModuleHook(functools.partial(self._enter, name, unit), boundary=boundary)
            self._handles.append(module.register_forward_pre_hook(enter, prepend=True))
            if boundary:
                self._handles.append(self._call_leave_after(module, boundary=True))
            if callable(getattr(type(module), "generate", None)):
                # Ranks stop after different numbers of tokens, and each must serve until the last has.
                self._handles.append(WrappedMethod(module, "generate", self._as_one_call))

    def _call_leave_after(self, module: nn.Module, *, boundary: bool) -> RemovableHandle:
        return module.register_forward_hook(ModuleHook(self._leave, boundary=boundary), always_call=True)

    def _as_one_call(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self._call(None), self.unwinding():
                return method(*args, **kwargs)

        return call

    def _call(self, kind: str | None) -> AbstractContextManager[None]:
        self.end_stray_backward()
        if not self._frames and all(self.residency.is_held(unit) for unit in self._units if unit.flats):
            return nullcontext()  # inside engine.gathered(), one rank may run the model alone
        if kind is None:
            return self._sequencer.call(None)
        return self._sequencer.call(CallKey(f"{self._label} {kind}", str(self.residency.resident())))

    def _enter(self, name: str, unit: Unit, module: nn.Module, _args: Any) -> None:
        top = self._frames[-1] if self._frames else None
        if top and (unit is top.unit or unit.index == ROOT):
            top.recursions += module is top.module
            return
        with ExitStack() as exits:
            if torch_internals.inside_autograd():
                self._enter_backward()
            elif not top:
                exits.enter_context(self._call(f"{name} {module.training} {torch.is_grad_enabled()}"))
            # A checkpoint inside a block must see the same saved tensors when it runs a part of the block again.
            if module is unit.module or not self.saved.has_other_hooks():
                exits.enter_context(self.residency.holding(unit, prefetch=True))
                exits.enter_context(self.saved.watching())
            if module is not unit.module:  # a lasting hook would make torch.compile tell equal blocks apart
                exits.enter_context(self._call_leave_after(module, boundary=False))
            first_node = torch_internals.next_node_number()
            self._frames.append(_Frame(module, unit, exits.pop_all(), first_node, sys.exc_info()[1]))

    def _leave(self, module: nn.Module, _args: Any, output: Any) -> None:
        if not self._frames or (frame := self._frames[-1]).module is not module:
            return
        if frame.recursions:
            frame.recursions -= 1
            return
        self._frames.pop()
        # torch calls this hook from its `except` clause if the forward raised.
        if (error := sys.exc_info()[1]) is not None and error is not frame.error_before:
            if "saved tensor hooks" in str(error):  # all that torch.func's own error says
                error.args = (
                    f"{frame.unit.name} uses torch.func.grad, vjp, jacrev or hessian, which cannot run where weights "
                    "are released. Use torch.autograd.grad or torch.autograd.functional, or stage 2.",
                )
            frame.exits.__exit__(type(error), error, error.__traceback__)
            return
        torch.clear_autocast_cache()  # it would keep a copy of every unit's weights
        for node in {tensor.grad_fn for tensor in tensors_in(output)} if frame.unit.index != ROOT else ():
            # An older node's tensor was only passed through, and its gradient comes long after this unit's turn.
            if node is not None and torch_internals.node_number(node) >= frame.first_node:
                node.register_prehook(functools.partial(self._backward_reaches, frame.unit))
        frame.exits.close()

    @contextmanager
    def unwinding(self) -> Iterator[None]:
        """Closes the frames that a KeyboardInterrupt leaves open, since torch calls no hook for one."""
        depth = len(self._frames)
        try:
            yield
        except BaseException as error:
            while len(self._frames) > depth:
                self._frames.pop().exits.__exit__(type(error), error, error.__traceback__)
            raise

    def _backward_reaches(self, unit: Unit, _gradients: Any) -> None:
        if unit is self._in_backward:
            return
        self._enter_backward()
        self._on_backward(unit)
        self._leave_backward_unit()
        self.residency.fetch(unit, prefetch=True)
        self.residency.hold(unit, may_write=False)
        self._in_backward = unit
        self._sequencer.at_end(self._let_go_of_all)

    def _leave_backward_unit(self) -> None:
        if self._in_backward:
            self.residency.let_go(self._in_backward)
        self._in_backward = None

    def _let_go_of_all(self) -> None:
        self._leave_backward_unit()
        while self._held_to_the_end:
            self.residency.let_go(self._held_to_the_end.pop())

    def _enter_backward(self) -> None:
        """A backward pass that the engine did not start, such as torch.autograd.grad, becomes a call of its own."""
        if self._sequencer.in_call:
            return
        if not self._handles or not torch_internals.inside_autograd():
            raise ZerofitError("A saved weight was asked for outside a backward pass, or after engine.destroy().")
        exits = ExitStack()
        exits.enter_context(self._call("autograd"))
        self._stray_backward = exits
        torch_internals.after_autograd(self._close_stray_backward)

    def _close_stray_backward(self) -> None:
        exits, self._stray_backward = self._stray_backward, None
        if exits:
            exits.close()

    def end_stray_backward(self) -> None:
        """Autograd does not report the end of a pass that raised."""
        if not torch_internals.inside_autograd():
            self._close_stray_backward()

    def _read(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        parameters = [leaf for leaf in torch_internals.tree_leaves((args, kwargs)) if self._guard.is_on(leaf)]
        self.end_stray_backward()
        if torch_internals.inside_autograd():
            self._enter_backward()
        name, stood_for = name_of(function), [self._stand_ins[each] for each in parameters if each in self._stand_ins]
        if self.gives_stand_ins and name == "detach" and not self._sequencer.in_call:
            self._stand_ins[stand_in := self._guard.stand_in_for(args[0])] = (stood_for or parameters)[0]
            return stand_in
        if stood_for or not parameters or not self._sequencer.in_call:
            self._refuse(stood_for or parameters)
        with ExitStack() as exits:
            # An operation's other weights are held too, or gathering one could release another.
            for unit in dict.fromkeys(self._places[parameter][0] for parameter in parameters):
                exits.enter_context(self.residency.holding(unit))
                if name in _RAW_ACCESS:
                    self.residency.hold(unit, may_write=True)
                    self._held_to_the_end.append(unit)
                    self._sequencer.at_end(self._let_go_of_all)
            if torch.is_grad_enabled() and not self.saved.are_watched() and not name.endswith("__set__"):
                # Other hooks may keep what they are given. A view keeps the unit resident; a parameter does not.
                views = {id(parameter): parameter.view_as(parameter) for parameter in parameters}
                args, kwargs = torch_internals.tree_map(lambda leaf: views.get(id(leaf), leaf), (args, kwargs))
            return function(*args, **kwargs)

    def _refuse(self, parameters: list[Tensor]) -> NoReturn:
        _, flat, position = self._places[parameters[0]] if parameters else (None, None, 0)
        name = flat.names[position] if flat else "A parameter"
        raise ZerofitError(
            f"{name} is sharded across the ranks, so its values are not here. Use it inside "
            "`with engine.gathered():` on all ranks, or take the weights from engine.full_state_dict()."
        )

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()
        names = {id(parameter): flat.names[position] for parameter, (_, flat, position) in self._places.items()}
        self._guard.redirect(functools.partial(_refuse_after_close, names))
        with torch_internals.unguarded():
            for flat in (flat for unit in self._units for flat in unit.flats):
                flat.unbind()
                self._guard.put_on(flat.parameters)


def _refuse_after_close(names: dict[int, str], _function: Any, args: Any, kwargs: Any) -> NoReturn:
    found = (names[id(leaf)] for leaf in torch_internals.tree_leaves((args, kwargs)) if id(leaf) in names)
    raise ZerofitError(
        f"{next(found, 'A parameter')} was sharded by an engine that has been destroyed. "
        "Call engine.full_state_dict() before engine.destroy() to keep the weights."
    )
