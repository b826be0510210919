"""Units of one model that are sharded over different groups of ranks.

On four ranks with a shard_size of 2, the mesh is
    0 1
    2 3
and the groups along "shard" are its rows.
"""

import functools
from unittest import mock

import pytest
import torch

from tests.support.models import Stack
from tests.support.parity import (
    Case,
    Turn,
    adamw,
    assert_same_weights,
    every_stage,
    start_case,
    train_engine,
    train_plain,
)
from tests.support.ranks import after_task, start
from tests.support.transports import LATE
from tests.zero.step.test_full_tensors import LayerwiseSGD
from zerofit import ZerofitError
from zerofit.config.mesh import MeshShape
from zerofit.engine import build_engine

AXES = {
    "blocks.0": frozenset({"replicate"}),  # the columns
    "blocks.1": frozenset({"replicate", "shard"}),  # all ranks
    "blocks.2": frozenset(),  # each rank alone; blocks.3 and the root unit have the rows
}
ROWS = {"zero_optimization": {"shard_size": 2}}
CASE = Case(optimizer=adamw, accumulation=2, clip=0.25, config=ROWS)


def use_groups(axes=AXES):
    after_task(mock.patch("zerofit.api.build_engine", functools.partial(build_engine, shard_axes=axes)))


def start_with_groups(case, stage, rank):
    use_groups()
    return start_case(case, stage, rank, LATE)


def assert_all_match(results, case):
    expected = train_plain(case, 4)
    for weights in results:
        assert_same_weights(weights, expected)


def test_each_rank_holds_the_shard_that_its_place_in_each_group_gives(four):
    def run(rank):
        engine, starts = start_with_groups(CASE, 3, rank), {}
        engine.for_each_shard(lambda shard, _: starts.setdefault(shard.name[:8], (shard.name, shard.start)), "weight")
        engine.backward(CASE.loss(engine, Turn(0, 0, rank)))
        report = engine.memory_report()
        assert all(row.planned == row.measured for row in report.rows if row.kind in ("weights", "gradients"))
        return starts

    results = four.run(run)
    for block, alike in enumerate([[0, 0, 2, 2], [0, 1, 2, 3], [0, 0, 0, 0], [0, 1, 0, 1]]):
        starts = [of_rank[f"blocks.{block}"] for of_rank in results]
        assert [starts.index(each) for each in starts] == alike


@every_stage
def test_matches_plain_pytorch(four, stage):
    assert_all_match(four.run(lambda rank: train_engine(start_with_groups(CASE, stage, rank), CASE)), CASE)


def skipping(stack, x, turn):
    for index, block in enumerate(stack.blocks):
        if (index + turn.rank + turn.step) % 3:
            x = block(x)
    return x


@pytest.mark.parametrize(
    "case",
    [
        CASE.but(model=functools.partial(Stack, skipping), loss=lambda m, t: m(t.floats(4, 7), t).square().mean()),
        CASE.but(optimizer=LayerwiseSGD),
    ],
    ids=["ranks skip different blocks", "an optimizer that needs full tensors"],
)
def test_harder_cases_match_at_stage_3(four, case):
    assert_all_match(four.run(lambda rank: train_engine(start_with_groups(case, 3, rank), case)), case)


def test_new_axis_needs_only_its_size_and_the_units_that_use_it(four):
    def run(rank):
        shape = MeshShape(replicate=1, other=2, shard=2, tensor=1)
        after_task(mock.patch("zerofit.config.schema.shape_of_mesh", return_value=shape))
        use_groups({"blocks.3": frozenset({"other", "shard"})})
        return train_engine(start_case(CASE, 3, rank, LATE), CASE)

    assert_all_match(four.run(run), CASE)


def test_checkpoint_from_mid_step_moves_to_the_usual_groups_with_offload(four, tmp_path):
    on_disk = {"device": "nvme", "nvme_path": str(tmp_path)}
    offloaded = CASE.but(
        config={"zero_optimization": {"shard_size": 2, "offload_optimizer": on_disk, "offload_param": on_disk}}
    )

    def micro_batch(engine, micro):
        engine.backward(CASE.loss(engine, Turn(1, micro, engine.rank)))
        engine.step()

    def save(rank):
        engine = start_with_groups(offloaded, 3, rank)
        train_engine(engine, CASE, steps=[0])
        micro_batch(engine, 0)
        engine.save_checkpoint(tmp_path / "run")

    def resume(rank):
        engine = start_case(CASE.but(config={}), 2, rank, LATE)
        engine.load_checkpoint(tmp_path / "run")
        micro_batch(engine, 1)
        return train_engine(engine, CASE, steps=[2])

    four.run(save)
    assert_all_match(four.run(resume), CASE)


@pytest.mark.parametrize(
    ("axes", "zero", "message"),
    [
        ({"blocks.9": frozenset()}, {}, "blocks.9 cannot be sharded over"),
        ({"blocks.0": frozenset({"tensor"})}, {}, r"blocks.0 cannot be sharded over \['tensor'\]"),
        (AXES, {"zero_quantized_gradients": True}, "zero_quantized_gradients cannot be used while units"),
    ],
)
def test_what_cannot_work_is_refused_by_name(two, axes, zero, message):
    def run(rank):
        use_groups(axes)
        with pytest.raises(ZerofitError, match=message):
            start(Stack(), {"zero_optimization": zero}, optimizer=torch.optim.AdamW)

    two.run(run)


def test_optimizer_that_couples_its_tensors_is_refused_by_name(two):
    def run(rank):
        use_groups()
        with pytest.raises(ZerofitError, match="LayerwiseSGD may couple its tensors, so it cannot be used while units"):
            start(Stack(), {}, optimizer=functools.partial(LayerwiseSGD, coupled=True))

    two.run(run)
