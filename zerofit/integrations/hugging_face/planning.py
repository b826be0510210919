"""What the planner needs to build and run a model that it knows only by name."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from zerofit.errors import ZerofitError, summarize
from zerofit.integrations.hugging_face.plain_model import is_pretrained
from zerofit.integrations.hugging_face.quantising import change_layers, is_known
from zerofit.low_precision import bitsandbytes, packed, wrappers

_FORMS: dict[str, dict[str, Any]] = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}


def model_from_config(name: str) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config.use_cache = False
    named = (getattr(transformers, each, None) for each in config.architectures or ())
    model: nn.Module = next(filter(None, named), transformers.AutoModelForCausalLM.from_config)(config)
    return model


def quantise(model: Any, form: str | None) -> list[str]:
    """As `from_pretrained` would, for a form of the planner's or by the model's own config. Gives notes."""
    settings = getattr(getattr(model, "config", None), "quantization_config", None)
    if form:
        import transformers

        if not is_pretrained(model):
            raise ZerofitError(
                "--quantize needs a transformers model. Give another its quantised layers in its factory."
            )
        settings = transformers.BitsAndBytesConfig(**_FORMS[form])
    elif settings and not is_known(settings):
        return ["The model's quantization_config is not one of bitsandbytes or torchao, so this is for plain weights."]
    quantisers = change_layers(model, settings) if settings else {}
    for layer in model.modules():
        for weight in layer.parameters(recurse=False):
            if weight in quantisers:
                wrappers.become(weight, quantisers[weight](weight.detach()))
            elif bitsandbytes.is_still_to_quantise(weight):
                bitsandbytes.quantise_without_values(weight)
            packed.prepare(layer, weight)
    return []


def with_lora(model: nn.Module, rank: int, targets: Sequence[str]) -> nn.Module:
    try:
        import peft

        config = peft.LoraConfig(r=rank, target_modules=list(targets) or "all-linear")
        with torch.device("meta"):
            adapted: nn.Module = peft.inject_adapter_in_model(config, model)
    except (ImportError, ValueError) as error:
        raise ZerofitError(f"--lora-rank needs PEFT, and targets that the model has. {summarize(error)}") from None
    return adapted


def published_dtype(model: Any) -> Any:
    return getattr(getattr(model, "config", None), "dtype", None)


def takes_labels(model: Any) -> bool:
    """Whether it predicts tokens, and so computes its own loss."""
    return hasattr(model, "get_output_embeddings") and bool(model.get_output_embeddings())
