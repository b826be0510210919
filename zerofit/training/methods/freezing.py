"""Progressive freezing (after Brock et al., 2017): early layers settle first, so they stop training first."""

import itertools
from collections.abc import Sequence

from torch import nn

from zerofit.engine import Engine
from zerofit.errors import ZerofitError
from zerofit.training.run import Method, Run, check_share


def _layers_of(model: nn.Module) -> list[nn.Module]:
    """The children of the list of modules that has the most parameters."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
    if not lists:
        raise ZerofitError("The model has no ModuleList or Sequential to take its layers from. Pass `layers=`.")
    largest = max(lists, key=lambda module: sum(parameter.numel() for parameter in module.parameters()))
    return [layer for layer in largest if next(layer.parameters(), None) is not None]


def _first_parameters(model: nn.Module, layers: Sequence[nn.Module]) -> list[nn.Parameter]:
    """Those of the layers, and of the embeddings before them, but none that a later module shares."""
    inside = {module for layer in layers for module in layer.modules()}
    earlier = itertools.takewhile(lambda module: module not in inside, model.modules())
    inside |= {module for module in earlier if isinstance(module, nn.Embedding)}
    shared = {p for module in model.modules() if module not in inside for p in module.parameters(recurse=False)}
    return [parameter for parameter in model.parameters() if parameter.requires_grad and parameter not in shared]


def freeze_layers(engine: Engine, share: float, layers: Sequence[nn.Module] | None = None) -> None:
    """Call it on every rank. Freezes that share of the layers, from the first, and frees what they no longer need."""
    layers = list(layers or _layers_of(engine.module))
    first = layers[: int(check_share("share", share) * len(layers) + 1e-9)]
    if first and (parameters := _first_parameters(engine.module, first)):
        engine.freeze_and_free(parameters)


class LayerFreezing(Method):
    """From `start` of the run to its end, the frozen share of the layers grows evenly to `level`."""

    def __init__(self, start: float = 0.5, level: float = 0.75, layers: Sequence[nn.Module] | None = None) -> None:
        self._start, self._level = check_share("start", start, excluded=1), check_share("level", level)
        self._layers, self._count = layers, 0

    def on_start(self, run: Run) -> None:
        self._chosen, self._count = list(self._layers or _layers_of(run.engine.module)), 0
        self.on_step(run)

    def on_step(self, run: Run) -> None:
        share = self._level * min(max(run.progress - self._start, 0) / (1 - self._start), 1)
        if (count := int(share * len(self._chosen) + 1e-9)) > self._count:
            freeze_layers(run.engine, share, self._chosen)
            self._count = count
