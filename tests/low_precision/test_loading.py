"""Loading a quantised model in shards. The oracle is `from_pretrained` in one plain process."""

import contextlib
import copy
from datetime import timedelta
from unittest import mock

import pytest
import torch

from tests.integrations.kit import STAGE_3, lora, notices, refusal, rewrite, tensors_in
from tests.low_precision.kit import (
    BITSANDBYTES,
    NF4,
    base_model,
    case_of,
    logits_of,
    packed_bytes,
    quantise,
    quiet,
    settings_of,
    train,
)
from tests.support.architectures import model_class, trained_model
from tests.support.language_models import with_lora
from tests.support.parity import Turn, assert_same_bits, assert_same_weights, sgd
from tests.support.ranks import DEVICE, after_task, start
from tests.support.transports import LATE, use_transport
from tests.zero.plan.test_memory import live_tensor_bytes
from zerofit.zero.init.zero_init import InitShards

pytestmark = quiet
LOADABLE = [*BITSANDBYTES, "torchao int8"]
CASE = case_of(NF4)
CONFIG = {"zero_optimization": STAGE_3["zero_optimization"], "gradient_clipping": 0}


def pretrained(folder, form=None, **options):
    from transformers import AutoModelForCausalLM

    options |= {"quantization_config": settings_of(form)} if form else {}
    model = AutoModelForCausalLM.from_pretrained(folder, **options).train()
    return model if model.device.type == DEVICE else model.to(DEVICE)


def published(folder, form, *, is_packed, kind="llama", **options):
    """Gives the folder, and the form that is still to be asked for."""
    torch.manual_seed(0)
    base_model(kind, **options).save_pretrained(folder / "plain")
    if not is_packed:
        return folder / "plain", form
    pretrained(folder / "plain", form).save_pretrained(folder / "packed")
    return folder / "packed", None


def adapted(model):
    """The adapter's values do not depend on how the base was loaded."""
    model = with_lora(model, ["c_attn"] if model.config.model_type == "gpt2" else ["q_proj", "down_proj"])
    torch.manual_seed(1)
    for name, weight in [(name, each) for name, each in model.named_parameters() if each.requires_grad]:
        layer = model.get_submodule(name.rpartition(".")[0])
        layer.weight = torch.nn.Parameter(torch.randn(weight.shape).to(DEVICE) / 10)
    return model


def on_meta(folder, form=None):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(folder)
    if form:
        config.quantization_config = settings_of(form)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def started(model, stage=3, **options):
    config = CONFIG | {"zero_optimization": {"stage": stage}, "communication": use_transport(LATE)}
    return start(model, config, **options)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("form", LOADABLE)
def test_a_meta_model_is_read_and_quantised_as_from_pretrained_does(two, tmp_path, form, is_packed):
    folder, form = published(tmp_path, form, is_packed=is_packed, kind="qwen2")

    def trained(stage):
        return train(started(adapted(on_meta(folder, form)), stage, optimizer=sgd, weights=folder), CASE)

    expected = train(adapted(pretrained(folder, form)), CASE, 2)
    for weights in two.run(lambda _: [trained(stage) for stage in ((1, 3) if is_packed else (3,))])[1]:
        assert_same_weights(weights, expected)


@pytest.mark.parametrize("is_packed", [False, True])
def test_so_is_gpt2_whose_weights_are_transposed(two, tmp_path, is_packed):
    folder, form = published(tmp_path, NF4, is_packed=is_packed, kind="gpt2")
    logits = two.run(lambda _: logits_of(started(adapted(on_meta(folder, form)), weights=folder)))
    torch.testing.assert_close(logits[1], logits_of(adapted(pretrained(folder, form))))


@pytest.mark.parametrize("name", ["LlavaForConditionalGeneration", "MixtralForCausalLM"])
def test_so_are_models_whose_files_are_converted_and_they_export_in_that_form(two, tmp_path, name):
    """CLIP's init code, which the adapter's first values need, also draws the weights that are quantised."""
    kind, folder = model_class(name), tmp_path / "base"
    trained_model(name).save_pretrained(folder)

    def run(_rank):
        (config := kind.config_class.from_pretrained(folder)).quantization_config = settings_of(NF4)
        with torch.device("meta"):
            model = lora(target_modules=["q_proj"])(kind(config))
        (engine := started(model, weights=folder)).export(tmp_path / "merged", merge_adapters=True)
        return logits_of(engine)

    logits = two.run(run)[1]
    for model in (
        kind.from_pretrained(folder, quantization_config=settings_of(NF4)),
        kind.from_pretrained(tmp_path / "merged"),
    ):
        torch.testing.assert_close(logits, logits_of(model.train().to(DEVICE)), atol=1e-4, rtol=0)
    assert tensors_in(tmp_path / "merged").keys() == tensors_in(folder).keys()


