"""Hugging Face's mixtures, unmodified, against plain PyTorch."""

import functools

import pytest
import torch

from tests.integrations.kit import slow
from tests.support.language_models import RECOMPUTED, TILING, VOCABULARY, padded, with_lora
from tests.support.mixtures import FAMILIES, family_case
from tests.support.parity import (
    Turn,
    adamw,
    assert_matches,
    assert_same_weights,
    every_stage,
    start_case,
    train_engine,
    train_plain,
)
from tests.support.ranks import DEVICE
from tests.support.tiers import every_placement, offloading, play_a_gpu
from tests.support.transports import LATE
from zerofit.tiling import tiled


def only_to(allowed):
    """In each step, the router's choice is folded onto some of the experts."""

    def before_step(model, step):
        for module in (module for module in model.modules() if type(module).__name__.endswith("Experts")):
            if not hasattr(module, "allowed"):
                module.register_forward_pre_hook(
                    lambda own, args: (args[0], own.allowed[args[1] % len(own.allowed)], args[2])
                )
            module.allowed = torch.tensor(allowed[step], device=DEVICE)

    return before_step


def with_router_bias(case):
    def build():
        model = case.model()
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.copy_(torch.linspace(-0.2, 0.2, len(buffer)))
        return model

    return case.but(model=build)


@every_stage
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_also_in_steps_that_leave_an_expert_or_a_whole_rank_without_tokens(four, family, size, stage):
    every = list(range(8 if family in ("qwen3_moe", "deepseek_v3") else 4))
    steps = only_to([every, every[1:], every[:1], every[-1:]])
    case = with_router_bias(family_case(family, size)).but(steps=4, before_step=steps)
    assert_matches(four, case, stage, LATE)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_the_models_own_implementation_runs(two, implementation):
    case = family_case("gpt_oss", 2, experts_implementation=implementation).but(optimizer=adamw, accumulation=2)
    assert_matches(two, case, 3, LATE)


def test_the_auxiliary_loss_is_that_of_plain_pytorch(two):
    case = family_case("mixtral", 2)

    def run(rank):
        return start_case(case, 2, rank, LATE)(**padded(Turn(0, 0, rank))).aux_loss.item()

    expected = [case.build()(**padded(Turn(0, 0, rank))).aux_loss.item() for rank in range(2)]
    assert two.run(run) == pytest.approx(expected, rel=1e-6)


SETTINGS = {
    "recomputed": RECOMPUTED,
    "selective": {"activation_checkpointing": {"keep": "matmuls"}},
    "tiled": TILING,
    "tiled and recomputed": TILING | RECOMPUTED,
    "split sequences": {"sequence_parallel_size": 2},
    "all for long sequences": TILING | RECOMPUTED | {"sequence_parallel_size": 2},
    "hybrid": {"zero_optimization": {"shard_size": 2}},
    "persistent": {"zero_optimization": {"param_persistence_threshold": 200, "prefetch_units": 2}},
    "promised alike": {"communication": {"exchange_intents": False}},
}


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
@pytest.mark.parametrize("setting", SETTINGS)
def test_it_combines_with_other_settings(four, setting, family, stage):
    assert_matches(four, family_case(family, 2, SETTINGS[setting]), stage, LATE)


def test_the_scripts_own_tiles_may_differ_in_number_between_ranks_that_split_a_sequence(two):
    case = family_case("mixtral", 2, {"sequence_parallel_size": 2})

    def build():
        for layer in (model := case.model()).model.layers:
            layer.mlp.forward = functools.partial(in_tiles, layer.mlp.gate, layer.mlp.experts)
        return model

    def in_tiles(gate, experts, hidden):
        _, scores, chosen = gate(rows := hidden.flatten(0, 1))
        return tiled(experts, rows, chosen, scores, tile_size=4).view(hidden.shape)

    assert_matches(two, case.but(model=build), 2, LATE)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 3])
