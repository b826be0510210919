"""Runs the user's hooks that expect whole parameters and gradients: once in a step, on every rank."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from zerofit.errors import ZerofitError
from zerofit.optim.step_hooks import StepHooks
from zerofit.zero.grads.reducer import Reducer
from zerofit.zero.state.lending import Edits, Lender
from zerofit.zero.state.sharded_state import ShardedState


class Present(NamedTuple):
    """Which kinds of hooks there are."""

    after_accumulation: bool
    before_update: bool
    after_update: bool


class UserHooks:
    """`with_gradient` is the set of parameters that have one, which a hook may change."""

    def __init__(self, state: ShardedState, reducer: Reducer, step_hooks: StepHooks) -> None:
        self._reducer, self._step_hooks, self._lender = reducer, step_hooks, Lender(state)

    def present(self) -> Present:
        hooks = self._step_hooks
        return Present(self._reducer.accumulate_hooks.exist(), bool(hooks.pre_hooks()), bool(hooks.post_hooks()))

    def after_accumulation(self, with_gradient: set[Tensor], backwards: int) -> None:
        hooks = self._reducer.accumulate_hooks
        edits = self._run("a post-accumulate-grad hook", lambda: hooks.run(with_gradient), with_gradient)
        # Zeroing is the one edit that gives the same after each backward as after the last.
        if backwards > 1 and (numbers := edits.weights + edits.not_just_zeroed + edits.dropped):
            raise ZerofitError(
                f"A post-accumulate-grad hook changed {self._lender.refs[numbers[0]].name} or its gradient. It runs "
                f"once in a step here, and not after each of the {backwards} backward passes, so it may only zero "
                "elements. Make the change in the optimizer's register_step_pre_hook()."
            )

    def before_update(self, with_gradient: set[Tensor]) -> None:
        self._run("the optimizer's step hooks", self._step_hooks.run_pre_hooks, with_gradient)

    def after_update(self, with_gradient: set[Tensor]) -> None:
        self._run("the optimizer's step hooks", self._step_hooks.run_post_hooks, with_gradient)

    def _run(self, name: str, hooks: Callable[[], None], with_gradient: set[Tensor]) -> Edits:
        with self._lender.lending(name, with_gradient) as edits:
            hooks()
        refs = self._lender.refs
        with_gradient.update(refs[number].parameter for number in edits.gradients)
        with_gradient.difference_update(refs[number].parameter for number in edits.dropped)
        if edits.gradients:  # a hook that draws noise has made the replicas differ
            self._reducer.averager.average_the_rest(name)
        return edits