@pytest.mark.parametrize("form", [NF4, "8-bit", "torchao int8", "torchao nf4"])
def test_a_meta_model_may_have_its_quantised_layers_already(two, tmp_path, form):
    folder, _ = published(tmp_path, form, is_packed=False)
    logits = two.run(lambda _: logits_of(started(quantise(on_meta(folder), form), weights=folder)))
    assert_same_bits(logits[1], logits_of(quantise(pretrained(folder), form)))


def test_bad_input_is_refused_with_its_cause(two, tmp_path):
    folder, _ = published(tmp_path, NF4, is_packed=True)

    def refused(make, **options):
        (error,) = set(two.run(lambda _: refusal(started, make(), **options)))
        return error

    assert "Add an adapter or freeze them" in refused(lambda: on_meta(folder), weights=folder)
    assert "Pass `weights=`" in refused(lambda: quantise(on_meta(tmp_path / "plain"), NF4))
    assert "Pass `weights=`" in refused(lambda: on_meta(tmp_path / "plain", NF4))
    assert "other bits" in refused(lambda: quantise(on_meta(tmp_path / "plain"), "8-bit"), weights=folder)
    rewrite(
        folder, lambda state: {key: value for key, value in state.items() if "1.mlp.up_proj.weight.absmax" not in key}
    )
    assert "lacks model.layers.1.mlp.up_proj.weight.absmax" in refused(lambda: adapted(on_meta(folder)), weights=folder)


def watch_loading():
    """A list of the live bytes each time that a weight is about to be sharded, beyond those of now."""
    before, seen, add = live_tensor_bytes(), [], InitShards.add_alike

    def watched(shards, weight):
        if weight.numel() > 4000:
            seen.append(live_tensor_bytes(collect=False) - before)
        add(shards, weight)

    after_task(mock.patch.object(InitShards, "add_alike", watched))
    return seen


def test_reading_never_holds_more_than_a_share_and_a_weight(three, tmp_path):
    folder, form = published(tmp_path, NF4, is_packed=False, hidden_size=256, num_hidden_layers=4)

    def run(_rank):
        model, seen = on_meta(folder, form), watch_loading()
        started(model, weights=folder)
        return seen

    for seen in three.run(run):
        assert len(seen) == 4 * 7 and max(seen) < 0.55 * packed_bytes(pretrained(folder, form))


@pytest.mark.parametrize(
    ("form", "is_packed"),
    [(NF4, False), ("fp4, stored as bf16", True), ("8-bit", True), ("torchao int8", False), ("torchao int8", True)],
)
def test_from_pretrained_under_the_deepspeed_layer_shards_as_it_reads(aliased, tmp_path, form, is_packed):
    folder, form = published(tmp_path, form, is_packed=is_packed)
    config = CONFIG | {"train_micro_batch_size_per_gpu": 2}

    def run(_rank):
        import deepspeed
        import peft
        from transformers.integrations import HfDeepSpeedConfig

        keep, model = HfDeepSpeedConfig(config), pretrained(folder, form)
        del keep
        held = sum(weight.ds_tensor.numel() for weight in model.model.layers.parameters())
        before = logits_of(copy.deepcopy(model.to(DEVICE)))
        model = adapted(peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False))
        engine, *_ = deepspeed.initialize(model=model, config=config, optimizer=sgd)
        after_task(contextlib.ExitStack()).callback(engine.destroy)
        for step in range(CASE.steps):
            engine.backward(CASE.loss(engine, Turn(step, 0, engine.global_rank)))
            engine.step()
        trained = logits_of(engine)
        engine.destroy()
        return held, before, trained, logits_of(model)  # it keeps its weights, for the next engine

    plain = pretrained(folder, form)
    for held, before, trained, afterwards in aliased(2).run(run):
        assert held == sum(weight.numel() for weight in plain.model.layers.parameters()) // 2
        assert_same_bits(before, logits_of(plain))
        assert_same_bits(afterwards, trained)
    train(model := adapted(plain), CASE, 2)
    torch.testing.assert_close(trained, logits_of(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("form", [NF4, "torchao int8"])
def test_a_model_that_is_not_loaded_or_run_together_is_each_ranks_own_as_under_deepspeed(aliased, tmp_path, form):
    folder, form = published(tmp_path, form, is_packed=False)

    def run(rank):
        from transformers.integrations import HfDeepSpeedConfig

        said, keep = notices(), HfDeepSpeedConfig(CONFIG | {"train_micro_batch_size_per_gpu": 2})
        judge = pretrained(folder, form)
        logits = [logits_of(judge) for _ in range(1 + 2 * rank)][-1]
        torch.distributed.barrier()
        with mock.patch("zerofit.compat.quantised_loading.WAIT_FOR_THE_OTHERS", timedelta(seconds=0.2)):
            for turn in range(2):  # as main_process_first() has it
                alone = logits_of(pretrained(folder, form)) if turn == rank else None
                logits = logits if alone is None else torch.stack([logits, alone])
                torch.distributed.barrier()
        del keep
        return logits, " ".join(said)

    for logits, said in aliased(2).run(run):
        assert_same_bits(list(logits), [logits_of(pretrained(folder, form))] * 2)
        assert "runs outside an engine" in said and "did not all begin to load" in said