def test_groups_of_experts_may_lie_across_those_that_split_a_sequence(ranks_of, stage):
    def loss(model, turn):
        return model(**padded(turn)).loss + (model(**padded(turn)).loss if turn.rank == turn.step else 0)

    case = family_case("mixtral", 3, {"sequence_parallel_size": 2}, num_local_experts=6).but(loss=loss, steps=3)
    assert_matches(ranks_of(6), case, stage, LATE)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("reentrant", [True, False])
def test_the_models_own_checkpointing_matches(two, reentrant, stage):
    case = family_case("deepseek_v3", 2)

    def build():
        (model := case.model()).gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    assert_matches(two, case.but(model=build), stage, LATE)


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"], ids=["last in the block", "before shared experts"])
def test_recomputed_experts_run_twice_and_others_once(two, family):
    def run(rank):
        counts = []
        for config in ({}, RECOMPUTED):
            engine, calls = start_case(family_case(family, 2, config), 3, rank, LATE), []
            engine.module.model.layers[-1].mlp.experts.act_fn.register_forward_hook(
                lambda *_, calls=calls: calls.append(1)
            )
            engine.backward(engine(**padded(Turn(0, 0, rank))).loss)
            counts.append(len(calls))
        return counts

    assert two.run(run) == [[1, 2]] * 2


@pytest.mark.parametrize("stage", [1, 3])
def test_offloaded_activations_match(two, tmp_path, stage):
    config = {"activation_checkpointing": {"offload": {"device": "nvme", "nvme_path": str(tmp_path)}}}
    assert_matches(two, family_case("deepseek_v3", 2, config), stage, LATE)


@every_placement
def test_offloaded_experts_match(four, tmp_path, stage, state, weights):
    case = family_case("mixtral", 2, offloading(state, weights, tmp_path)).but(optimizer=adamw)

    def run(rank):
        play_a_gpu()
        return train_engine(start_case(case, stage, rank, LATE), case)

    assert_same_weights(four.run(run)[0], train_plain(case, 4))


@every_stage
@pytest.mark.parametrize("config", [{}, RECOMPUTED], ids=["plain", "recomputed"])
def test_lora_outside_the_experts_matches(two, config, stage):
    case = family_case("qwen3_moe", 2, config)
    assert_matches(two, case.but(model=lambda: with_lora(case.model(), ["q_proj", "v_proj"])), stage, LATE)


@pytest.mark.parametrize("stage", [slow(2), slow(3)])
def test_compiled_blocks_match(two, stage):
    assert_matches(two, family_case("mixtral", 2, {"compile": {"backend": "aot_eager"}}), stage, LATE)


@every_stage
def test_generate_gives_plain_tokens_though_ranks_stop_after_different_numbers(four, stage):
    case = family_case("mixtral", 2, output_router_logits=False)

    def generate(model, rank):
        length = 2 + 2 * rank
        prompt = Turn(0, 0, rank).tokens(VOCABULARY, 1, 5)
        return model.eval().generate(prompt, min_new_tokens=length, max_new_tokens=length, do_sample=False).tolist()

    assert four.run(lambda rank: generate(start_case(case, stage, rank, LATE), rank)) == [
        generate(case.build(), rank) for rank in range(4)
    ]


@pytest.mark.parametrize("precision", ["bf16", "fp16", "torch_autocast"])
def test_16_bits_end_near_the_same_run_without_expert_parallelism(two, precision):
    config = {precision: {"enabled": True, **({"initial_scale_power": 4} if precision == "fp16" else {})}}
    case = family_case("mixtral", 2, config).but(steps=1)
    cases = case, case.but(config=config)
    split, whole = (two.run(lambda rank, c=c: train_engine(start_case(c, 3, rank, LATE), c))[0] for c in cases)
    start = {name: value.cpu() for name, value in case.build().state_dict().items()}
    for name in (name for name in whole if "experts" in name):
        assert (split[name] - whole[name]).norm() < 0.2 * (whole[name] - start[name]).norm()
