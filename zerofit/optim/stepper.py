"""Runs the user's optimizer on this rank's fragments of the parameters.

The optimizer keeps the model's own parameters in its groups and as the keys of its state, so group options,
schedulers and `zero_grad` work as ever. Only during a step does each parameter stand for its fragment.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.ops import fallback
from zerofit.ops.kernels import Kernels
from zerofit.ops.tables import Segment
from zerofit.optim import blockwise
from zerofit.optim.rules import Prepare, rule_for
from zerofit.optim.step_hooks import refuse_direct_step, without_hooks


@dataclass(frozen=True, slots=True)
class Operand:
    """What the optimizer updates of one parameter: this rank's fragment, or all of it.

    `copy` is its 16-bit compute weights, if the master is not them. `seed` is for a kernel that rounds bf16 state.
    """

    master: Tensor
    gradient: Tensor
    copy: Tensor | None = None
    seed: int = 0


Operands = Mapping[Tensor, Operand]


class Stepper:
    def __init__(self, optimizer: Optimizer, kernels: Kernels | None) -> None:
        self.optimizer = optimizer
        self._kernels = kernels
        self.is_stepping = False
        self._error: Exception | None = None
        self._calls_own_step = torch_internals.has_replaced_step(optimizer)
        self._adoption = blockwise.Adoption(optimizer) if blockwise.is_of_bitsandbytes(optimizer) else None
        self._handle = optimizer.register_step_pre_hook(refuse_direct_step)

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def check_step_is_as_it_was(self) -> None:
        if not self._calls_own_step and torch_internals.has_replaced_step(self.optimizer):
            raise ZerofitError(
                "optimizer.step was replaced after zerofit.initialize, and the new one would see only this rank's "
                "fragments of the weights. Use optimizer.register_step_pre_hook() or register_step_post_hook()."
            )

    @torch.no_grad()
    def step(self, operands: Operands, scale: float) -> None:
        """Update the operands with their gradients times `scale`. The gradients may be overwritten.

        An error waits for `take_error`, since the other ranks count on this one for the update's collectives.
        """
        try:
            if not self._error:
                self._step(operands, scale)
        except Exception as error:
            self._error = error

    def take_error(self) -> Exception | None:
        error, self._error = self._error, None
        return error

    @property
    def has_kernel(self) -> bool:
        """For fp32 master weights. It also takes state that is in bf16."""
        return bool(self._kernels and rule_for(self.optimizer)) and not self._calls_own_step

    def _step(self, operands: Operands, scale: float) -> None:
        mapping = rule_for(self.optimizer)
        all_fp32 = all(operand.master.dtype is torch.float32 for operand in operands.values())
        if self._kernels and mapping and all_fp32 and self.has_kernel:
            rule, prepare = mapping
            self._kernels.update(rule, self._segments(prepare, operands), scale)
            operands = {}  # an empty step still tells torch's schedulers that there was one
        self._torch_step(operands, scale)

    def _segments(self, prepare: Prepare, operands: Operands) -> Iterator[Segment]:
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                if operand := operands.get(parameter):
                    state, coefficients = prepare(group, self.optimizer.state[parameter], operand.master)
                    seed = operand.seed if state and state[0].dtype is torch.bfloat16 else None
                    yield Segment(operand.master, operand.gradient, state, operand.copy, coefficients, seed)

    def _torch_step(self, operands: Operands, scale: float) -> None:
        copies = [(operand.master, operand.copy) for operand in operands.values() if operand.copy is not None]
        for master, copy in copies:
            fallback.adopt_written_weights(master, copy)
        if operands and scale != 1:
            torch_internals.scale_all([operand.gradient for operand in operands.values()], scale)
        masters = {parameter: operand.master for parameter, operand in operands.items()}
        with self._standing_for(masters), self._showing_gradients(operands), without_hooks(self.optimizer):
            self.optimizer.step()
        for master, copy in copies:
            copy.copy_(master)

    @contextmanager
    def _standing_for(self, masters: Mapping[Tensor, Tensor]) -> Iterator[None]:
        """Inside, the optimizer has only these parameters, and each has its master's values."""
        groups = self.optimizer.param_groups
        members = [group["params"] for group in groups]
        weights = {parameter: parameter.data for parameter in masters}
        self.is_stepping = True
        try:
            for group in groups:
                group["params"] = [parameter for parameter in group["params"] if parameter in masters]
            for parameter, master in masters.items():
                parameter.data = master
            yield
            for parameter, master in masters.items():
                if parameter.data_ptr() != master.data_ptr():  # the optimizer assigned to `.data`
                    master.copy_(parameter.detach())
        finally:
            self.is_stepping = False
            for group, parameters in zip(groups, members, strict=True):
                group["params"] = parameters
            for parameter, original in weights.items():
                parameter.data = original

    @contextmanager
    def _showing_gradients(self, operands: Operands) -> Iterator[None]:
        wants_sparse = isinstance(self.optimizer, torch.optim.SparseAdam)
        try:
            for group in self.optimizer.param_groups:
                if group.get("fused"):
                    self._move_step_counts(group["params"], operands)
            for parameter, operand in operands.items():
                parameter.grad = operand.gradient.to_sparse(1) if wants_sparse else operand.gradient
            yield
        finally:
            for parameter in operands:
                parameter.grad = None

    def _move_step_counts(self, parameters: list[Tensor], operands: Operands) -> None:
        # The kernels count steps on the host; torch's fused optimizers want the count beside the weights.
        for parameter in parameters:
            state = self.optimizer.state.get(parameter, {})
            if "step" in state:
                state["step"] = state["step"].to(operands[parameter].master.device)

    def close(self) -> None:
        self._handle.remove()
        if self._adoption:
            self._adoption.close()
        self.optimizer.state.clear()
