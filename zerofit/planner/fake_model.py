"""The planner's model: built without weights, and run once on fake tensors."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zerofit import torch_internals
from zerofit.autotuning.cost_models.activations import MemoryTracer
from zerofit.config import Config
from zerofit.engine.step import precision
from zerofit.errors import ZerofitError, summarize
from zerofit.integrations.hugging_face.planning import model_from_config, takes_labels, unpacked_samples
from zerofit.low_precision import bitsandbytes, packed
from zerofit.planner.work import PassWork, WorkCount
from zerofit.zero.hooks import tensors_in
from zerofit.zero.plan.memory_plan import Plan

_DROPOUT_ARGUMENT = 4


def _from_factory(name: str) -> nn.Module:
    module, _, factory = name.rpartition(":")
    sys.path.insert(0, str(Path(module).parent if module.endswith(".py") else Path.cwd()))
    model = getattr(importlib.import_module(Path(module).stem if module.endswith(".py") else module), factory)()
    if not isinstance(model, nn.Module):
        raise TypeError(f"it gave a {type(model).__name__}, not a torch.nn.Module")
    return model


def build_model(name: str) -> nn.Module:
    build = _from_factory if name.rpartition(":")[2].isidentifier() and ":" in name else model_from_config
    try:
        with torch.device("meta"):
            return build(name).train()
    except Exception as error:
        raise ZerofitError(
            f"--model {name} cannot be built. {summarize(error)}\nGive a Hugging Face name, folder or config.json, "
            "which needs transformers, or module:factory for a function that takes no argument and returns the model."
        ) from None


def compute_as_plain_layers(model: nn.Module) -> None:
    """bitsandbytes' would not take the plain stand-ins for their weights."""
    for layer in filter(bitsandbytes.is_linear, model.modules()):
        vars(layer)["forward"] = MethodType(nn.Linear.forward, layer)


def dequantised_bytes(plan: Plan) -> int:
    """A product with a quantised weight makes a full copy of it."""
    width = (plan.policy.compute_dtype or torch.float32).itemsize
    return max((packed.shape_of(weight).numel() * width for unit in plan.units for weight in unit.packed), default=0)


class _AttentionAsOnGpus(TorchFunctionMode):
    """With dropout the CPU keeps the whole matrix of attention, and a GPU does not."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.scaled_dot_product_attention:
            if len(args) > _DROPOUT_ARGUMENT:
                args = (*args[:_DROPOUT_ARGUMENT], 0.0, *args[_DROPOUT_ARGUMENT + 1 :])
            kwargs.pop("dropout_p", None)
        return function(*args, **kwargs)


class _GroupedProducts(torch_internals.TorchDispatchMode):
    """On fake tensors torch has them only in bf16, and a mixture's experts need them in any type."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not operation.__name__.startswith("_grouped_mm.") or args[0].dim() != 2:
            return operation(*args, **kwargs or {})
        first, second, offsets = args[:3]
        of_each_group = (len(offsets),) if second.dim() == 2 else ()  # the weights' gradient
        return first.new_empty(*of_each_group, len(first), second.shape[-1])


def _with_fake_tensors(plan: Plan) -> tuple[dict[str, Tensor], dict[Tensor, int]]:
    """By name, a stand-in for each parameter and buffer; and each parameter's unit."""
    model = plan.units[0].module
    fakes: dict[str, Tensor] = {}
    unit_of: dict[Tensor, int] = {}
    for index, unit in enumerate(plan.units):
        for flat in (flat for flat in unit.flats if flat.form != "packed"):
            for name, parameter in flat.parameters.items():
                shape = flat.splits[parameter].shape_of(0) if flat.splits else parameter.shape
                fakes[name] = nn.Parameter(torch.empty(shape, dtype=flat.dtype), flat.trainable)
                unit_of[fakes[name]] = index
    quantised = {weight for unit in plan.units for weight in unit.packed}
    for name, weight in model.named_parameters():
        if weight in quantised:  # it saves for backward what a plain frozen weight does
            values = torch.empty(packed.shape_of(weight), dtype=plan.policy.compute_dtype)
            fakes[name] = nn.Parameter(values, requires_grad=False)
    others = {name: each for name, each in (*model.named_parameters(), *model.named_buffers()) if name not in fakes}
    return fakes | {name: torch.empty(each.shape, dtype=each.dtype) for name, each in others.items()}, unit_of


def _drop_gradient(parameter: Tensor) -> None:
    parameter.grad = None


class _Pass(nn.Module):
    """Forward and backward as one call, since a recomputation needs the stand-ins too."""

    def __init__(self, model: nn.Module, config: Config) -> None:
        super().__init__()
        self.model, self._config = model, config

    def forward(self, sample: Tensor, keywords: dict[str, Tensor]) -> None:
        with precision.autocast(self._config, sample.device):
            output = self.model(sample, **keywords)
        outputs = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        loss = next((tensor for tensor in outputs if not tensor.dim()), outputs[0]).mean()
        del output, outputs
        loss.backward()


def trace_pass(plan: Plan, config: Config, shape: tuple[int, ...], *, tokens: bool) -> tuple[MemoryTracer, PassWork]:
    """For one sample of this shape."""
    model = plan.units[0].module
    with torch_internals.fake_tensors(), _GroupedProducts():
        tensors, unit_of = _with_fake_tensors(plan)
        for parameter in (parameter for parameter in unit_of if parameter.requires_grad):
            parameter.register_post_accumulate_grad_hook(_drop_gradient)
        blocks, count = [unit.module for unit in plan.units[1:]], WorkCount()
        trace = MemoryTracer(blocks, unit_of, torch.device("cpu"))
        trace.begin()
        try:
            sample = torch.zeros(1, *shape, dtype=torch.int64 if tokens else precision.compute_dtype(config))
            keywords = {"labels": sample} if tokens and takes_labels(model) else {}
            stand_ins = {f"model.{name}": tensor for name, tensor in tensors.items()}
            with _AttentionAsOnGpus(), unpacked_samples(), count.counting(blocks):
                torch.func.functional_call(_Pass(model, config), stand_ins, (sample, keywords))
        finally:
            trace.end()
    return trace, count.work
