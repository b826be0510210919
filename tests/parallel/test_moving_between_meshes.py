"""Checkpoints and exports know nothing of the mesh that wrote them."""

import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from tests.parallel.test_tensor_parallel import LATE, OWN_PLAN, own_language_model, split
from tests.support.models import VOCABULARY
from tests.support.parity import (
    Case,
    Turn,
    adamw,
    assert_same_bits,
    assert_same_weights,
    start_case,
    train_plain,
    weights_of,
)
from tests.support.sampling import slow
from zerofit import CheckpointError
from zerofit.checkpoint.format import manifest
from zerofit.checkpoint.format.parts import Part
from zerofit.checkpoint.io.contents import Contents
from zerofit.checkpoint.io.reader import Reader
from zerofit.cli.main import main
from zerofit.device import CPU, Device
from zerofit.parallel import cross_entropy
from zerofit.training import update_average
from zerofit.zero.plan.split import Split
from zerofit.zero.storage.stores import Tiers

MESHES = {
    "tensor 2": (3, split(plan=OWN_PLAN)),
    "tensor 4": (1, split(4, plan=OWN_PLAN)),
    "groups of 2": (2, {"zero_optimization": {"shard_size": 2}}),
    "flat": (0, {}),
}


def loss(model, turn):
    """Each micro-batch is 4 rows, which any number of data-parallel ranks divide."""
    ranks = getattr(model, "data_parallel_size", 1)
    tokens = Turn(turn.step, turn.micro, 0).tokens(VOCABULARY, 4, 6).chunk(ranks)[turn.rank]
    return cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])


CASE = Case(own_language_model, loss, adamw, accumulation=2, clip=0.3)


def run(rank, mesh, passes, folder):
    engine = start_case(CASE.but(config=MESHES[mesh][1]), MESHES[mesh][0], rank, LATE)
    engine.load_checkpoint(folder)
    update_average(engine, 1)
    for index in passes:
        engine.backward(loss(engine, Turn(*divmod(index, 2), engine.data_parallel_rank)))
        engine.step()
    engine.save_checkpoint(folder)
    engine.export(folder / "live")
    return weights_of(engine.module, engine.full_state_dict()), engine.full_tensor(
        "blocks.1.down.weight", "moving_average"
    ).cpu()


@pytest.mark.parametrize(
    "meshes",
    [
        ("tensor 2", "tensor 4", "flat"),
        *slow(("groups of 2", "tensor 2", "groups of 2"), ("flat", "tensor 4", "tensor 4")),
    ],
)
def test_a_run_moves_between_meshes_in_the_middle_of_a_step(four, tmp_path, meshes):
    for mesh, passes in zip(meshes, (range(3), range(3, 5), range(5, 6)), strict=True):
        weights, average = four.run(partial(run, mesh=mesh, passes=passes, folder=tmp_path))[3]
        assert main(["checkpoint", "verify", str(tmp_path)]) == 0
        assert main(["checkpoint", "export", str(tmp_path), str(tmp_path / "offline")]) == 0
        assert_same_bits(
            [load_file(tmp_path / name / "model.safetensors") for name in ("live", "offline")], [weights] * 2
        )
    assert_same_weights(weights, train_plain(CASE, 1))
    assert_same_bits(average, CASE.build().blocks[1].down.weight.detach().cpu())


def test_a_damaged_part_is_refused_on_another_mesh(four, tmp_path):
    four.run(partial(run, mesh="tensor 4", passes=range(2), folder=tmp_path))
    saved = manifest.read(folder := tmp_path / "global_step1")
    (piece,) = saved.tensors[saved.tensors["model/blocks.1.down.weight"].parts[2]].pieces
    with (folder / saved.shards[piece.shard].name).open("r+b") as file:
        file.seek(piece.offset)
        file.write(b"\xff\xff\xff\xff")

    def load(rank):
        with pytest.raises(CheckpointError, match=r"checksum of model/blocks\.1\.down\.weight"):
            run(rank, "tensor 2", (), tmp_path)
        return True

    assert all(four.run(load))


@st.composite
def splits_of(draw, shape):
    dim = draw(st.integers(0, len(shape) - 1))
    packs = draw(st.sampled_from([1, 2] if shape[dim] % 2 == 0 else [1]))
    parts = draw(st.integers(1, 3).filter(lambda parts: Split(shape, dim, parts, 0, packs).span(parts - 1)))
    return [Split(shape, dim, parts, index, packs) for index in range(parts)]


@settings(max_examples=60)
@given(st.data(), st.lists(st.integers(1, 7), min_size=1, max_size=3).map(tuple))
def test_any_range_of_any_part_is_read_from_any_other_parts(data, shape):
    whole, saved = (
        torch.arange(torch.Size(shape).numel(), device="cpu").float().view(shape),
        data.draw(splits_of(shape)),
    )
    contents = Contents(0, Tiers(Device(CPU), None, pinned=False))
    keys = [contents.add_tensor(each.key_of("w#1"), each.take(whole)) for each in saved]
    wanted = data.draw(st.sampled_from(data.draw(splits_of(shape))))
    expected = wanted.take(whole).flatten()
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, len(expected))] * 2)))
    with tempfile.TemporaryDirectory() as folder:
        shard = contents.file_at(Path(folder, "shard"))
        for part, values in contents.stream():
            shard.write(part, values)
        written = shard.finish()
        tensors = shard.tensors | {"w#1": {"dtype": "float32", "shape": shape, "parts": keys}}
        header = dict.fromkeys(("tag", "saved_at", "saved_by"), "") | {"global_steps": 0, "model": {}}
        reader = Reader(Path(folder), manifest.Manifest(shards=[written], tensors=tensors, **header))
        reader.verify(key := wanted.key_of("w#1"), start, stop)
        reader.read_into(key, start, actual := torch.empty(stop - start, device="cpu"))
        assert_same_bits((actual, reader.tensor("w#1")), (expected[start:stop], whole))
    assert Part.named(key).full == "w#1"
