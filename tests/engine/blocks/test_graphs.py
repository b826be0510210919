"""A compiled block is one graph, which all blocks and all steps share."""

import logging
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.integrations.test_transformers import language, llama
from tests.parallel.test_tensor_parallel import MLP, even_stack, split
from tests.support.models import Stack, TiedLanguageModel, next_token_loss
from tests.support.parity import Case, Turn, assert_same_weights, every_stage, start_case, train_engine, train_plain
from tests.support.sampling import needs
from tests.support.tiers import offloading, play_a_gpu
from tests.support.transports import LATE
from zerofit import ZerofitError

pytestmark = pytest.mark.filterwarnings("ignore")
RECOMPUTED = {"activation_checkpointing": {"enabled": True}}
GPT = Case(TiedLanguageModel, next_token_loss, accumulation=2)


def start_compiled(case, stage, rank, backend="aot_eager"):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    return start_case(case.but(config=case.config | {"compile": {"backend": backend}}), stage, rank, LATE)


def graphs_and_breaks():
    counters = torch._dynamo.utils.counters
    return counters["stats"]["unique_graphs"], list(counters["graph_break"])


def assert_one_graph(ranks, case, stage, backend="aot_eager", *, again_to_recompute=False):
    def train(rank):
        play_a_gpu()
        return train_engine(start_compiled(case, stage, rank, backend), case), graphs_and_breaks()

    expected = train_plain(case, ranks.size // case.config.get("tensor_parallel", {}).get("size", 1))
    for weights, graphs in ranks.run(train):
        assert graphs == (1 + again_to_recompute, [])
        assert_same_weights(weights, expected)


@every_stage
def test_at_every_stage(two, stage):
    assert_one_graph(two, GPT, stage)


def test_with_offload_recomputation_and_a_block_that_stays(two, tmp_path):
    assert_one_graph(two, GPT.but(config=offloading("nvme", "nvme", tmp_path, unsharded_units=1) | RECOMPUTED), 3)


@every_stage
def test_under_tensor_parallelism(ranks_of, pytestconfig, stage):
    ranks = ranks_of(4 if pytestconfig.getoption("--whole-matrix") else 2)  # each rank compiles
    assert_one_graph(ranks, Case(even_stack, config=split(plan=MLP), accumulation=2), stage)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_llama_under_tensor_parallelism(two, sequence_parallel, backend):
    """The sequence, 5 long, is cut unevenly."""
    config = split(sequence_parallel=sequence_parallel) | (RECOMPUTED if sequence_parallel else {})
    case = Case(partial(llama, attention_bias=True, use_cache=False), language, config=config)
    # torch 2.16 guards on a split layer's hooks, which a forward pass suspends and a recomputation does not.
    assert_one_graph(two, case, 3, backend, again_to_recompute=sequence_parallel and torch.__version__ >= "2.16")


@pytest.mark.slow
def test_sequences_of_any_length_need_no_more_than_a_few_graphs(two):
    def loss(model, turn):
        return model(turn.floats(2, 5 + turn.step, 7)).square().mean()

    case = Case(even_stack, loss, steps=8, config=split(plan=MLP, sequence_parallel=True))

    def train(rank):
        return train_engine(start_compiled(case, 3, rank), case), graphs_and_breaks()

    for weights, (graphs, breaks) in two.run(train):
        assert graphs <= 3 and not breaks
        assert_same_weights(weights, train_plain(case, 1))


class Split(nn.Module):
    def __init__(self, inner=torch.tanh):
        super().__init__()
        self.up, self.down, self.inner = nn.Linear(7, 64), nn.Linear(64, 7), inner

    def forward(self, x):
        hidden = self.up(x)
        self.mask = self.between(torch.ones_like(hidden))
        return x + self.down(hidden * self.mask)

    def between(self, ones):
        return self.inner(ones)


class WithFunctionalDropout(Split):
    def between(self, ones):
        return F.dropout(ones, 0.5)


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("block", [lambda: Split(nn.Dropout()), WithFunctionalDropout], ids=["module", "function"])
def test_dropout_still_differs_on_what_is_split(two, block, sequence_parallel):
    case = Case(partial(Stack, block=block), config=split(plan=MLP, sequence_parallel=sequence_parallel))

    def mask(rank):
        engine = start_compiled(case, 1, rank)
        engine(Turn(0, 0, 0).floats(2, 6, 7))
        return engine.module.blocks[0].mask

    assert not torch.equal(*two.run(mask))


def test_randomness_that_the_blocks_code_does_not_show_is_reported(two):
    def warnings(rank):
        engine = start_compiled(Case(partial(Stack, block=partial(Split, F.dropout)), config=split(plan=MLP)), 1, rank)
        with mock.patch.object(logging.getLogger("zerofit"), "warning") as warning:
            engine(Turn(0, 0, 0).floats(2, 7))
        return [call.args[0] % call.args[1:] for call in warning.mock_calls]

    assert "the compiled Split draws random numbers" in two.run(warnings)[0][0]


@needs("torch", "2.12", "its compiler fails first, with an error of its own")
def test_a_part_is_not_taken_for_the_whole_weight_in_a_graph(two):
    class Peeking(Split):
        def between(self, ones):
            return ones * self.up.weight.norm()

    def run(rank):
        engine = start_compiled(Case(partial(Stack, block=Peeking), config=split(plan=MLP)), 1, rank)
        with pytest.raises(ZerofitError, match=r"up\.weight is split over a tensor-parallel group, and norm"):
            engine(Turn(0, 0, 0).floats(2, 7))

    two.run(run)
