"""Activation offload, and selective recomputation."""

import itertools
import weakref
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.engine.blocks.test_graphs import start_compiled
from tests.integrations.kit import notices, refusal
from tests.support.language_models import FUSED_ATTENTION, RECOMPUTED, TILING, case_of, checkpointing, padded
from tests.support.models import Stack
from tests.support.parity import (
    Case,
    Turn,
    assert_same_bits,
    assert_same_weights,
    every_stage,
    start_case,
    train_engine,
    train_plain,
)
from tests.support.ranks import DEVICE, after_task
from tests.support.tiers import play_a_gpu
from tests.support.transports import LATE
from zerofit import Engine, torch_internals
from zerofit.engine.engine import insides_of
from zerofit.zero.storage import pages

pytestmark = pytest.mark.filterwarnings("ignore")
TURN = Turn(0, 0, 0)
every_device = pytest.mark.parametrize("device", ["cpu", "nvme"])


def offloaded(device, folder="."):
    return {"activation_checkpointing": {"offload": {"device": device, "nvme_path": str(folder)}}}


def train_offloading(ranks, case, stage=3):
    """Checks the weights, and gives the bytes that were set aside."""

    def run(rank):
        play_a_gpu()
        engine = start_case(case, stage, rank, LATE)
        return train_engine(engine, case), insides_of(engine).changes.offload.pages.nbytes

    weights, count = ranks.run(run)[0]
    assert_same_weights(weights, train_plain(case, ranks.size))
    return count


@every_stage
@every_device
def test_weights_match_and_pages_serve_again_for_other_lengths(two, tmp_path, device, stage):
    case = case_of(config=offloaded(device, tmp_path) | TILING, num_hidden_layers=3).but(accumulation=2)
    assert train_offloading(two, case, stage) == 3 * 4096


@every_device
def test_inputs_of_several_pages_in_two_forwards_and_a_retained_graph(two, tmp_path, device):
    def losses(model, turn):
        if isinstance(model, Engine):
            after_task(mock.patch.object(pages, "_LARGEST", 8192))
        first, second = (model(turn.floats(7, rows).T).square().mean() for rows in (700, 333))
        return [first + second, second]

    assert train_offloading(two, Case(loss=losses, config=offloaded(device, tmp_path))) > 8192


@pytest.mark.parametrize("reentrant", [False, True])
def test_cpu_checkpointing_offloads_what_the_model_recomputes_itself(two, reentrant):
    case = case_of(config={"activation_checkpointing": {"cpu_checkpointing": True}})
    assert train_offloading(two, case.but(model=lambda: checkpointing(reentrant)))
    assert not train_offloading(two, case)


def test_a_checkpoint_function_of_the_scripts_own_stays(one):
    def run(rank, config):
        play_a_gpu()
        engine, calls = start_case(case_of(config=config), 3, rank, LATE), []
        engine.module._set_gradient_checkpointing(
            True, lambda *args: calls.append(1) or checkpoint(*args, use_reentrant=False)
        )
        engine.backward(engine(**padded(TURN)).loss)
        return len(calls)

    assert one.run(lambda rank: run(rank, offloaded("cpu"))) == [2]
    assert "function of its own" in one.run(lambda rank: refusal(run, rank, keeping("attention")))[0]


def test_a_checkpoint_of_the_models_own_around_a_block_of_two_inputs(two, tmp_path):
    class Pair(nn.Linear):
        def forward(self, hidden, residual):
            return super().forward(hidden).tanh() * residual

    class Chain(nn.ModuleList):
        def forward(self, hidden):
            for block in self:
                hidden = checkpoint(block, hidden, hidden.cos(), use_reentrant=False)
            return hidden

    train_offloading(two, Case(lambda: Chain(Pair(7, 7) for _ in range(3)), config=offloaded("nvme", tmp_path)))


def test_an_offload_that_has_nothing_to_move_says_so(one):
    def run(rank):
        said = notices()
        start_case(Case(config={"activation_checkpointing": {"cpu_checkpointing": True}}), 3, rank, LATE)
        return " ".join(said)

    assert "offloaded only from what the script recomputes" in one.run(run)[0]


@every_device
def test_two_inputs_are_on_the_device_at_most_and_the_next_is_on_its_way(one, tmp_path, device):
    def run(rank):
        play_a_gpu()
        engine = start_case(Case(lambda: Stack(depth=6), config=offloaded(device, tmp_path)), 3, rank, LATE)
        inputs, alive, events, store = [], [], [], insides_of(engine).changes.offload.pages
        move = store.move
        store.move = lambda *args, writes: events.append("write" if writes else "read") or move(*args, writes=writes)

        def before(_module, args):
            inputs.append(weakref.ref(args[0].untyped_storage()))
            alive.append(sum(each() is not None for each in inputs))

        for block in engine.module.blocks:
            block.register_forward_pre_hook(before)
            next(block.parameters()).register_hook(lambda _: events.append("gradient"))
        engine.backward(engine(TURN.floats(4, 7)).sum())
        return max(alive), events

    assert one.run(run) == [(2, ["write"] * 6 + ["read", "gradient"] * 5 + ["gradient"])]


