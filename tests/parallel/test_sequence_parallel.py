"""`sequence_parallel_size`, on unmodified models."""

import time

import pytest
import torch

from tests.engine.blocks.test_graphs import graphs_and_breaks, start_compiled
from tests.integrations.kit import refusal, slow
from tests.support.language_models import (
    FUSED_ATTENTION,
    MODELS,
    RECOMPUTED,
    TILING,
    case_of,
    checkpointing,
    language_model,
    largest_tensor,
    packed,
    padded,
    with_lora,
)
from tests.support.models import Stack
from tests.support.parity import (
    Turn,
    assert_matches,
    assert_same_bits,
    assert_same_weights,
    every_stage,
    sgd,
    start_case,
    train_engine,
    train_plain,
    weights_of,
)
from tests.support.ranks import DEVICE, start
from tests.support.tiers import offloading, play_a_gpu
from tests.support.transports import BOTH_KINDS, LATE
from zerofit import fit
from zerofit.autotuning.tracing.fake_group import PlannedSequenceGroup
from zerofit.parallel.sequence.heads import Heads
from zerofit.parallel.sequence.split import Split
from zerofit.training import evaluate

pytestmark = pytest.mark.filterwarnings("ignore")
TURN, HALVES = Turn(0, 0, 0), {"sequence_parallel_size": 2}


@every_stage
@pytest.mark.parametrize("kind", MODELS)
def test_weights_match_with_padding_and_unequal_counts_of_real_tokens(two, kind, stage):
    config = HALVES | (TILING | RECOMPUTED if stage % 2 else {})
    assert_matches(two, case_of(kind, config).but(accumulation=2, clip=0.5), stage, LATE)


@pytest.mark.parametrize("kind", ["llama", "gemma2", slow("gpt2"), slow("qwen3")])
def test_packed_samples_on_three_ranks_that_divide_neither_the_heads_nor_the_length(three, kind):
    assert_matches(three, case_of(kind, {"sequence_parallel_size": 3} | TILING, packed), 3, LATE)


MESHES = {
    "two groups": HALVES,
    "more ranks than key-value heads": {"sequence_parallel_size": 4},
    "replicas inside a group": {"sequence_parallel_size": 4, "zero_optimization": {"shard_size": 2}},
    "a replica for each group": HALVES | {"zero_optimization": {"shard_size": 2}},
    "tensor parallelism": HALVES | {"tensor_parallel": {"size": 2}},
    "both kinds": HALVES | {"tensor_parallel": {"size": 2, "sequence_parallel": True}},
}


@pytest.mark.parametrize(
    "mesh", ["two groups", "both kinds", *map(slow, sorted({*MESHES} - {"two groups", "both kinds"}))]
)
def test_meshes_of_four_ranks(four, mesh, tmp_path):
    offload = {"activation_checkpointing": {"offload": {"device": "nvme", "nvme_path": str(tmp_path)}}}
    assert_matches(four, case_of(config=MESHES[mesh] | TILING | offload, vocab_size=62), 3, LATE)


