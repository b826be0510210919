"""Notices when a unit's weights are needed, where they are resharded."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from zerofit import torch_internals
from zerofit.comm.ordering import signals
from zerofit.comm.ordering.sequencer import CallKey, Sequencer
from zerofit.errors import ZerofitError
from zerofit.low_precision.wrappers import is_wrapper
from zerofit.zero.guard import Guard, name_of
from zerofit.zero.hooks import Handle, ModuleHook, Suspendable, WrappedMethod, takes_hooks, tensors_in
from zerofit.zero.params.saved import SavedWeights
from zerofit.zero.params.unsharder import Unsharder
from zerofit.zero.plan.units import ROOT
from zerofit.zero.table import ParameterTable
from zerofit.zero.unit import Unit

# After these, memory is used through an address that no tensor keeps alive.
_RAW_ACCESS = {"data_ptr", "untyped_storage", "storage", "__cuda_array_interface__.__get__"}


@dataclass(slots=True)
class _Frame:
    """A running call of a module through which its unit was entered."""

    module: nn.Module
    unit: Unit
    exits: ExitStack | None
    """None if all that it has to do is to let go of the unit."""
    first_node: int
    """The number of the first autograd node that this call could make."""
    error_before: BaseException | None
    recursions: int = 0


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.frames: list[_Frame] = []


class Triggers:
    """Owns the hooks on the model's modules, and asks the unsharder for a unit at each of four signs:

    1. A module of the unit runs (`_before_forward`). The unit is held until it returns.
    2. The gradient of its output arrives (`_before_backward`). It is held until backward reaches another unit.
    3. Backward unpacks a weight that autograd saved (saved.py).
    4. Something reads a guarded parameter directly (`_read`).

    The first two cover an ordinary model, and prefetch. The last two make any other model right.

    What always holds: each request lies inside one of the sequencer's calls. The outermost module opens one for its
    forward pass, and `ShardedModel.backward` one for backward. Blocks may run on several threads, so each sign is
    handled under the sequencer's lock.
    """

    def __init__(
        self,
        label: str,
        table: ParameterTable,
        unsharder: Unsharder,
        guard: Guard,
        sequencer: Sequencer,
        on_backward: Callable[[Unit], None],
    ) -> None:
        """`on_backward` hears of each unit that backward reaches, before that is unsharded."""
        self._label, self._table, self._guard, self._sequencer = label, table, guard, sequencer
        self.unsharder, self._on_backward = unsharder, on_backward
        self._lock, self._of_thread = sequencer.threads.lock, _OfThread()
        self.saved = SavedWeights(unsharder, table, self._ensure_backward_call, self._lock)
        self._in_backward: Unit | None = None
        self._held_to_the_end: list[Unit] = []
        self._gives_stand_ins = self._is_paused = self._is_closed = False
        self.copies: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        """By a parameter's id, up-to-date full values that the script holds. They take the place of stand-ins."""
        self.passed_over: Container[nn.Module] = ()
        """Blocks that a pipeline calls without running them."""
        self._handles: list[Handle] = []
        self._inner_hooks = {unit: Suspendable() for unit in table.units}
        """They have nothing to do while their unit's own module runs, and any hook slows a module's call."""
        guard.set_reader(self._read)
        self._add_hooks()

    @property
    def _frames(self) -> list[_Frame]:
        return self._of_thread.frames

    def _add_hooks(self) -> None:
        unit_of = {module: unit for unit in self._table.units for module in unit.module.modules()}
        for name, module in self._table.module.named_modules():
            if all(map(self._table.persistent.__contains__, module.parameters())) or not takes_hooks(module):
                continue
            # Inner modules get the first hook too, because a script may call one without its block.
            unit = unit_of[module]
            hook = ModuleHook(functools.partial(self._before_forward, name, unit), boundary=module is unit.module)
            self._handles.append(handle := module.register_forward_pre_hook(hook, prepend=True))
            if module is unit.module:
                self._handles.append(self._add_after_forward(module, boundary=True))
            elif unit.index != ROOT:
                self._inner_hooks[unit].add(handle)
            if callable(getattr(type(module), "generate", None)):
                # Ranks stop after different numbers of tokens, and each must serve until the last has.
                self._handles.append(WrappedMethod(module, "generate", self._as_one_call))

    def _add_after_forward(self, module: nn.Module, *, boundary: bool) -> RemovableHandle:
        return module.register_forward_hook(ModuleHook(self._after_forward, boundary=boundary), always_call=True)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    # Forward

    def _before_forward(self, name: str, unit: Unit, module: nn.Module, _args: Any) -> None:
        if self._is_paused or module in self.passed_over:
            return
        frames = self._of_thread.frames
        outer = frames[-1] if frames else None
        if outer and (unit is outer.unit or unit.index == ROOT):
            if module is outer.module:
                outer.recursions += 1
            return
        with self._lock:
            exits = None
            if outer and module is unit.module and self.saved.are_watched() and not torch_internals.inside_autograd():
                self.saved.note_autocast()  # the usual case: a block, inside the model's call
                self.unsharder.hold(unit, prefetch=True)
            else:
                exits = self._enter(name, unit, module, is_outermost=not outer)
            frames.append(_Frame(module, unit, exits, torch_internals.next_node_number(), sys.exc_info()[1]))
            if module is unit.module:
                self._inner_hooks[unit].suspend()

    def _enter(self, name: str, unit: Unit, module: nn.Module, *, is_outermost: bool) -> ExitStack:
        with ExitStack() as exits:
            if torch_internals.inside_autograd():  # a recomputation
                self._ensure_backward_call()
            elif is_outermost:
                exits.enter_context(signals.deferred())
                exits.enter_context(self._call(f"{name} {module.training} {torch.is_grad_enabled()}"))
            # A checkpoint inside a block must see the same saved tensors when it runs a part of the block again.
            if module is unit.module or not self.saved.has_other_hooks():
                self.unsharder.hold(unit, prefetch=True)
                exits.callback(unit.let_go)
                exits.enter_context(self.saved.watching())
            if module is not unit.module:  # a lasting hook would make torch.compile tell equal blocks apart
                exits.enter_context(self._add_after_forward(module, boundary=False))
            return exits.pop_all()

    def _after_forward(self, module: nn.Module, _args: Any, output: Any) -> None:
        frames = self._of_thread.frames
        if not frames or frames[-1].module is not module:
            return
        frame = frames[-1]
        if frame.recursions:
            frame.recursions -= 1
            return
        frames.pop()
        # torch calls this hook from its `except` clause if the forward raised.
        error = sys.exc_info()[1]
        if error is not None and error is not frame.error_before:
            _explain_torch_func(error, frame.unit)
            self._close_frame(frame, error)
            return
        self.saved.drop_autocast_copies()
        if frame.unit.index != ROOT:
            nodes = [output.grad_fn] if type(output) is Tensor else {each.grad_fn for each in tensors_in(output)}
            for node in nodes:
                # An older node's tensor was only passed through, and its gradient comes long after this unit's turn.
                if node is not None and torch_internals.node_number(node) >= frame.first_node:
                    node.register_prehook(functools.partial(self._before_backward, frame.unit))
        self._close_frame(frame, None)

    def _close_frame(self, frame: _Frame, error: BaseException | None) -> None:
        """Lets go of the unit, which is resharded when the next is asked for."""
        with self._lock:
            if frame.module is frame.unit.module:
                self._inner_hooks[frame.unit].resume()
            if frame.exits is None:
                frame.unit.let_go()
            else:
                frame.exits.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)

    @contextmanager
    def unwinding(self) -> Iterator[None]:
        """Closes the frames that a KeyboardInterrupt leaves open, since torch calls no hook for one."""
        depth = len(self._frames)
        try:
            yield
        except BaseException as error:
            while len(self._frames) > depth:
                self._close_frame(self._frames.pop(), error)
            raise

    # Backward

    def _before_backward(self, unit: Unit, _gradients: Any) -> None:
        if unit is self._in_backward:
            return
        with self._lock:
            self._ensure_backward_call()
            # Backward is done with the block after this one. Start its reduction, and let go, so it can be resharded.
            self._on_backward(unit)
            self._let_go_in_backward()
            self.unsharder.ensure_unsharded(unit, prefetch=True)
            unit.hold()
            self._in_backward = unit
            self._sequencer.at_end(self._let_go_of_all)

    def _let_go_in_backward(self) -> None:
        if self._in_backward:
            self._in_backward.let_go()
        self._in_backward = None

    def _let_go_of_all(self) -> None:
        self._let_go_in_backward()
        while self._held_to_the_end:
            self._held_to_the_end.pop().let_go()

    # Direct reads

    def _read(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Inside a pass it gathers. Outside one the other ranks would not serve, so it raises."""
        guard, name = self._guard, name_of(function)
        parameters = [leaf for leaf in torch_internals.tree_leaves((args, kwargs)) if guard.is_on(leaf)]
        self._sequencer.autograd_pass.end_if_failed()
        if torch_internals.inside_autograd():
            self._ensure_backward_call()
        if self._gives_stand_ins and name == "detach" and not self._sequencer.in_call:
            copy = self.copies.get(id(args[0]))
            return guard.stand_in_for(args[0]) if copy is None else copy
        if name == "untyped_storage" and guard.is_stand_in(args[0]):
            # To find tied weights, save_pretrained asks this also on the ranks on which it writes nothing.
            with torch_internals.unguarded():
                return function(*args)
        stand_ins = [parameter for parameter in parameters if guard.is_stand_in(parameter)]
        if stand_ins or not parameters or not self._sequencer.in_call:
            self._refuse(stand_ins or parameters)
        with self._lock, ExitStack() as exits:
            # An operation's other weights are held too, or unsharding one could reshard another.
            for unit in dict.fromkeys(self._table.ref_under(parameter).unit for parameter in parameters):
                self.unsharder.hold(unit)
                exits.callback(unit.let_go)
                if name in _RAW_ACCESS:
                    unit.hold()
                    self._held_to_the_end.append(unit)
                    self._sequencer.at_end(self._let_go_of_all)
            if torch.is_grad_enabled() and not self.saved.are_watched() and not name.endswith("__set__"):
                # Other hooks may keep what they are given. A view retains the unit; a parameter does not.
                views = {id(each): each.view_as(each) for each in parameters if not is_wrapper(each)}
                args, kwargs = torch_internals.tree_map(lambda leaf: views.get(id(leaf), leaf), (args, kwargs))
            return function(*args, **kwargs)

    def give_stand_ins(self) -> None:
        """From now on `state_dict()` works for its names and shapes, and only the use of a value is refused."""
        self._gives_stand_ins = True

    def _refuse(self, tensors: list[Tensor]) -> NoReturn:
        name = self._table.ref_under(self._guard.parameter_behind(tensors[0])).name if tensors else "A parameter"
        raise ZerofitError(
            f"{name} is sharded across the ranks, so its values are not here. Use it inside "
            "`with engine.gathered():` on all ranks, or take the weights from engine.full_state_dict()."
        )

    # The sequencer's calls

    def _call(self, kind: str | None) -> AbstractContextManager[None]:
        self._sequencer.autograd_pass.end_if_failed()
        if self._is_paused or self._runs_alone():
            return nullcontext()
        return self._sequencer.call(None if kind is None else self._key(kind))

    def _key(self, kind: str) -> CallKey:
        return CallKey(f"{self._label} {kind}", str(self.unsharder.unsharded()))

    def _runs_alone(self) -> bool:
        """Inside engine.gathered() nothing is left to gather, so one rank may run the model without the others."""
        return not self._frames and all(unit.is_held for unit in self._table.units if unit.gathered_flats)

    def _as_one_call(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self._call(None), self.unwinding():
                return method(*args, **kwargs)

        return call

    def _ensure_backward_call(self) -> None:
        """A backward pass that the engine did not start, such as torch.autograd.grad, becomes a call of its own."""
        if self._sequencer.in_call:
            return
        if self._is_closed or not torch_internals.inside_autograd():
            raise ZerofitError("A saved weight was asked for outside a backward pass, or after engine.destroy().")
        if not self._runs_alone():
            # With the path, as in `ShardedModel.backward`, since a loss.backward() goes on to reduce in this call.
            key = self._key("autograd")
            key = key._replace(detail=f"{self._sequencer.path} {key.detail}")
            self._sequencer.autograd_pass.enter(self._sequencer.call(key))

    def close(self) -> None:
        self._is_closed = True
        for hooks in self._inner_hooks.values():
            hooks.forget()
        while self._handles:
            self._handles.pop().remove()
        self.unsharder.close()
        names = {id(parameter): ref.name for parameter, ref in self._table.refs.items()}
        self._guard.set_reader(functools.partial(_refuse_after_close, names))


def _explain_torch_func(error: BaseException, unit: Unit) -> None:
    if "saved tensor hooks" in str(error):  # all that torch.func's own error says
        error.args = (
            f"{unit.name} uses torch.func.grad, vjp, jacrev or hessian, which cannot run where weights "
            "are released. Use torch.autograd.grad or torch.autograd.functional, or stage 2.",
        )


def _refuse_after_close(names: dict[int, str], _function: Any, args: Any, kwargs: Any) -> NoReturn:
    found = (names[id(leaf)] for leaf in torch_internals.tree_leaves((args, kwargs)) if id(leaf) in names)
    raise ZerofitError(
        f"{next(found, 'A parameter')} was sharded by an engine that has been destroyed. "
        "Call engine.full_state_dict() before engine.destroy() to keep the weights."
    )
