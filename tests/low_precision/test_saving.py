"""Checkpoints and exports of a quantised model, opened by the real transformers and PEFT."""

import tarfile
from pathlib import Path

import pytest
import torch

from tests.integrations.kit import export_with_command, json_in, refusal, tensors_in
from tests.low_precision.kit import NF4, case_of, every_form, logits_of, quiet, train
from tests.low_precision.test_loading import LOADABLE, adapted, on_meta, pretrained, published, started
from tests.support.language_models import with_lora
from tests.support.parity import adamw, assert_same_bits, assert_same_weights, sgd, start_case
from tests.support.ranks import DEVICE
from tests.support.tiers import offloading
from tests.support.transports import LATE
from zerofit.low_precision import packed

pytestmark = quiet
CASE = case_of(NF4)


@every_form
def test_a_run_resumes_on_another_number_of_ranks_whatever_base_it_starts_from(two, three, tmp_path, form):
    case = case_of(form).but(optimizer=adamw)

    def save(rank):
        train(engine := start_case(case, 3, rank, LATE), case)
        engine.save_checkpoint(tmp_path)
        return engine.full_tensor(next(p for p in engine.parameters() if p.requires_grad), "exp_avg"), logits_of(engine)

    def load(rank):
        engine = start_case(case.but(config=offloading("none", "nvme", tmp_path)), 3, rank + 7, LATE)
        engine.load_checkpoint(tmp_path)
        return engine.full_tensor(next(p for p in engine.parameters() if p.requires_grad), "exp_avg"), logits_of(engine)

    saved = two.run(save)[0]
    assert_same_bits(three.run(load)[2], saved)


@pytest.mark.parametrize("form", [NF4, "torchao int8"])
def test_without_the_frozen_weights_it_is_small_and_knows_its_base(two, three, tmp_path, form):
    case = case_of(form, hidden_size=256)

    def save(rank):
        train(engine := start_case(case, 3, rank, LATE), case)
        engine.save_checkpoint(tmp_path, "small", exclude_frozen_parameters=True)
        return logits_of(engine)

    def load(rank):
        other = refusal((stranger := start_case(case, 3, rank + 1, LATE)).load_checkpoint, tmp_path)
        with stranger.module.disable_adapter():  # a load that is not strict leaves its base as it is
            before = logits_of(stranger)
            stranger.load_checkpoint(tmp_path, load_module_strict=False, load_module_only=True)
            assert_same_bits(logits_of(stranger), before)
        (engine := start_case(case, 2, rank, LATE)).load_checkpoint(tmp_path)
        return other, logits_of(engine)

    saved, (error, loaded) = two.run(save)[0], three.run(load)[1]
    assert_same_bits(loaded, saved)
    assert "this model's are not the same" in error
    assert not [key for key in json_in(tmp_path / "small/manifest.json")["tensors"] if "base_layer" in key]


