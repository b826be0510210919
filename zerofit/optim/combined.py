"""Several optimizers, each for its own parameters, behind one that a scheduler can drive."""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from zerofit.errors import ZerofitError


class _States(ChainMap[Any, Any]):
    def __getitem__(self, key: Any) -> Any:
        # Each is a defaultdict, so the first would make up an entry for the others' parameters.
        return next((state[key] for state in self.maps if key in state), {})


class Combined(Optimizer):
    """Its groups are the parts' own. The engine steps the parts, so `step` has nothing left to do."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        super().__init__([{"params": []}], {})
        self.parts = list(parts)
        self.param_groups = [group for part in parts for group in part.param_groups]
        self.state = _States(*(part.state for part in parts))  # type: ignore[assignment]
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        if len(set(parameters)) < len(parameters):
            raise ZerofitError("A parameter is in two of the optimizers. Give each parameter to one of them.")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if param_group["params"]:
            raise ZerofitError("This engine has several optimizers. Add the group before zerofit.initialize.")

    def step(self, closure: Any = None) -> Any:
        return None


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.parts if isinstance(optimizer, Combined) else [optimizer]
