"""What a pipeline must know of transformers' models. It is the `ModelLibrary` of parallel/pipeline/plan.py."""

import sys
from typing import Any

from torch import Tensor, nn

from zerofit.errors import ConfigError
from zerofit.instances import is_instance
from zerofit.integrations.hugging_face.pretrained import is_cache as is_cache


def share_in_use(model: nn.Module, weight: Tensor) -> float:
    chosen = getattr(getattr(model, "config", None), "num_experts_per_tok", None)
    return min(chosen / weight.shape[0], 1) if isinstance(chosen, int) and weight.dim() == 3 else 1


def _collector() -> Any:
    return getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)


def check_can_collect(model: nn.Module, source: str) -> None:
    if hasattr(getattr(model, "config", None), "output_router_logits") and _collector() is None:
        raise ConfigError(
            f"{source}: with this version of transformers, a pipeline cannot bring the routers' logits to the last "
            "stage for the auxiliary loss. Use transformers 5.27, or remove the `pipeline` section."
        )


def collected_outputs() -> dict[str, list[Any]]:
    """Hooks fill them, as with the routers' logits, of which the last stage makes the auxiliary loss."""
    collected = (_collector() and _collector().get()) or {}
    return {key: values for key, values in collected.items() if isinstance(values, list)}


def is_transposed_linear(module: nn.Module) -> bool:
    return is_instance(module, "transformers.pytorch_utils", "Conv1D")