@pytest.mark.parametrize(
    ("queries", "keys", "ranks"), [(8, 2, 2), (8, 2, 4), (6, 2, 3), (14, 2, 4), (9, 3, 2), (5, 1, 5)]
)
def test_each_query_head_is_on_one_rank_with_its_key_value_head(queries, keys, ranks):
    pairs = []
    for index in range(ranks):
        (group := PlannedSequenceGroup(ranks)).index = index
        heads = Heads(Split(group, [1] * ranks), queries, keys)
        pairs += [(query, heads._keys[index][at // heads.queries_per_key]) for at, query in enumerate(heads.mine)]
    assert pairs == [(query, query // (queries // keys)) for query in range(queries)]


def test_with_lora_offloaded_state_and_shared_memory(two, tmp_path):
    case = case_of(config=HALVES | RECOMPUTED).but(model=lambda: with_lora(language_model()))
    assert_matches(two, case, 3, BOTH_KINDS[-1])
    case = case.but(config=case.config | offloading("nvme", "cpu", tmp_path))
    weights, _ = two.run(lambda rank: play_a_gpu() or train_engine(start_case(case, 3, rank, LATE), case))
    assert_same_weights(weights, train_plain(case, 1))


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_the_models_own_gradient_checkpointing(two, reentrant):
    assert_matches(two, case_of(config=HALVES).but(model=lambda: checkpointing(reentrant)), 3, LATE)


def test_compiled_blocks_share_their_graphs(two):
    def case_with(layers):
        return case_of(config=HALVES | RECOMPUTED, batch=lambda _: padded(TURN), num_hidden_layers=layers)

    def train(rank, layers):
        case = case_with(layers)
        return train_engine(start_compiled(case, 3, rank), case), graphs_and_breaks()[0]

    (_, few), (weights, more) = (two.run(lambda rank, layers=layers: train(rank, layers))[0] for layers in (2, 4))
    assert few == more
    assert_same_weights(weights, train_plain(case_with(4), 1))


def test_positions_that_depend_on_the_longest_are_those_of_the_whole_sequence(two):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    assert_matches(two, case_of(config=HALVES, rope_parameters=rope, max_position_embeddings=12), 3, LATE)


def test_logits_and_hidden_states_are_whole_for_a_loss_of_the_scripts_own(two):
    def loss(model, turn):
        output = model(padded(turn)["input_ids"], output_hidden_states=True)
        states = torch.stack(output.hidden_states)
        return (output.logits * turn.floats(*output.logits.shape)).mean() + (states * turn.floats(*states.shape)).mean()

    assert_matches(two, case_of(config=HALVES).but(loss=loss), 3, LATE)


def test_a_sequence_shorter_than_the_group_is_not_split(three):
    def short(turn):
        return {"input_ids": (tokens := turn.tokens(61, 2, 2)), "labels": tokens}

    assert_matches(three, case_of(config={"sequence_parallel_size": 3}, batch=short), 3, LATE)


def test_no_rank_makes_the_hidden_states_of_the_whole_sequence(two):
    def largest(rank):
        model = language_model(vocab_size=8, hidden_size=32, intermediate_size=32, use_cache=False, **FUSED_ATTENTION)
        tokens, engine = TURN.tokens(8, 1, 256), start(model, HALVES | {"optimizer": {"type": "SGD"}})
        return largest_tensor(lambda: engine.backward(engine(tokens, labels=tokens).loss))

    assert two.run(largest) == [128 * 32] * 2


def test_the_ranks_run_as_many_tiles_of_a_loss_outside_the_forward(two):
    """Chunks of 9 and 8 tokens, in tiles of 4."""

    def loss(model, turn):
        logits = model(tokens := turn.tokens(61, 1, 17), labels=tokens).logits
        return torch.nn.functional.cross_entropy(logits[0:1].flatten(0, 1), tokens[0], reduction="none").mean()

    config = HALVES | {"tiling": {"loss": True, "loss_tile_size": 4}}
    assert_matches(two, case_of(config=config, vocab_size=900).but(loss=loss), 3, LATE)


def test_a_loop_of_the_scripts_own_gets_its_cache(two):
    def second_logits(model):
        with torch.no_grad():
            return model(TURN.tokens(61, 1, 1), past_key_values=model.eval()(TURN.tokens(61, 1, 6))[1]).logits

    actual, _ = two.run(lambda rank: second_logits(start_case(case_of(config=HALVES), 3, rank, LATE)))
    assert_same_weights(actual, second_logits(case_of().build()))


def test_logits_that_one_rank_reads_alone_are_an_error_and_printing_them_is_not(two):
    def run(rank):
        output = (engine := start_case(case_of(config=HALVES), 3, rank, LATE))(**padded(TURN))
        assert rank or "not made yet" in str(output)
        return refusal(engine.backward, output.loss) if rank else refusal(output.logits.argmax)

    assert all("must run the model, read its logits" in text for text in two.run(run))
    two.close()


def test_generation_runs_whole_on_each_rank(two):
    def generated(model, rank):
        return model.eval().generate(Turn(0, 0, rank).tokens(61, 1, 5), max_new_tokens=3 + rank, do_sample=False)

    tokens = two.run(lambda rank: generated(start_case(case_of(config=HALVES | TILING), 3, rank, LATE).module, rank))
    assert_same_bits(tokens, [generated(case_of().build(), rank) for rank in range(2)])


def test_fit_and_evaluate_count_each_sample_once(four):
    data = list(TURN.tokens(61, 7, 9).cpu())
    config = HALVES | TILING | {"train_batch_size": 4, "train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0}

    def loss(model, tokens):
        return model(tokens, labels=tokens).loss

    def run(rank):
        engine = start(case_of().build(), config | {"zero_optimization": {"stage": 3}}, optimizer=sgd)
        fit(engine, data, loss, steps=1, shuffle=False)
        return weights_of(engine.module, engine.full_state_dict()), evaluate(engine, data, loss)["loss"]

    plain, every = case_of().build(), torch.stack(data).to(DEVICE)
    loss(plain, every[:4]).backward()
    sgd(plain.parameters()).step()
    for weights, mean in four.run(run):
        assert_same_weights(weights, weights_of(plain, plain.state_dict()))
        assert mean == pytest.approx(loss(plain, every).item())


def test_a_checkpoint_goes_on_without_the_split(two, one, tmp_path):
    case = case_of().but(steps=4)

    def begin(rank):
        train_engine(engine := start_case(case.but(config=HALVES | TILING), 3, rank, LATE), case, range(2))
        engine.save_checkpoint(tmp_path)

    def go_on(rank):
        (engine := start_case(case, 1, rank, LATE)).load_checkpoint(tmp_path)
        return train_engine(engine, case, range(2, 4))

    two.run(begin)
    assert_same_weights(one.run(go_on)[0], train_plain(case, 1))


@pytest.mark.parametrize(
    ("model", "size", "says"),
    [
        (Stack, 2, "exactly one Hugging Face model"),
        (lambda: language_model("mamba"), 2, "layers.0 (MambaBlock) passes values between tokens"),
        (lambda: language_model("bloom"), 2, "(BloomAttention) does not use transformers' attention interface"),
        (lambda: language_model(num_attention_heads=1, num_key_value_heads=1), 2, "there are 1 to share"),
        (language_model, 3, "(3) does not divide the 2 ranks. Use one of 1, 2."),
    ],
)
def test_what_cannot_be_split_is_refused_at_the_start(two, model, size, says):
    assert all(says in text for text in two.run(lambda _: refusal(start, model(), {"sequence_parallel_size": size})))


@pytest.mark.parametrize("differing", ["input_ids", "labels"])
def test_ranks_of_a_group_with_different_batches_are_told(two, differing):
    def run(rank):
        batch = padded(TURN)
        batch[differing][0, -1] = rank
        return refusal(start_case(case_of(config=HALVES), 2, rank, LATE), **batch)

    assert all("got different batches" in text for text in two.run(run))


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_an_error_on_one_rank_ends_the_others_wait(two, stage):
    def run(rank):
        engine = start_case(case_of(config=HALVES), stage, rank, LATE)
        engine.module.model.layers[1].register_forward_pre_hook(lambda *_: 1 / (1 - rank) and None)
        try:
            engine(**padded(TURN))
        except ZeroDivisionError:
            engine.destroy()
            raise

    start_time = time.monotonic()
    waiting, _ = two.attempt(run)
    assert waiting.type == "RankError" and "ZeroDivisionError" in waiting.message and time.monotonic() - start_time < 50
