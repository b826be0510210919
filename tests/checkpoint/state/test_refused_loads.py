"""A load that cannot be right says why, on every rank, and leaves the engine as it was."""

import shutil
from functools import partial

import pytest
import torch
from torch import nn

from tests.support.models import Block, Stack
from tests.support.parity import Turn, assert_same_bits, sgd, squares, train_engine
from tests.support.saved_runs import (
    SMALL,
    collect_warnings,
    edit_manifest,
    flip_byte,
    refusal,
    shards,
    started,
    state_of,
    trained,
)


@pytest.fixture(scope="module")
def original(ranks_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    ranks_of(2).run(lambda rank: trained(rank, SMALL.but(steps=3)).save_checkpoint(folder, "tag"))
    return folder


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run") / "tag"


def refused(ranks, folder, case=SMALL, **options):
    """The error. The engine goes on, in mid-step, exactly like a twin that never tried."""

    def run(rank):
        engine, twin = trained(rank, case), trained(rank, case)
        for each in (engine, twin):
            each.backward(squares(each, Turn(7, 0, rank)))
        random_state, error = torch.get_rng_state(), refusal(engine.load_checkpoint, folder, **options)
        assert torch.equal(torch.get_rng_state(), random_state)
        assert_same_bits(train_engine(engine, case), train_engine(twin, case))
        assert_same_bits(state_of(engine, ()), state_of(twin, ()))
        return error

    first, *others = ranks.run(run)
    assert all(other == first for other in others)
    return first


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "empty": lambda path: path.write_bytes(b""),
    "flipped in its header": lambda path: flip_byte(path, 70),
    "flipped in its middle": lambda path: flip_byte(path, path.stat().st_size // 2),
    "flipped at its end": lambda path: flip_byte(path, -1),
}


@pytest.mark.parametrize("file", ["shard", "manifest"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_refused_by_name(two, saved, file, damage):
    DAMAGE[damage](path := shards(saved)[1] if file == "shard" else saved / "manifest.json")
    assert str(path) in refused(two, saved.parent)


def test_another_models_checkpoint_lists_what_differs(two, saved):
    def other():
        model = Stack(block=partial(Block, hidden=5), depth=1)
        model.gain = nn.Parameter(torch.ones(2))
        return model

    missing, extra, misshapen = refused(two, saved, SMALL.but(model=other)).splitlines()[1:4]
    assert "Missing" in missing and "gain" in missing
    assert "Extra" in extra and "blocks.1.up.weight" in extra
    assert "blocks.0.up.weight ((19, 7) there, (5, 7) here)" in misshapen


def test_a_load_that_is_not_strict_takes_what_fits(two, saved):
    def run(rank):
        engine, warnings = started(rank, SMALL.but(model=partial(Stack, depth=3))), collect_warnings()
        expected = engine.full_state_dict() | trained(rank, SMALL.but(steps=3)).full_state_dict()
        engine.load_checkpoint(saved, load_module_strict=False, load_module_only=True)
        assert_same_bits(engine.full_state_dict(), expected)
        return warnings

    assert "blocks.2.up.weight" in two.run(run)[0][0]


def two_groups(parameters):
    parameters = list(parameters)
    return torch.optim.AdamW([{"params": parameters[:2]}, {"params": parameters[2:]}])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"optimizer": sgd}, "It has AdamW, and this engine SGD. Pass load_optimizer_states=False"),
        ({"optimizer": two_groups}, "is in group 0 there and in group 1 here"),
        ({"config": {"scheduler": {"type": "LRRangeTest"}}}, "load_lr_scheduler_states=False"),
    ],
)
def test_another_optimizer_or_scheduler(two, saved, changes, expected):
    assert expected in refused(two, saved, SMALL.but(**changes))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda manifest: manifest.update(version=2, shards="anything"), "newer format version 2"),
        (lambda manifest: manifest["shards"][0].update(name="../tag/shard"), "points outside its folder"),
        (lambda manifest: manifest["shards"][0].update(name="/shard"), "points outside its folder"),
        (lambda manifest: manifest["tensors"]["model/head.weight"]["pieces"].pop(), "do not cover"),
        (lambda manifest: manifest["tensors"].pop("optimizer/exp_avg/head.weight"), "lacks the tensor"),
        (lambda manifest: manifest["tensors"]["model/head.bias"].update(dtype="load"), "type 'load'"),
    ],
)
def test_a_manifest_that_this_version_must_not_follow(two, saved, change, expected):
    edit_manifest(saved, change)
    assert expected in refused(two, saved.parent)


def test_a_tag_that_points_outside_the_folder(two, saved):
    (inner := saved.parent / "inner").mkdir()
    assert "cannot be a tag" in refused(two, inner, tag="../tag")
    (inner / "latest").write_text("../tag")
    assert "not a folder inside" in refused(two, inner)


def test_a_tag_that_is_not_there_lists_those_that_are(two, saved):
    assert "has no checkpoint 'tga'. The tags there are tag." in refused(two, saved.parent, tag="tga")


def test_a_deepspeed_checkpoint_is_recognised(two, tmp_path):
    (tmp_path / "global_step5").mkdir()
    (tmp_path / "global_step5/zero_pp_rank_0_mp_rank_00_model_states.pt").touch()
    (tmp_path / "latest").write_text("global_step5")
    assert "is a DeepSpeed checkpoint" in (error := refused(two, tmp_path)) and "checkpoint import" in error


def test_where_nothing_was_saved_there_is_nothing_to_load(two, tmp_path):
    assert two.run(lambda rank: started(rank).load_checkpoint(tmp_path / "new")) == [(None, None)] * 2


class Picky(nn.Linear):
    """Its own code refuses the saved state, and only on rank 1."""

    def __init__(self, note):
        super().__init__(7, 2)
        self.note = note

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        if note == "saved" and torch.distributed.get_rank() == 1:
            raise ValueError("not that one")
        self.note = note


def test_an_error_in_the_users_own_loading_code_is_undone_on_all_ranks(two, tmp_path):
    def run(rank):
        trained(rank, SMALL.but(model=partial(Picky, "saved"), steps=4)).save_checkpoint(tmp_path)
        before = state_of(engine := trained(rank, SMALL.but(model=partial(Picky, "mine"))))
        error = refusal(engine.load_checkpoint, tmp_path)
        assert_same_bits(state_of(engine), before)
        return engine.note, "On rank 1" in error and "not that one" in error

    assert two.run(run) == [("mine", True)] * 2
