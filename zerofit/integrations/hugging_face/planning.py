"""What the planner needs to build and run a model that it knows only by name."""

import sys
from collections.abc import Sequence
from pathlib import Path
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


def prepare_for_fake_tensors(model: nn.Module) -> None:
    """For good. Those are on the CPU, where a GPU's kernels cannot take them, and are not sharded."""
    if integration := sys.modules.get("transformers.integrations.deepspeed"):
        integration.unset_hf_deepspeed_config()
    for module in model.modules():
        if hasattr(type(module), "kernel_layer_name"):
            vars(module).pop("forward", None)
        config: Any = vars(module).get("config")
        if "flash" in str(getattr(config, "_attn_implementation", "")):
            config._attn_implementation = "sdpa"


def sees_images(model: Any) -> bool:
    return takes_labels(model) and hasattr(getattr(model, "config", None), "vision_config")


def with_images(name: str, sizes: Sequence[tuple[int, ...]]) -> dict[str, Any]:
    """The arguments for a sample of nothing but images, from the model's own processor."""
    try:
        import PIL.Image
        import transformers

        processor = transformers.AutoProcessor.from_pretrained(Path(name).parent if Path(name).is_file() else name)
        images = [PIL.Image.new("RGB", (width, height)) for width, height in sizes]
        made = processor(text=[processor.image_token * len(images)], images=[images], return_tensors="pt")
    except Exception as error:
        raise ZerofitError(
            f"--images needs Pillow, and the model's processor beside its config. {summarize(error)}"
        ) from None
    return {key: value for key, value in made.items() if key != "attention_mask"}


def published_dtype(model: Any) -> Any:
    return getattr(getattr(model, "config", None), "dtype", None)


def takes_labels(model: Any) -> bool:
    """Whether it predicts tokens, and so computes its own loss."""
    return hasattr(model, "get_output_embeddings") and bool(model.get_output_embeddings())
