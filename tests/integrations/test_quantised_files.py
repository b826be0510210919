"""FP8 files are dequantised, and other quantised files are refused by name."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.integrations.kit import json_in, load, on_meta, refused, rewrite, saved, started
from tests.support.architectures import model_class
from tests.support.parity import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore")
LLAMA, MIXTRAL, FP8 = "LlamaForCausalLM", "MixtralForCausalLM", torch.float8_e4m3fn
WEIGHT = "model.layers.0.mlp.up_proj.weight"


def declare(folder, **quantisation):
    config = json_in(folder / "config.json") | {"quantization_config": quantisation}
    (folder / "config.json").write_text(json.dumps(config))


def quantise(weight, rows, columns):
    """The codes, the scales, and what they stand for, worked out block by block."""
    if weight.dim() == 3:
        return map(torch.stack, zip(*(quantise(expert, rows, columns) for expert in weight), strict=True))
    codes, values, scales = torch.empty_like(weight, dtype=FP8), torch.empty_like(weight), []
    for row in range(0, weight.shape[0], rows):
        scales.append([])
        for column in range(0, weight.shape[1], columns):
            block = slice(row, row + rows), slice(column, column + columns)
            scales[-1].append(scale := weight[block].abs().max() / 448)
            codes[block] = (weight[block] / scale).to(FP8)
            values[block] = codes[block].float() * scale
    return codes, torch.tensor(scales), values


def as_fp8(folder, suffix, block, reshape):
    """Gives what `from_pretrained` loads from the dequantised values."""
    plain = load_file(folder / "model.safetensors")
    stored = dict(plain)
    for key in [key for key in plain if "_proj" in key or "experts" in key]:
        stored[key], scales, plain[key] = quantise(plain[key], *block)
        stored[key + suffix] = reshape(scales)
        stored[key.rpartition(".")[0] + ".input_scale"] = torch.ones(())
    rewrite(folder, lambda _: plain)
    expected = {key: value.clone() for key, value in model_class(MIXTRAL).from_pretrained(folder).state_dict().items()}
    rewrite(folder, lambda _: stored)
    return expected


SCHEMES = {
    "blocks with a remainder": ("_scale_inv", (20, 20), lambda s: s, {"weight_block_size": [20, 20]}),
    "blocks with no config": ("_scale_inv", (8, 8), lambda s: s, None),
    "each tensor": ("_scale", (999, 999), lambda s: s.squeeze(), {}),
    "each channel": ("_scale", (1, 999), lambda s: s, {"quant_method": "compressed-tensors"}),
    "each channel, flat": ("_scale", (1, 999), lambda s: s.squeeze(-1), {"quant_method": "fbgemm_fp8"}),
}


@pytest.mark.parametrize("experts", ["apart", "fused"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_fp8_weights_are_multiplied_by_their_scales(one, tmp_path, scheme, experts):
    *arguments, config = SCHEMES[scheme]
    saved(MIXTRAL, tmp_path, save_original_format=experts == "apart")
    expected = as_fp8(tmp_path, *arguments)
    if config is not None:
        declare(tmp_path, **{"quant_method": "fp8"} | config)
    state, said = load(one, MIXTRAL, tmp_path)
    assert_same_bits(state, expected)
    assert not said


def test_the_export_of_dequantised_weights_does_not_say_that_it_is_quantised(one, tmp_path):
    saved(MIXTRAL, tmp_path)
    expected = as_fp8(tmp_path, "_scale_inv", (8, 8), lambda scales: scales)
    declare(tmp_path, quant_method="fp8", weight_block_size=[8, 8])
    one.run(lambda rank: started(on_meta(model_class(MIXTRAL), tmp_path), weights=tmp_path).export(tmp_path / "out"))
    assert "quantization_config" not in json_in(tmp_path / "out/config.json")
    assert_same_bits(dict(model_class(MIXTRAL).from_pretrained(tmp_path / "out").state_dict()), expected)


def codes(dtype, *shape):
    return torch.ones(shape or (48, 32)).to(dtype)


REFUSED = {
    "GPTQ": ("gptq", {"qweight": codes(torch.int32, 4, 48), "scales": torch.ones(1, 48)}, "with gptq"),
    "AWQ, no config": (None, {"qweight": codes(torch.int32, 32, 6)}, "with GPTQ or AWQ"),
    "4 bits": (None, {"weight": codes(torch.uint8, 768, 1), "weight.absmax": torch.ones(24)}, "with bitsandbytes"),
    "8 bits": (None, {"weight": codes(torch.int8), "SCB": torch.ones(48)}, "with bitsandbytes"),
    "MXFP4": (None, {"weight_blocks": codes(torch.uint8, 48, 1, 16)}, "with MXFP4"),
    "int8": ("compressed-tensors", {"weight": codes(torch.int8), "weight_scale": torch.ones(1)}, "compressed-tensors"),
    "int8, no config": (None, {"weight": codes(torch.int8)}, "is of type torch.int8"),
    "unknown": ("novel", {"weight": codes(torch.float32), "rotation": torch.ones(3)}, "with novel"),
    "scale of a wide weight": (None, {"weight": codes(torch.float32), "weight_scale": torch.ones(1)}, "weight_scale"),
    "FP8, no scale": ("fp8", {"weight": codes(FP8)}, "lacks its scale"),
    "FP8, unknown scale": (None, {"weight": codes(FP8), "w_scale": torch.ones(1)}, "up_proj.w_scale"),
    "FP8, zero point": (
        "fp8",
        {"weight": codes(FP8), "weight_scale": torch.ones(1), "weight_zero_point": torch.ones(1)},
        "weight_zero_point",
    ),
    "FP8, unclear blocks": (None, {"weight": codes(FP8), "weight_scale_inv": torch.ones(2, 2)}, "weight_block_size"),
    "MXFP8": ("mxfp8", {"weight": codes(FP8), "weight_scale_inv": codes(torch.uint8, 48, 1)}, "with mxfp8"),
}


def test_any_other_form_is_refused_by_name(one, tmp_path):
    for form, (method, tensors, message) in REFUSED.items():
        saved(LLAMA, folder := tmp_path / form)
        layer = {WEIGHT.removesuffix("weight") + key: value for key, value in tensors.items()}
        rewrite(folder, lambda state, layer=layer: {k: v for k, v in state.items() if k != WEIGHT} | layer)
        if method:
            declare(folder, quant_method=method)
        assert message in refused(one, LLAMA, folder).replace(str(folder), ""), form


def test_plain_weights_load_whatever_their_config_says(one, tmp_path):
    expected = saved(LLAMA, tmp_path)
    declare(tmp_path, quant_method="gptq")
    rewrite(tmp_path, lambda state: state | {"draft_head.weight": torch.ones(3)})
    assert_same_bits(load(one, LLAMA, tmp_path)[0], expected)
