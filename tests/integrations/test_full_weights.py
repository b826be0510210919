"""The iterator over full weights under the Hub's names."""

from itertools import islice

import pytest
import torch

from tests.integrations.kit import lora, refusal, slow, started, streamed, tensors_in
from tests.support.architectures import batch_for, loss_of, trained_model
from tests.support.models import TiedLanguageModel
from tests.support.parity import assert_same_bits, assert_same_weights, every_stage
from tests.support.ranks import DEVICE
from tests.support.transports import use_transport
from tests.zero.plan.test_memory import live_tensor_bytes

pytestmark = pytest.mark.filterwarnings("ignore")
LLAMA, MIXTRAL = "LlamaForCausalLM", "MixtralForCausalLM"


def on_host(weights):
    return {name: tensor.cpu() for name, tensor in weights}


def step(engine, name):
    engine.backward(loss_of(engine, batch_for(name, engine.data_parallel_rank)))
    engine.step()


def assert_streams_the_export(ranks, folder, name, config, transport="pairwise", dtype=None):
    def run(rank):
        engine = started(trained_model(name), config | {"communication": use_transport(transport)})
        step(engine, name)
        engine.export(folder, dtype=dtype)
        weights = list(streamed(engine, dtype))
        assert all(tensor.device == engine.device and tensor.is_contiguous() for _, tensor in weights)
        step(engine, name)  # which must not reach the copies
        return on_host(weights)

    for weights in ranks.run(run):
        assert_same_bits(weights, tensors_in(folder))


@every_stage
def test_every_rank_gets_what_an_export_has(two, tmp_path, stage, transport):
    assert_streams_the_export(two, tmp_path, MIXTRAL, {"zero_optimization": {"stage": stage}}, transport)


@pytest.mark.parametrize("place", ["cpu", slow("nvme"), "tensor parallel"])
def test_offloaded_and_split_weights_come_whole_and_cast(two, tmp_path, place):
    config = {"tensor_parallel": {"size": 2}}
    if place != "tensor parallel":
        tier = {"device": place} | ({"nvme_path": str(tmp_path)} if place == "nvme" else {})
        config = {"zero_optimization": {"stage": 3, "offload_param": tier, "offload_optimizer": tier}}
    config["bf16"] = {"enabled": True}
    assert_streams_the_export(two, tmp_path / "out", LLAMA, config, dtype=torch.bfloat16)


def test_any_other_module_gives_its_state_dict(two):
    def run(rank):
        engine = started(TiedLanguageModel())
        return on_host(streamed(engine)), engine.full_state_dict()

    assert_same_bits(*two.run(run)[1])


ADAPTERS = {
    "LoRA": (LLAMA, {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}),
    "DoRA": (LLAMA, {"target_modules": ["up_proj"], "use_dora": True}),
    "on experts": (MIXTRAL, {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_is_merged_into_copies_under_the_base_models_names(two, tmp_path, kind):
    name, options = ADAPTERS[kind]

    def build():
        return lora(init_lora_weights=False, **options)(trained_model(name))

    def run(rank):
        step(engine := started(build()), name)
        before, weights = engine.full_state_dict(), on_host(streamed(engine))
        assert_same_bits(engine.full_state_dict(), before)
        with engine.module.disable_adapter():
            return before, weights, on_host(streamed(engine))

    state, weights, base = two.run(run)[1]
    (plain := build()).load_state_dict(state)
    plain.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_same_weights(weights, tensors_in(tmp_path / "merged"))
    trained_model(name).save_pretrained(tmp_path / "base")
    assert_same_bits(base, tensors_in(tmp_path / "base"))


def test_an_adapter_on_a_tied_head_gives_both_weights(one):
    def run(rank):
        engine = started(lora(target_modules=["lm_head"], init_lora_weights=False)(trained_model("GemmaForCausalLM")))
        return on_host(streamed(engine))

    (weights,), embeddings = one.run(run), trained_model("GemmaForCausalLM").lm_head.weight.detach()
    assert_same_bits(weights["model.embed_tokens.weight"], embeddings)
    assert not torch.equal(weights["lm_head.weight"], embeddings)


@pytest.mark.parametrize("then", ["step", slow("barrier"), slow("iterate again")])
def test_a_rank_that_stops_early_makes_all_raise(two, then):
    def run(rank):
        engine = started(trained_model(LLAMA))
        if rank == 0:
            return list(streamed(engine))
        list(islice(streamed(engine), 3))
        {
            "step": lambda: step(engine, LLAMA),
            "barrier": torch.distributed.barrier,
            "iterate again": lambda: list(streamed(engine)),
        }[then]()

    for raised in two.attempt(run):
        assert raised.type == "RankError" and "engine.full_weights() for block 3" in raised.message


@pytest.mark.slow
def test_a_rank_that_stops_early_and_ends_its_engine_leaves_no_other_waiting(two):
    def run(rank):
        engine = started(trained_model(LLAMA))
        list(islice(streamed(engine), 3 if rank else None))
        engine.destroy()

    raised = two.attempt(run)[0]
    assert raised.type == "RankError" and "engine.full_weights() for block 3" in raised.message


def test_ranks_may_all_stop_early_and_must_agree_on_the_type(two):
    def run(rank):
        engine = started(trained_model(LLAMA))
        list(islice(streamed(engine), 3))
        step(engine, LLAMA)
        return refusal(list, streamed(engine, [torch.bfloat16, None][rank])), refusal(list, streamed(engine, "bf16"))

    for disagreement, no_type in two.run(run):
        assert "different types" in disagreement and "floating-point type" in no_type


@pytest.mark.skipif(DEVICE != "cpu", reason="counts host tensors")
@pytest.mark.usefixtures("new_ranks")
def test_one_block_is_in_memory_at_a_time(two):
    def run(rank):
        model = trained_model(MIXTRAL)
        block_bytes = sum(parameter.nbytes for parameter in model.model.layers[0].parameters())
        engine = started(model)
        before = live_tensor_bytes()
        peaks = [live_tensor_bytes() - before for name, _ in streamed(engine) if "input_layernorm" in name]
        return max(peaks) / block_bytes

    assert all(1 <= peak < 1.5 for peak in two.run(run))
