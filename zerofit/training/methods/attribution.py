"""For data attribution: the mean outer product of per-example gradients, for chosen linear layers.

An example's gradient is a matrix G, with the bias as a last column. With a projection it becomes L G R^T. Flattened
by rows it is a vector g, and the statistic is the mean of g g^T. Each layer's lies on one owner rank.
"""

import logging
import os
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from zerofit.engine import Engine
from zerofit.engine.data.batches import count_samples, loss_and_count
from zerofit.engine.step.whole_batch import evaluating
from zerofit.errors import CheckpointError, ZerofitError, size_text, summarize
from zerofit.training.evaluation import LossFunction, exact_loader

_log = logging.getLogger("zerofit")
_LONGEST_VECTOR = 1 << 15
_made: weakref.WeakKeyDictionary[Engine, int] = weakref.WeakKeyDictionary()


def _sides_of(module: Any) -> tuple[int, int] | None:
    if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":  # GPT-2's is a transposed Linear
        outputs, inputs = module.weight.shape if isinstance(module, nn.Linear) else reversed(module.weight.shape)
        return outputs, inputs + (module.bias is not None)
    return None


class _Pass(NamedTuple):
    """A call of `add_dataset`. Its dataset is recognised by its length."""

    length: int | None
    place: dict[str, int]


class _Layer:
    def __init__(self, name: str, module: nn.Module, projection: int | None, seed: int, device: torch.device) -> None:
        self.name, self.module, self.owner = name, module, 0
        self.total: Tensor | None = None
        sides, generator = _sides_of(module) or (), torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        self.projections = {
            key: torch.randn(projection, side, generator=generator, device="cpu").div(projection**0.5).to(device)
            for key, side in zip(("left", "right"), sides, strict=True)
            if projection and projection < side
        }
        self.size = torch.Size(min(side, projection or side) for side in sides).numel()
        if self.size > _LONGEST_VECTOR:
            raise ZerofitError(
                f"The matrix of {name} would have {self.size:,} rows and take {size_text(4 * self.size**2)}. "
                "Pass `projection=`, such as 64."
            )

    def vectors(self, calls: list[tuple[Tensor, Tensor]], samples: int, device: torch.device) -> Tensor:
        """From each call's input and the gradient of its output."""
        vectors = torch.zeros(samples, self.size, device=device)
        for inputs, gradients in calls:
            if inputs.dim() < 2 or len(inputs) != samples:
                raise ZerofitError(
                    f"{self.name} got an input of shape {tuple(inputs.shape)} for {samples} samples, so its rows "
                    "cannot be told apart. Choose layers whose inputs have the samples first."
                )
            sides = {"left": gradients, "right": inputs if self.module.bias is None else F.pad(inputs, (0, 1), value=1)}
            sides = {key: side.float().reshape(samples, -1, side.shape[-1]) for key, side in sides.items()}
            sides |= {key: sides[key] @ matrix.T for key, matrix in self.projections.items()}
            vectors += (sides["left"].mT @ sides["right"]).flatten(1)
        return vectors


