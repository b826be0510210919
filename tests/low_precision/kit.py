"""Tiny language models, quantised by the real bitsandbytes and torchao, with LoRA on top."""

import functools

import pytest
import torch
from torch import nn

from tests.support.language_models import language_model, padded, with_lora
from tests.support.parity import Case, Turn, start_case
from tests.support.ranks import DEVICE
from zerofit.engine.engine import insides_of
from zerofit.low_precision import packed

SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3}
NF4 = "nf4, double"
BITSANDBYTES = {
    NF4: {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4, stored as bf16": {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.bfloat16},
    "8-bit": {"load_in_8bit": True},
}
FORMS = [*BITSANDBYTES, "torchao int8", "torchao nf4"]
every_form = pytest.mark.parametrize("form", FORMS)
quiet = pytest.mark.filterwarnings("ignore")


def settings_of(form):
    """For `from_pretrained`."""
    import transformers

    if form in BITSANDBYTES:
        return transformers.BitsAndBytesConfig(**BITSANDBYTES[form])
    from torchao.quantization import Int8WeightOnlyConfig

    return transformers.TorchAoConfig(Int8WeightOnlyConfig())


def base_model(kind="llama", **options):
    return language_model(kind, **(SHAPE if kind != "gpt2" else {"n_embd": 64}) | options)


def quantise(model, form):
    """In place, and not through transformers' loader. On the meta device it only changes the classes."""
    import bitsandbytes
    from torchao.quantization import Int8WeightOnlyConfig, quantize_, to_nf4

    for name, layer in list(model.model.named_modules()):
        if type(layer) is not nn.Linear:
            continue
        values, sizes = layer.weight.detach(), (layer.in_features, layer.out_features, layer.bias is not None)
        if form == "torchao nf4":
            layer.weight = nn.Parameter(to_nf4(values, 64, 16), requires_grad=False)
            continue
        if form == "torchao int8":
            quantize_(layer, Int8WeightOnlyConfig())
            continue
        if form == "8-bit":
            new = bitsandbytes.nn.Linear8bitLt(*sizes, has_fp16_weights=False, threshold=6.0, device="meta")
            new.weight = bitsandbytes.nn.Int8Params(values, requires_grad=False)
        else:
            settings = settings_of(form)
            options = {
                "compress_statistics": settings.bnb_4bit_use_double_quant,
                "quant_type": settings.bnb_4bit_quant_type,
                "quant_storage": settings.bnb_4bit_quant_storage,
            }
            new = bitsandbytes.nn.Linear4bit(*sizes, torch.float32, **options, device="meta")
            new.weight = bitsandbytes.nn.Params4bit(values, module=new, **options)
        new.bias = layer.bias
        model.model.set_submodule(name, new if values.is_meta else new.to(DEVICE))
        setattr(model, "is_loaded_in_8bit" if form == "8-bit" else "is_loaded_in_4bit", True)  # PEFT asks
    return model


def qlora(form, kind="llama", **options):
    return with_lora(quantise(base_model(kind, **options), form), ["q_proj", "v_proj", "down_proj"])


def loss_of(model, turn):
    return model(**padded(turn)).loss


def case_of(form, config=None, **options):
    return Case(functools.partial(qlora, form, **options), loss_of, steps=2, config=config or {})


def train(model, case, ranks=1, steps=None):
    """An engine, or a plain model that plays so many ranks. Gives the trained weights."""
    optimizer = None if hasattr(model, "full_state_dict") else case.optimizer(trained_of(model).values())
    for step in steps or range(case.steps):
        if optimizer is None:
            model.backward(case.loss(model, Turn(step, 0, model.data_parallel_rank)))
            model.step()
            continue
        for rank in range(ranks):
            (case.loss(model, Turn(step, 0, rank)) / ranks).backward()
        optimizer.step()
        optimizer.zero_grad()
    if optimizer is None:
        return {name: model.full_tensor(name).cpu() for name in trained_of(model.module)}
    return {name: weight.detach().cpu() for name, weight in trained_of(model).items()}


def trained_of(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def train_on(ranks, case, stage, transport):
    return ranks.run(lambda rank: train(start_case(case, stage, rank, transport), case))[-1]


def logits_of(model):
    with torch.no_grad():
        return model(input_ids=Turn(9, 0, 0).tokens(61, 2, 7)).logits.cpu()


def packed_bytes(model):
    """Of a model that is in no engine."""
    return sum(part.nbytes for weight in model.parameters() for part in packed.parts_of(weight).values())


def unsharded_units(engine):
    return insides_of(engine).model.triggers.unsharder.unsharded()
