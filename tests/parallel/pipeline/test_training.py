"""A pipeline ends with plain PyTorch's weights, alone and with the other dimensions."""

import functools

import pytest
import torch
import torch.nn.functional as F

from tests.support.language_models import RECOMPUTED, TILING, language_model, packed, padded, with_lora
from tests.support.mixtures import family_case
from tests.support.models import VOCABULARY, TiedLanguageModel, next_token_loss
from tests.support.parity import (
    Case,
    Turn,
    adamw,
    assert_matches,
    assert_same_weights,
    every_stage,
    start_case,
    train_engine,
    train_plain,
    train_sharded,
)
from tests.support.pipelines import every_schedule, model_case, staged, unstaged
from tests.support.sampling import needs, slow
from tests.support.tiers import every_placement, offloading, play_a_gpu
from tests.support.transports import LATE, TRANSPORTS

TIED = Case(TiedLanguageModel, next_token_loss)
TENSOR = {"tensor_parallel": {"size": 2}}


@every_schedule
@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "vit"])
@pytest.mark.parametrize("stage", [1, 3])
def test_a_model_matches_under_each_schedule(four, kind, stages, schedule, stage):
    assert_matches(four, staged(model_case(kind), stages, schedule), stage, LATE)


@every_stage
@every_schedule
@pytest.mark.parametrize("transport", TRANSPORTS[:2])
def test_each_zero_stage_matches(four, stage, schedule, transport):
    assert_matches(four, staged(Case(optimizer=adamw), 2, schedule), stage, transport)


@every_stage
@pytest.mark.parametrize(
    ("size", "stages", "shard"),
    [(3, 3, None), (4, 2, None), (4, 2, 1), pytest.param(6, 2, None, marks=pytest.mark.slow)],
)
def test_a_tied_weight_gets_both_gradients(ranks_of, size, stages, shard, stage):
    case = staged(TIED, stages, config={"zero_optimization": {"shard_size": shard}})
    assert_matches(ranks_of(size), case, stage, LATE)


THREE_WAYS = {
    "tensor": (2, TENSOR),
    "sequence": (2, {"sequence_parallel_size": 2}),
    "hybrid": (2, {"zero_optimization": {"shard_size": 2}}),
    "tensor and sequence": (2, TENSOR | {"sequence_parallel_size": 2}),
    "four stages": (4, {}),
    "four stages and tensor": (4, TENSOR),
}
_PLANS = {
    "gpt2": {"transformer.wte": "embedding_rowwise", "lm_head": "colwise_gather_output"},
    "vit": {"blocks.*.linear1": "colwise", "blocks.*.linear2": "rowwise"},
}


@pytest.mark.slow
@every_schedule
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize(
    ("kind", "mesh"),
    [(kind, mesh) for kind in ("llama", "gpt2", "vit") for mesh in THREE_WAYS if kind != "vit" or "seq" not in mesh],
)
def test_meshes_of_eight_ranks_match(ranks_of, kind, mesh, stage, schedule):
    stages, config = THREE_WAYS[mesh]
    if "tensor_parallel" in config and kind in _PLANS:
        config = config | {"tensor_parallel": {"size": 2, "plan": _PLANS[kind]}}
    assert_matches(ranks_of(8), staged(model_case(kind), stages, schedule, config), stage, LATE)


FEATURES = {
    "tensor": TENSOR,
    "tensor, with the sequence split between blocks": {"tensor_parallel": {"size": 2, "sequence_parallel": True}},
    "sequence": {"sequence_parallel_size": 2},
    "recomputation": RECOMPUTED,
    "selective recomputation": {"activation_checkpointing": {"enabled": True, "keep": "matmuls"}},
    "offloaded activations": {"activation_checkpointing": {"enabled": True, "offload": {"device": "cpu"}}},
    "tiling": TILING,
    "all for long sequences": TILING | RECOMPUTED | {"sequence_parallel_size": 2},
    "unsharded units": {"zero_optimization": {"unsharded_units": 8}},
    "persistent parameters": {"zero_optimization": {"stage3_param_persistence_threshold": 100}},
}


@pytest.mark.parametrize("stage", [*slow(1), 3])
@pytest.mark.parametrize("schedule", [*slow("1f1b", "interleaved"), "zero_bubble"])
@pytest.mark.parametrize("tied", [*slow(False), True])
@pytest.mark.parametrize("feature", FEATURES)
def test_it_combines_with(four, feature, tied, schedule, stage):
    case = staged(model_case("llama", 4, tie_word_embeddings=tied), 2, schedule, FEATURES[feature])
    expected = train_plain(case, 1 if {"tensor_parallel", "sequence_parallel_size"} & {*case.config} else 2)

    def run(rank):
        play_a_gpu()
        return train_engine(start_case(case, stage, rank, LATE), case)

    assert_same_weights(four.run(run)[-1], expected)


@every_schedule
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("experts", [1, 2])
def test_a_mixture_matches_with_the_auxiliary_loss_of_all_stages(four, experts, stage, schedule):
    assert_matches(four, staged(family_case("mixtral", experts, num_hidden_layers=4), 2, schedule), stage, LATE)


@pytest.mark.slow
@every_stage
@pytest.mark.parametrize("more", [{}, {"sequence_parallel_size": 2}, RECOMPUTED | TILING], ids=["", "seq", "tiles"])
def test_experts_in_a_mesh_of_eight_ranks_match(ranks_of, stage, more):
    assert_matches(ranks_of(8), staged(family_case("mixtral", 2, more, num_hidden_layers=4)), stage, LATE)