class GradientStatistics:
    """Make it, and call its methods, on every rank. It changes no weight, and the engine's checkpoints hold its sums.

    Args:
        layers: Name patterns of linear layers, frozen or not.
        projection: Project each side that is longer to this many dimensions, so a matrix has up to its square as rows.
        on_host: Keep and decompose the matrices in host memory.
    """

    def __init__(
        self,
        engine: Engine,
        layers: Sequence[str],
        *,
        projection: int | None = None,
        seed: int = 0,
        on_host: bool = False,
    ) -> None:
        self._engine, self._home = engine, torch.device("cpu") if on_host else engine.device
        if engine.data_parallel_size < engine.world_size:
            raise ZerofitError(
                "Gradient statistics need whole layers and whole samples. Load the checkpoint without pipeline, "
                "tensor_parallel and sequence_parallel_size."
            )
        linear = {name: module for name, module in engine.module.named_modules() if _sides_of(module)}
        patterns = [layers] if isinstance(layers, str) else list(layers)
        for pattern in patterns or [""]:
            if not any(fnmatchcase(name, pattern) for name in linear):
                raise ZerofitError(f'"{pattern}" matches no linear layer. One is named "{next(iter(linear), "")}".')
        chosen = [name for name in linear if any(fnmatchcase(name, pattern) for pattern in patterns)]
        self._layers = [_Layer(name, linear[name], projection, seed, engine.device) for name in chosen]
        loads = [0] * engine.world_size
        for layer in sorted(self._layers, key=lambda layer: -layer.size):
            layer.owner = loads.index(min(loads))
            loads[layer.owner] += layer.size**2
        self._owned = [layer for layer in self._layers if layer.owner == engine.rank]
        for layer in self._owned:
            layer.total = torch.zeros(layer.size, layer.size, device=self._home)
        self._settings = {"layers": chosen, "projection": projection, "seed": seed}
        self._passes: list[_Pass] = []
        self._to_repeat: list[_Pass] = []
        """Those of a loaded checkpoint that the script has not come to again."""
        self.examples = 0
        _made[engine] = _made.get(engine, 0) + 1
        engine.add_state(f"GradientStatistics {_made[engine]}", self)

    def state_dict(self) -> dict[str, Any]:
        sums = {f"sum/{layer.name}": layer.total for layer in self._owned}
        passes = [list(each) for each in (*self._passes, *self._to_repeat)]
        return {"settings": self._settings, "examples": self.examples, "passes": passes} | sums

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["settings"] != self._settings:
            raise CheckpointError(f"It has statistics for {state['settings']}, not {self._settings}. Use the same.")
        self.examples = state["examples"]
        self._passes, self._to_repeat = [], [_Pass(*each) for each in state["passes"]]
        for layer in self._owned:
            layer.total = state[f"sum/{layer.name}"].to(self._home)

    def _gradients(self, batch: Any, loss_fn: LossFunction) -> dict[_Layer, list[tuple[Tensor, Tensor]]]:
        calls: list[tuple[_Layer, Tensor, Tensor]] = []

        def watch(layer: _Layer) -> Callable[..., Tensor]:
            def hook(_module: nn.Module, args: Any, output: Tensor) -> Tensor:
                # Zeros, because the output itself may be changed in place, or belong to a frozen layer.
                calls.append((layer, args[0].detach(), probe := torch.zeros_like(output, requires_grad=True)))
                return output + probe

            return hook

        with ExitStack() as hooks, evaluating(self._engine), torch.enable_grad():
            for layer in self._layers:
                hooks.enter_context(layer.module.register_forward_hook(watch(layer)))
            loss, count = loss_and_count(loss_fn(self._engine, batch), count_samples(batch))
            made = list(calls)  # a recomputed block calls its layers again
            found = (
                torch.autograd.grad(loss * count, [call[2] for call in made], materialize_grads=True) if made else ()
            )
        by_layer: dict[_Layer, list[tuple[Tensor, Tensor]]] = {layer: [] for layer in self._layers}
        for (layer, inputs, _), gradient in zip(made, found, strict=True):
            by_layer[layer].append((inputs, gradient))
        return by_layer

    def add(self, batch: Any, loss_fn: LossFunction) -> None:
        """This rank's micro-batch, or None. An example's loss is its part of the mean loss times the count."""
        engine, samples = self._engine, count_samples(batch)
        calls = self._gradients(batch, loss_fn) if samples else {}
        for layer in self._layers:
            vectors = layer.vectors(calls.pop(layer, []), samples, engine.device)
            if received := engine.gather_from_ranks(vectors, to=layer.owner):
                assert layer.total is not None
                rows = torch.cat(received).to(self._home)
                layer.total.addmm_(rows.T, rows)
        self.examples += int(engine.sum_over_ranks(torch.tensor(samples)))

    def add_dataset(
        self, dataset: Any, loss_fn: LossFunction, after_batch: Callable[[], Any] | None = None, **loader_options: Any
    ) -> None:
        """Each example once. After a checkpoint is loaded, the same calls leave out what it holds already."""
        size = loader_options.pop("batch_size", None) or self._engine.train_micro_batch_size_per_gpu()
        loader = exact_loader(self._engine, dataset, batch_size=size, **loader_options)
        length = len(dataset) if isinstance(dataset, Sized) else None
        if self._to_repeat and self._to_repeat[0].length == length:
            loader.load_state_dict(self._to_repeat.pop(0).place)
            if loader.epoch and not self._engine.rank:
                _log.warning("zerofit: add_dataset() skips a dataset that the loaded statistics hold already.")
        self._passes.append(_Pass(length, loader.state_dict()))
        for batch in () if loader.epoch else loader:
            self.add(batch, loss_fn)
            self._passes[-1] = _Pass(length, loader.state_dict())
            if after_batch:
                after_batch()
        self._passes[-1] = _Pass(length, loader.state_dict())

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Each owner decomposes its matrices, and writes `<layer>.safetensors`."""
        if not self.examples:
            raise ZerofitError("There are no statistics to save. Call add() or add_dataset() first.")
        problem = None
        try:
            for layer in self._owned:
                self._write(layer, Path(directory).expanduser())
        except Exception as error:  # the other ranks must hear of it, whatever it is
            problem = f"Rank {self._engine.rank}: {summarize(error)}"
        if problems := list(filter(None, self._engine.gather_from_ranks(problem))):
            raise CheckpointError(f"Not all statistics were saved in {directory}; the sums are intact. {problems[0]}")

    def _write(self, layer: _Layer, folder: Path) -> None:
        assert layer.total is not None
        mean = layer.total / self.examples
        values, vectors = torch.linalg.eigh(mean.double())
        tensors = {"mean": mean, "eigenvalues": values, "eigenvectors": vectors} | layer.projections
        path = folder / f"{quote(layer.name, safe='')}.safetensors"
        folder.mkdir(parents=True, exist_ok=True)
        stored = {key: tensor.to("cpu", torch.float32).contiguous() for key, tensor in tensors.items()}
        save_file(stored, part := path.with_suffix(".part"), {"layer": layer.name, "examples": str(self.examples)})
        part.replace(path)
