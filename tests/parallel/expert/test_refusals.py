"""What expert parallelism refuses, and the sections that ask for nothing."""

import pytest
import torch
from torch import nn

from tests.integrations.kit import refusal
from tests.support.language_models import language_model, with_lora
from tests.support.mixtures import FAMILIES, Mixture, experts_on, mixture_case
from tests.support.parity import Turn, squares, start_case
from tests.support.transports import LATE
from zerofit import ConfigError
from zerofit.config import load_config
from zerofit.engine.build.expert_parallel import plan_experts
from zerofit.optim.kinds import reach_of

NAMED = {"expert_parallel": {"size": 2, "modules": "blocks.*.experts"}}


def why_not(model, config, ranks=4, optimizer=None):
    reaches = {optimizer: reach_of(optimizer)} if optimizer else {}
    return refusal(plan_experts, model, load_config(config), reaches, ranks, 0)


def mixtral(experts=4):
    return language_model("mixtral", **FAMILIES["mixtral"] | {"num_local_experts": experts})


@pytest.mark.parametrize(
    ("experts", "ranks", "size", "expected"),
    [
        (
            6,
            4,
            4,
            "does not divide the 6 experts of model.layers.0.mlp.experts. For this model on 4 ranks, use one of 1, 2.",
        ),
        (12, 8, 3, "does not divide the 8 ranks. For this model on 8 ranks, use one of 1, 2, 4."),
        (8, 2, 4, "does not divide the 2 ranks. For this model on 2 ranks, use one of 1, 2."),
    ],
)
def test_a_size_that_does_not_divide_is_refused_with_those_that_do(experts, ranks, size, expected):
    assert why_not(mixtral(experts), experts_on(size), ranks).endswith(expected)


def test_a_group_must_lie_inside_the_ranks_that_shard():
    with pytest.raises(ConfigError, match=r"the 2 ranks of zero_optimization.shard_size. Use one of 1, 2\."):
        load_config(experts_on(4, zero_optimization={"shard_size": 2})).mesh_shape(4, None)


def test_a_model_without_experts_is_refused_and_keeps_its_weights(two):
    def run(rank):
        model = language_model()
        before = {name: value.clone() for name, value in model.state_dict().items()}
        message = refusal(start_case, mixture_case(2, experts_on(2), model=lambda: model), 3, rank, LATE)
        torch.testing.assert_close(
            {name: value.cpu() for name, value in model.state_dict().items()}, {k: v.cpu() for k, v in before.items()}
        )
        return message

    assert all("no experts in LlamaForCausalLM, so only a size of 1" in message for message in two.run(run))


@pytest.mark.parametrize(
    ("pattern", "expected"), [("experts", "matches no module"), ("blocks.*.mix", "blocks.0.mix (Linear). It needs")]
)
def test_a_wrong_pattern_is_named(pattern, expected):
    assert expected in why_not(Mixture(), {"expert_parallel": {"size": 2, "modules": [pattern]}})


def test_experts_that_cannot_be_split_are_named():
    adapted = with_lora(mixtral(), [], target_parameters=["mlp.experts.down_proj"])
    assert "Put LoRA on layers outside the experts" in why_not(adapted, experts_on(2))
    (model := Mixture()).blocks[1].experts.up = nn.Parameter(torch.zeros(4, 7, 5, dtype=torch.int8), False)
    assert "blocks.1.experts (Experts). Its weights are quantised" in why_not(model, NAMED)
    (model := Mixture()).blocks[2].experts.register_buffer("scales", torch.ones(4))
    assert "a buffer with an entry for each expert" in why_not(model, NAMED)


def test_an_optimizer_that_needs_all_experts_at_once_is_refused():
    model = Mixture()
    assert "Adafactor needs all of blocks.0.experts.up" in why_not(
        model, NAMED, 4, torch.optim.Adafactor(model.parameters())
    )


def test_dropout_in_the_experts_is_refused_at_the_first_call(two):
    def with_dropout():
        (model := Mixture()).blocks[0].experts.norm = nn.Dropout()
        return model

    results = two.attempt(
        lambda rank: squares(start_case(mixture_case(2, model=with_dropout), 1, rank, LATE), Turn(0, 0, rank))
    )
    assert all("draws random numbers" in each.message for each in results)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"tensor_parallel": {"size": 2}}, "cannot go with tensor_parallel"),
        ({"zero_optimization": {"stage": 3, "zero_quantized_gradients": True}}, "zero_quantized_gradients"),
        ({"train_batch_size": 8, "train_micro_batch_size_per_gpu": "auto"}, 'micro-batch size of "auto"'),
        ({"expert_parallel": {"modules": ["a"]}}, "expert_parallel.size"),
        ({"expert_parallel": {"size": 2, "autoep_size": 2}}, "another name"),
        ({"expert_parallel": {"autoep_size": 2, "load_balance_coeff": 0.1}}, "own auxiliary loss"),
        ({"expert_parallel": {"size": 1.5}}, "expert_parallel.size"),
        ({"expert_parallel": 4}, "expert_parallel"),
    ],
)
def test_a_config_that_cannot_work_is_refused(more, expected):
    assert expected in refusal(load_config, experts_on(2) | more)


@pytest.mark.parametrize(
    "section",
    [None, False, 0, {}, {"autoep_size": 1}, {"size": 0}, {"enabled": False, "autoep_size": 8, "a_newer_key": "x"}],
)
def test_a_section_that_is_off_asks_for_nothing(section):
    assert load_config({"expert_parallel": section}).expert_parallel.size == 1


def test_deepspeeds_section_works_and_its_idle_keys_are_named():
    section = {"enabled": True, "autoep_size": 4, "preset_model": "mixtral", "route_scale": 2.5, "top_k": "auto"}
    config = load_config({"expert_parallel": section})
    notices = "\n".join(config.notices())
    assert config.expert_parallel.size == 4
    assert "route_scale is not used. The model's own router" in notices and "preset_model" in notices
    off = load_config({"expert_parallel": section | {"enabled": False}})
    assert "not enabled:\n  expert_parallel: autoep_size" in off.notices()[0]
