"""Sharding inside groups of ranks, and replicating across them."""

from unittest import mock

import pytest
import torch

from tests.integrations.test_transformers import language, llama
from tests.support.models import Stack, Weights
from tests.support.parity import (
    Case,
    adamw,
    assert_matches,
    assert_same_bits,
    assert_same_weights,
    every_stage,
    start_case,
    train_engine,
    train_plain,
)
from tests.support.ranks import after_task, start
from tests.support.tiers import offloading, play_a_gpu
from tests.support.transports import BOTH_KINDS, LATE
from zerofit import ConfigError
from zerofit.comm.transports.base import Transport
from zerofit.config import load_config

IN_PAIRS = {"zero_optimization": {"shard_size": 2}}


@every_stage
def test_a_llama_with_clipping_matches_plain_pytorch(four, stage):
    assert_matches(four, Case(llama, language, clip=0.3, accumulation=2, config=IN_PAIRS), stage, LATE)


def skipping(stack, x, turn):
    """Only the second group uses the last block, and only one of its ranks."""
    for block in stack.blocks[: 4 if turn.rank == 3 else 2 + turn.step % 2]:
        x = block(x)
    return x


@pytest.mark.parametrize(("stage", "shard_size", "transport"), [(1, 1, LATE), (3, 1, LATE), (3, 2, BOTH_KINDS[-1])])
def test_groups_may_take_different_paths(four, stage, shard_size, transport):
    config = {"zero_optimization": {"shard_size": shard_size}}
    loss = lambda model, turn: model(turn.floats(4, 7), turn).square().mean()  # noqa: E731
    assert_matches(four, Case(lambda: Stack(skipping), loss, adamw, clip=0.3, config=config), stage, transport)


def test_whole_tensor_optimizers_and_offload_work_in_each_group(four, tmp_path):
    case = Case(optimizer=lambda parameters: torch.optim.Adafactor(parameters), accumulation=2, clip=0.3)

    def train(rank):
        play_a_gpu()
        offloaded = case.but(config=offloading("cpu", "nvme", tmp_path, shard_size=2))
        return train_engine(start_case(offloaded, 3, rank, LATE), case)

    assert_same_weights(four.run(train)[3], train_plain(case, 4))


@pytest.mark.parametrize("stage", [1, 3])
def test_groups_meet_once_in_a_step_and_a_gradient_can_be_read_on_the_way(four, stage):
    def train(rank):
        config = {"zero_optimization": {"stage": stage, "shard_size": 2}, "gradient_accumulation_steps": 3}
        engine = start(
            Weights(w=70), config | {"gradient_clipping": 0, "optimizer": {"type": "SGD", "params": {"lr": 1}}}
        )
        real = Transport.start_all_reduce
        reduce = after_task(mock.patch.object(Transport, "start_all_reduce", autospec=True, side_effect=real))
        for micro in range(6):
            engine.backward(engine(w=3.0 * rank))
            if micro == 3:
                between = sum("between groups" in call.args[2] for call in reduce.mock_calls)
                read = engine.full_tensor("w", "gradient").unique().tolist()
            engine.step()
        return between, read, engine.full_tensor("w").unique().tolist(), engine.memory_report().rows[1].measured

    held = 4 * 128 // (2 if stage == 3 else 1)
    assert four.run(train) == [(1, [1.5], [1 - 2 * 4.5], held)] * 4


def test_node_is_the_ranks_of_a_host(four):
    def shapes(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("socket.gethostname", lambda: f"host{rank // 2}")
            engine = start(Stack(), {"zero_optimization": {"stage": 3, "shard_size": "Node"}})
            patch.setattr("socket.gethostname", lambda: f"host{rank // 3}")
            with pytest.raises(ConfigError, match="the same number of ranks on each host"):
                start(Stack(), {"zero_optimization": {"shard_size": "node"}})
        return engine._model().mesh.shape.sizes, engine.full_state_dict()

    (shape, first), *_, (_, last) = four.run(shapes)
    assert shape == {"pipeline": 1, "replicate": 2, "shard": 2, "expert": 1, "tensor": 1}
    assert_same_bits(last, first)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"zero_optimization": {"shard_size": 4}}, r"shard_size \(4\) does not divide the 6 .* one of 1, 2, 3, 6"),
        (
            {"zero_optimization": {"shard_size": "rack"}},
            'shard_size is "rack". Use a whole number from 1 on, or "node"',
        ),
        ({"tensor_parallel": {"autotp_size": 4}}, r"size \(4\) does not divide the 6 ranks"),
        (
            {"tensor_parallel": {"size": 2}, "zero_optimization": {"shard_size": "node"}},
            "a multiple of tensor_parallel",
        ),
        ({"tensor_parallel": {"sequence_parallel": True}}, "tensor_parallel.size is missing"),
        (
            {"tensor_parallel": {"size": 2, "plan": {"a": " Colwise", "*.up": "column"}}},
            r'^[^\n]*plan.\*.up is "column". It should be .colwise',
        ),
    ],
)
def test_sizes_that_do_not_fit_say_so(settings, says):
    with pytest.raises(ConfigError, match=says):
        load_config(settings).mesh_shape(6, 3)