@every_placement
def test_offload_matches(four, tmp_path, stage, state, weights):
    case = staged(TIED.but(optimizer=adamw), config=offloading(state, weights, tmp_path))

    def run(rank):
        play_a_gpu()
        return train_engine(start_case(case, stage, rank, LATE), case)

    assert_same_weights(four.run(run)[0], train_plain(case, 2))


INSIDE_BLOCKS = needs("transformers", "5.27", "an older one checkpoints around a block's call, which is refused")


@every_schedule
@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("variant", ["lora", pytest.param("own checkpointing", marks=INSIDE_BLOCKS), "packed"])
def test_what_scripts_do_to_a_hub_model_matches(four, variant, stage, schedule):
    def model():
        base = language_model(num_hidden_layers=4)
        if variant == "own checkpointing":
            base.gradient_checkpointing_enable({"use_reentrant": True})
        return with_lora(base) if variant == "lora" else base

    case = model_case("llama", batch=packed if variant == "packed" else padded).but(model=model)
    assert_matches(four, staged(case, 2, schedule), stage, LATE)


@pytest.mark.parametrize("optimizer", ["Muon", "Adafactor"])
@pytest.mark.parametrize("stage", [0, 3])
def test_an_optimizer_of_whole_matrices_gives_what_it_gives_without_a_pipeline(four, two, stage, optimizer):
    case = staged(TIED, config={"optimizer": {"type": optimizer, "params": {"lr": 0.01}}})
    expected = train_sharded(two, unstaged(case), stage, LATE)
    torch.testing.assert_close(train_sharded(four, case, stage, LATE), expected, rtol=0, atol=2e-4)  # Muon is in bf16


def _tokens_and_labels(step, pipeline, samples):
    turn = Turn(step, 0, pipeline)
    tokens = turn.tokens(VOCABULARY, samples, 5 + step)
    return tokens, tokens.roll(1, 1).masked_fill(turn.floats(*tokens.shape) > 0.3, -100)


def _by_tokens(model, batch):
    tokens, labels = batch
    return F.cross_entropy(model(tokens).float().flatten(0, 1), labels.flatten()), (labels != -100).sum()


@every_stage
@every_schedule
@pytest.mark.parametrize("samples", [(8, 8), (7, 2), (0, 3)], ids=str)
def test_pipelines_with_unequal_batches_are_weighted_by_their_tokens(four, samples, schedule, stage):
    def model():
        (tied := TiedLanguageModel()).blocks.append(type(tied.blocks[0])())
        return tied

    case = staged(Case(model, accumulation=4), 2, schedule, {"train_micro_batch_size_per_gpu": 2})
    plain, expected = case.build(), []
    optimizer = case.optimizer(plain.parameters())
    for step in range(3):
        parts = [_tokens_and_labels(step, *each) for each in enumerate(samples)]
        loss, _ = _by_tokens(plain, map(torch.cat, zip(*parts, strict=True)))
        loss.backward()
        expected += [loss.item(), float(torch.nn.utils.clip_grad_norm_(plain.parameters(), case.clip))]
        optimizer.step()
        optimizer.zero_grad()

    def run(rank):
        engine, seen = start_case(case, stage, rank, LATE), []
        for step in range(3):
            batch = _tokens_and_labels(step, engine.data_parallel_rank, samples[engine.data_parallel_rank])
            batch = batch if len(batch[0]) else None
            evaluated = engine.eval_batch(batch, _by_tokens)
            seen += [engine.train_batch(batch, _by_tokens), engine.get_global_grad_norm()]
            assert evaluated == pytest.approx(seen[-2])
        return seen, engine.full_state_dict()

    for seen, weights in four.run(run):
        assert seen == pytest.approx(expected, rel=1e-5)
        assert_same_weights(weights, {name: value.cpu() for name, value in plain.state_dict().items()})


@every_schedule
@pytest.mark.parametrize("stage", [1, 3])
def test_in_fp16_all_stages_skip_an_overflow_in_one_and_then_train_as_without_a_pipeline(four, two, stage, schedule):
    precision = {"fp16": {"enabled": True, "auto_cast": True, "initial_scale_power": 8, "hysteresis": 1}}
    case = staged(Case(steps=4), 2, schedule, precision)

    def run(case, rank):
        engine, overflows = start_case(case, stage, rank, LATE), [True]
        # In the first block's backward, of which later stages see nothing.
        engine.module.first.bias.register_hook(lambda g: g * torch.inf if overflows and overflows.pop() else g)
        weights = train_engine(engine, case)
        return engine.skipped_steps, engine.loss_scale, weights

    *_, expected = two.run(functools.partial(run, unstaged(case)))[0]
    for skipped, scale, weights in four.run(functools.partial(run, case)):
        assert (skipped, scale) == (1, 128)
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-4)  # an update is about 1e-2


@pytest.mark.parametrize("precision", [{"bf16": {"enabled": True}}, {"torch_autocast": {"enabled": True}}], ids=str)
@pytest.mark.parametrize("schedule", [*slow("1f1b", "interleaved"), "zero_bubble"])
def test_16_bits_give_the_bits_that_they_give_without_a_pipeline(two, one, precision, schedule):
    case = staged(model_case("llama", 4), 2, schedule, precision).but(clip=0)
    torch.testing.assert_close(
        train_sharded(two, case, 3, LATE), train_sharded(one, unstaged(case), 3, LATE), rtol=0, atol=1e-7
    )


@pytest.mark.slow
def test_compiled_blocks_match(four):
    assert_matches(four, staged(Case(), 2, "interleaved", {"compile": {"backend": "aot_eager"}}), 3, LATE)
