"""Which of a meta model's weights are to be quantised, and how. transformers' own quantizer chooses the layers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zerofit.errors import ZerofitError, summarize
from zerofit.instances import is_instance
from zerofit.integrations.hugging_face.plain_model import PlainModel, pretrained_models, unwrapped
from zerofit.low_precision import bitsandbytes, packed, wrappers

Quantiser = Callable[[Tensor], Tensor]
"""From a weight's values on their device, as an unquantised file has them."""

METHODS = ("bitsandbytes", "torchao")


def asked_for(model: Any) -> Any:
    """The `quantization_config` that the script has set. One that came with a config.json is a dict, and describes
    that folder's weights."""
    settings = getattr(model.config, "quantization_config", None)
    return None if isinstance(settings, dict) else settings


def is_known(settings: Any) -> bool:
    method = settings.get("quant_method") if isinstance(settings, dict) else getattr(settings, "quant_method", None)
    return method in METHODS


def change_layers(model: Any, settings: Any) -> dict[Tensor, Quantiser]:
    """As `from_pretrained` does before it reads, also under PEFT's layers. The weights keep their identity and their
    shapes, and are frozen. It gives those whose class does not say how to quantise them."""
    from transformers.quantizers import AutoHfQuantizer

    if not is_known(settings):
        raise ZerofitError(
            f"The model's quantization_config is a {type(settings).__name__}. A model on the meta device can be "
            "quantised with BitsAndBytesConfig or TorchAoConfig. Use one of those, or from_pretrained."
        )
    plain = PlainModel(model)
    try:
        quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=False)
        quantizer.validate_environment()
        quantizer.preprocess_model(plain.skeleton, device_map=None)
    except Exception as error:
        raise ZerofitError(f"transformers cannot use the model's quantization_config. {summarize(error)}") from None
    quantisers: dict[Tensor, Quantiser] = {}
    new_layers: dict[nn.Module, nn.Module] = {}
    for name, weight in plain.tensors.items():
        if isinstance(weight, nn.Parameter) and quantizer.param_needs_quantization(plain.skeleton, name):
            path = name.rpartition(".")[0]
            weight.requires_grad_(False)
            if not bitsandbytes.is_linear(new := plain.skeleton.get_submodule(path)):
                quantisers[weight] = _torchao_quantiser(quantizer.quantization_config)
            elif not bitsandbytes.is_linear(old := unwrapped(model.get_submodule(path))):
                new_layers.setdefault(old, new)
    _put_in_place(model, new_layers)
    model.is_quantized, model.quantization_method = True, plain.skeleton.quantization_method
    model.hf_quantizer = quantizer
    quantizer.postprocess_model(model)
    return quantisers


def _put_in_place(model: nn.Module, new_layers: dict[Any, Any]) -> None:
    """Each takes the place and the parameters of the layer that is its key."""
    for old, new in new_layers.items():
        weight, new.weight.data = old.weight, torch.empty_like(new.weight, dtype=old.weight.dtype)
        wrappers.become(weight, new.weight)
        new.weight, new.bias, new.training = weight, old.bias, old.training
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if child in new_layers:
                setattr(parent, name, new_layers[child])


def _torchao_quantiser(settings: Any) -> Quantiser:
    from torchao.quantization import FqnToConfig, quantize_

    if isinstance(settings.quant_type, FqnToConfig) or settings.include_input_output_embeddings:
        raise ZerofitError(
            "A model on the meta device can have one torchao config for all its linear layers, and none for its "
            "embeddings. Load this one with from_pretrained."
        )

    def quantise(values: Tensor) -> Tensor:
        layer = nn.Linear(1, 1, bias=False, device="meta")
        layer.out_features, layer.in_features = values.shape
        layer.weight = nn.Parameter(values, requires_grad=False)
        quantize_(layer, settings.quant_type)
        return layer.weight

    return quantise


def quantisers_of(model: nn.Module, stored_settings: Any, *, file_is_packed: bool) -> dict[Tensor, Quantiser]:
    """Gives the model its quantised layers. Their weights get the shapes that the file has."""
    quantisers: dict[Tensor, Quantiser] = {}
    for each in dict.fromkeys(pretrained_models(model)):
        has_its_layers = any(packed.parts_of(weight) and not weight.is_meta for weight in each.parameters())
        if (settings := stored_settings or asked_for(each)) and not has_its_layers:
            quantisers |= change_layers(each, settings)
    for layer in model.modules():
        for weight in layer.parameters(recurse=False):
            if packed.is_still_to_quantise(weight):
                is_transposed = is_conv1d(layer) and not file_is_packed
                quantisers[weight] = functools.partial(_like, weight, is_transposed)
                if is_transposed:
                    weight.data = weight.data.t()
    return quantisers


def is_conv1d(layer: nn.Module) -> bool:
    """Whether it has taken the place of GPT-2's kind of linear layer, whose weight is transposed."""
    kind = getattr(layer, "source_cls", None)
    return kind is not None and is_instance(object.__new__(kind), "transformers.pytorch_utils", "Conv1D")


def _like(weight: Tensor, is_transposed: bool, values: Tensor) -> Tensor:
    return packed.quantise_like(weight, values.t() if is_transposed else values)
