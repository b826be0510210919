"""The planner's model, which is built without weights."""

import importlib
import sys
from pathlib import Path

import torch
from torch import nn

from zerofit.errors import ZerofitError, summarize
from zerofit.integrations.hugging_face.planning import model_from_config
from zerofit.low_precision import packed
from zerofit.zero.plan.memory_plan import Plan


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


def dequantised_bytes(plan: Plan) -> int:
    """A product with a quantised weight makes a full copy of it."""
    width = (plan.policy.compute_dtype or torch.float32).itemsize
    return max((packed.shape_of(weight).numel() * width for unit in plan.units for weight in unit.packed), default=0)