def test_an_input_that_its_block_changes_is_an_error_as_without_offload(one, tmp_path):
    def run(rank):
        engine = start_case(Case(config=offloaded("nvme", tmp_path)), 3, rank, LATE)
        engine.module.blocks[1].register_forward_hook(lambda _module, args, output: output + 0 * args[0].add_(1))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            engine.backward(engine(TURN.floats(4, 7)).sum())

    one.run(run)


def test_a_folder_that_is_not_there_is_refused_at_the_start(one, tmp_path):
    case = Case(config=offloaded("nvme", tmp_path / "absent"))
    assert "absent cannot be written" in one.run(lambda rank: refusal(start_case, case, 3, rank, LATE))[0]


# Selective recomputation


def keeping(what):
    return {"activation_checkpointing": {"keep": what}}


class Operators(torch_internals.TorchDispatchMode):
    """Counts attention and matrix products, in forward and when they are computed again."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.__name__.partition(".")[0]
        self.counts["attention" if "attention" in name and "backward" not in name else name] += 1
        with torch_internals.unguarded():
            return operation(*args, **kwargs or {})


def counted(engine):
    with Operators() as mode:
        engine.backward(engine(**padded(TURN), use_cache=False).loss)
    return mode.counts["attention"], mode.counts["mm"]


@pytest.mark.parametrize("switched_on", [False, True], ids=["config", "the model's own switch"])
def test_what_is_kept_is_not_computed_again(one, switched_on):
    def run(rank, config):
        engine = start_case(case_of(config=config, **FUSED_ATTENTION), 3, rank, LATE)
        if switched_on and config:
            engine.module.gradient_checkpointing_enable()
        return counted(engine)

    configs = {}, RECOMPUTED, keeping("attention"), keeping("matmuls")
    ((plain, recomputed, attention, matmuls),) = one.run(lambda rank: [run(rank, config) for config in configs])
    assert plain[0] == 2 and recomputed == (4, plain[1] + 12) and attention == (2, recomputed[1]) and matmuls == plain


@pytest.mark.parametrize("kept", ["attention", "matmuls"])
@pytest.mark.parametrize("others", [{}, TILING | {"sequence_parallel_size": 2}], ids=["alone", "tiled and split"])
def test_weights_match_also_in_a_second_backward(two, kept, others):
    case = case_of("mixtral", keeping(kept) | others).but(loss=lambda model, turn: [model(**padded(turn)).loss] * 2)
    weights, _ = two.run(lambda rank: train_engine(start_case(case, 3, rank, LATE), case))
    assert_same_weights(weights, train_plain(case, 1 if others else 2))


def test_attention_that_cannot_be_kept_is_named(one):
    def run(rank):
        said = notices()
        start_case(case_of("gemma2", keeping("attention")), 3, rank, LATE)(**padded(TURN))
        return [notice for notice in said if "cannot keep the attention of Gemma2DecoderLayer" in notice]

    assert len(one.run(run)[0]) == 1


def test_a_product_may_be_changed_in_place_also_without_a_trace(two):
    class Shifted(nn.Module):
        def forward(self, hidden):
            hidden.data.add_(0.5)
            return hidden

    def block():
        return nn.Sequential(nn.Linear(7, 7), Shifted(), nn.ReLU(inplace=True), nn.Linear(7, 7), nn.Tanh())

    case = Case(lambda: nn.Sequential(*(block() for _ in range(5))), config=keeping("matmuls"))
    weights, _ = two.run(lambda rank: train_engine(start_case(case, 3, rank, LATE), case))
    assert_same_weights(weights, train_plain(case, 2))


def test_block_with_more_products_the_second_time_is_refused(one):
    calls = itertools.count()

    class Fickle(nn.Linear):
        def forward(self, x):
            if next(calls) >= 5:
                x.detach() @ x.detach().T
            return super().forward(x).tanh()

    case = Case(lambda: nn.Sequential(*(Fickle(7, 7) for _ in range(5))), config=keeping("matmuls"))
    (error,) = one.run(lambda rank: refusal(train_engine, start_case(case, 3, rank, LATE), case))
    assert "Fickle called aten.mm.default more often when it was recomputed" in error


def test_dropout_comes_out_as_without_recomputation(one):
    def train(config):
        case = case_of("gpt2", config, attn_pdrop=0.3, resid_pdrop=0.3, use_cache=False)
        return train_engine(start_case(case, 3, 0, LATE), case)

    assert_same_bits(*one.run(lambda _: (train(keeping("matmuls")), train({})))[0])


@pytest.mark.skipif(DEVICE != "cpu", reason="the count is of the CPU's operators")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_block_keeps_its_attention(one, tmp_path, backend):
    section = keeping("attention")["activation_checkpointing"] | offloaded("nvme", tmp_path)["activation_checkpointing"]
    case = case_of(config={"activation_checkpointing": section}, use_cache=False)

    def run(rank):
        engine = start_compiled(case, 3, rank, backend)
        return train_engine(engine, case), counted(engine)[0], torch._dynamo.utils.counters["stats"]["unique_graphs"]

    ((weights, attentions, graphs),) = one.run(run)
    assert attentions == 2 and graphs
    assert_same_weights(weights, train_plain(case, 1))
