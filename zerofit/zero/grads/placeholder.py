"""What `parameter.grad` holds between backward and step, while the real gradient is in an accumulator.

With None there, a user's own `clip_grad_norm_` would silently do nothing, and `zero_grad()` would leave no trace.
"""

from typing import Any

import torch
from torch import Tensor

from zerofit import torch_internals
from zerofit.errors import ZerofitError

PLAIN_BACKWARD = "got a gradient from a plain loss.backward(). Call engine.backward(loss) instead."


class HiddenGradient(Tensor):
    owner: str
    zeroed: bool

    __torch_function__: Any = torch_internals.no_torch_function

    def __new__(cls, parameter: Tensor, owner: str) -> "HiddenGradient":
        hidden: HiddenGradient = torch_internals.tensor_without_memory(cls, parameter)
        hidden.owner, hidden.zeroed = owner, False
        return hidden

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the gradient of {self.owner}, held by the engine>"

    @classmethod
    def __torch_dispatch__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        hidden = [leaf for leaf in torch_internals.tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        if function in (torch.ops.aten.zero_.default, torch.ops.aten._foreach_zero_.default):
            for gradient in hidden:  # zero_grad(set_to_none=False)
                gradient.zeroed = True
            return args[0] if isinstance(args[0], Tensor) else None
        if torch_internals.inside_autograd():
            raise ZerofitError(f"{hidden[0].owner} {PLAIN_BACKWARD}")
        raise ZerofitError(
            f"The gradient of {hidden[0].owner} is held by the engine, in shards, so .grad has no values. "
            "To clip, set gradient_clipping in the config. To read or edit it, use engine.full_tensor() and "
            "engine.set_full_tensor(). For a second optimizer, pass a list of both to zerofit.initialize."
        )