@pytest.mark.parametrize("form", [NF4, "8-bit"])
def test_a_released_checkpoint_whose_scales_were_not_sharded_still_loads(two, tmp_path, form):
    """That release trained each for a step on one rank, and saved it with its logits. Never rewrite them."""
    with tarfile.open(Path(__file__).with_name("release-8e159ff.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    folder, case = tmp_path / form.partition(",")[0], case_of(form, num_hidden_layers=1, intermediate_size=64)

    def load(rank):
        (engine := start_case(case, 3, rank + 7, LATE)).load_checkpoint(folder)
        return logits_of(engine)

    torch.testing.assert_close(two.run(load)[1], torch.load(folder / "logits.pt"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("form", [NF4, "fp4, stored as bf16", "8-bit"])
def test_an_export_stays_quantised_in_any_type_and_from_pretrained_opens_it(two, tmp_path, form):
    folder, _ = published(tmp_path, form, is_packed=False)

    def export(_rank):
        engine = started(on_meta(folder, form), weights=folder)
        engine.export(tmp_path / "live", dtype=torch.float16)
        engine.export(tmp_path / "as it is")
        engine.save_checkpoint(tmp_path / "run")

    two.run(export)
    export_with_command(tmp_path / "run", tmp_path / "later", "--dtype", "fp16")
    pretrained(folder, form).save_pretrained(tmp_path / "expected")
    live, later, expected = (
        {key: value.view(-1).view(torch.uint8) for key, value in tensors_in(tmp_path / name).items() if "_proj" in key}
        for name in ("live", "later", "expected")
    )
    assert_same_bits([live, later], [expected, expected])
    assert_same_bits(logits_of(pretrained(tmp_path / "as it is")), logits_of(pretrained(folder, form)))


def dequantised(folder, form):
    """The plain model with a quantised one's values, by the libraries' own functions."""
    from peft.utils.integrations import dequantize_module_weight

    quantised, plain = pretrained(folder, form), pretrained(folder.with_name("plain"))
    for name, layer in quantised.named_modules():
        if isinstance(layer, torch.nn.Linear) and type(layer.weight) is not torch.nn.Parameter:
            values, target = dequantize_module_weight(layer).float(), plain.get_submodule(name)
            target.weight.data = values if isinstance(target, torch.nn.Linear) else values.t()
    return plain.to(DEVICE)


EXPORTED = [*((form, False, "llama") for form in LOADABLE), (NF4, True, "llama"), (NF4, False, "gpt2")]


@pytest.mark.parametrize("through", ["from_pretrained", "weights"])
@pytest.mark.parametrize(("form", "is_packed", "kind"), EXPORTED)
def test_peft_loads_the_adapter_and_the_merged_model_is_the_one_that_peft_makes(
    two, tmp_path, form, is_packed, kind, through
):
    from peft import PeftModel

    folder, form = published(tmp_path, form, is_packed=is_packed, kind=kind)

    def export(_rank):
        if through == "weights":
            engine = started(adapted(on_meta(folder, form)), optimizer=sgd, weights=folder)
        else:
            engine = started(adapted(pretrained(folder, form)), optimizer=sgd)
        train(engine, CASE)
        engine.export(tmp_path / "adapter", exclude_frozen_parameters=True)
        engine.export(tmp_path / "merged", merge_adapters=True)
        engine.export(tmp_path / "16 bits", dtype=torch.bfloat16, merge_adapters=True)
        return logits_of(engine), dict(engine.full_weights())

    logits, streamed = two.run(export)[1]
    loaded = PeftModel.from_pretrained(pretrained(folder, form), tmp_path / "adapter").train()
    torch.testing.assert_close(logits_of(loaded), logits)
    expected = PeftModel.from_pretrained(dequantised(folder, form), tmp_path / "adapter").merge_and_unload()
    merged = pretrained(tmp_path / "merged")
    assert not packed.parts_of(next(merged.parameters())) and not hasattr(merged.config, "quantization_config")
    assert_same_weights(merged.to(DEVICE).state_dict(), expected.state_dict())
    assert_same_bits({key: value.cpu() for key, value in streamed.items()}, tensors_in(tmp_path / "merged"))
    assert_same_bits(tensors_in(tmp_path / "16 bits"), {key: value.cpu().bfloat16() for key, value in streamed.items()})
    assert json_in(tmp_path / "16 bits/config.json")["dtype"] == "bfloat16"


def with_adapter(model, kind=None, **options):
    import peft

    if kind:
        return peft.get_peft_model(model, getattr(peft, kind)(target_modules=["v_proj"], **options))
    return with_lora(model, **{"targets": ["v_proj"]} | options)


ADAPTERS = [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"targets": ["lm_head"]}]
ADAPTERS += [{"kind": "OFTConfig", "oft_block_size": 8}, {"kind": "IA3Config", "feedforward_modules": []}]


@pytest.mark.parametrize("options", ADAPTERS)
@pytest.mark.parametrize("form", [None, NF4])
def test_a_merged_model_computes_what_the_adapted_one_does(two, tmp_path, form, options):
    folder, _ = published(tmp_path, form, is_packed=False, tie_word_embeddings=True)

    def export(_rank):
        engine = started(with_adapter(pretrained(folder, form), **options), optimizer=sgd)
        train(engine, CASE)
        engine.export(tmp_path / "merged", merge_adapters=True)
        error = refusal(engine.export, tmp_path / "no", merge_adapters=True, exclude_frozen_parameters=True)
        return logits_of(engine), error

    logits, error = two.run(export)[1]
    torch.testing.assert_close(logits_of(pretrained(tmp_path / "merged").to(DEVICE)), logits, atol=1e-4, rtol=0)
    assert "Leave exclude_frozen_parameters out" in error and not (tmp_path / "no").exists()
