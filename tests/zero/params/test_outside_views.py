"""Code that holds a weight's memory, or changes the model, behind the engine's back."""

import copy
import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing
import torch.nn.functional as F
from torch import nn

from tests.support.models import WIDTH, Block, Stack
from tests.support.parity import (
    Case,
    Turn,
    assert_matches,
    assert_same_bits,
    assert_same_weights,
    every_stage,
    sgd,
    squares,
    start_case,
    train_engine,
    train_plain,
)
from tests.support.ranks import DEVICE, start
from tests.support.transports import TRANSPORTS
from zerofit import ZerofitError


class Viewing(Block):
    """`keep(weight)` makes what it holds, and `use(kept)` the decoder's matrix from that."""

    def __init__(self, keep, use=lambda kept: kept):
        super().__init__()
        self.to(DEVICE)
        self.kept, self.use = keep(self.up.weight), use

    def forward(self, x):
        decoder = self.use(self.kept)
        return x + F.linear(self.up(x).tanh(), decoder)


def viewing(*arguments):
    return Case(lambda: Stack(block=lambda: Viewing(*arguments)))


class Binary(Block):
    def __init__(self, edit):
        super().__init__()
        self.edit = edit

    def forward(self, x):
        weight = self.up.weight.double()
        self.edit(weight)
        return x + self.down(F.linear(x.double(), weight).float().tanh())


class Swapping(Block):
    def forward(self, x):
        rows = self.down.weight[:3]
        self.up.bias.data = self.up.bias.data.clamp(-0.3, 0.3)
        return super().forward(x), rows


def use_rows_later(stack, x):
    x, rows = stack.blocks[0](x)
    for block in stack.blocks[1:]:
        x, _ = block(x)
    return x * rows.mean()


def decay_in_backward(stack, x):
    for block in stack.blocks:
        x.register_hook(lambda _, block=block: block.down.bias.data.clamp_(-0.1, 0.1) is None or None)
        x = block(x) - block.down.bias
    return x


MATCHING = {
    "a detached view": viewing(lambda weight: weight.detach().t()),
    "a view with a gradient": viewing(lambda weight: weight.t()),
    "data in a list": viewing(lambda weight: [weight.data], lambda kept: kept[0].t()),
    "a slice in a closure": viewing(lambda weight: weight.data[4:5].t().expand(-1, 19).mul, lambda kept: kept(2)),
    "a view that forward writes": viewing(lambda weight: weight.data.t(), lambda kept: kept.clamp_(-0.3, 0.3).clone()),
    "a cast edited through data": Case(lambda: Stack(block=lambda: Binary(lambda weight: weight.data.sign_()))),
    "a cast whose data is assigned": Case(
        lambda: Stack(block=lambda: Binary(lambda w: setattr(w, "data", w.data / 2)))
    ),
    "a view that leaves a block which assigns data": Case(lambda: Stack(use_rows_later, block=Swapping)),
    "a write in backward": Case(lambda: Stack(decay_in_backward)),
}


@every_stage
@pytest.mark.parametrize("name", MATCHING)
def test_matches_plain_pytorch(two, transport, stage, name):
    assert_matches(two, MATCHING[name], stage, transport)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_view_follows_in_a_compiled_and_recomputed_block(two, stage):
    config = {"compile": {"enabled": True, "backend": "aot_eager"}, "activation_checkpointing": {"enabled": True}}
    assert_matches(two, MATCHING["a detached view"].but(config=config), stage, TRANSPORTS[0])


def test_a_cast_that_is_edited_under_autocast_is_kept(two, transport):
    def layer():
        return Binary(lambda weight: weight.data.sign_())

    case = Case(lambda: Stack(block=layer), lambda model, turn: squares(model, turn).float())
    case = case.but(config={"torch_autocast": {"enabled": True}})
    assert_same_bits(*two.run(lambda r: [train_engine(start_case(case, s, r, transport), case) for s in (2, 3)])[0])


@every_stage
def test_an_early_state_dict_follows_the_weights_or_says_why_not(two, transport, stage):
    def run(rank):
        model = Case().build()
        early, first = model.state_dict(), copy.deepcopy(model.state_dict())
        config = {"zero_optimization": {"stage": stage}, "communication": {"shared_memory": transport == "shared"}}
        engine = start(model, config | {"gradient_clipping": 0}, optimizer=sgd)
        assert_same_bits({name: value.clone() for name, value in early.items()}, first)
        weights = train_engine(engine, Case())
        if stage == 3 and transport != "shared":
            with pytest.raises(ZerofitError, match=r"a view of head.bias from before zerofit.initialize"):
                early["head.bias"].sum()
        with engine.gathered():
            assert_same_bits({name: value.cpu() for name, value in pickle.loads(pickle.dumps(early)).items()}, weights)

    two.run(run)


def test_views_that_cannot_follow_are_named(two):
    def run(rank):
        engine = start_case(
            viewing(lambda weight: weight.data.view(torch.int32), lambda kept: kept.t() / 2**31), 1, 0, ""
        )
        engine.backward(squares(engine, Turn(0, 0, rank)))
        engine.step()
        with pytest.raises(ZerofitError, match=r"a view of blocks.0.up.weight .* cannot follow"):
            squares(engine, Turn(1, 0, rank))
        with pytest.raises(ZerofitError, match=r"The buffer blocks.0.kept is a view of blocks.0.up.weight"):
            start_case(viewing(lambda weight: nn.Buffer(weight.data.t())), 3, rank, "")

    two.run(run)


@every_stage
def test_data_that_was_put_aside_keeps_its_values_over_a_save(two, transport, stage):
    def run(rank):
        engine = start_case(Case(), stage, rank, transport)
        train_engine(engine, Case(), [0])
        with engine.gathered():
            aside = [each.data for each in engine.parameters()]
            for each in engine.parameters():
                each.data = torch.zeros_like(each)
        assert not any(value.any() for value in engine.full_state_dict().values())
        with engine.gathered():
            for each, values in zip(engine.parameters(), aside, strict=True):
                each.data = values
        return train_engine(engine, Case(), [1, 2])

    assert_same_weights(two.run(run)[1], train_plain(Case(), 2))


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's memory is shared without being moved")
@every_stage
@pytest.mark.parametrize("move", [nn.Module.share_memory, ForkingPickler.dumps])
def test_training_goes_on_after_the_weights_were_moved_for_another_process(two, transport, stage, move):
    def run(rank):
        engine = start_case(Case(), stage, rank, transport)
        train_engine(engine, Case(), [0])
        engine.backward(squares(engine, Turn(1, 0, rank)))
        with engine.gathered():
            if rank == 1:
                move(engine.module)
            shared = engine.module.head.weight.detach()
        engine.step()
        weights = train_engine(engine, Case(), [2])
        assert torch.equal(shared, weights["head.weight"]) and (shared.is_shared() or not rank)
        return weights

    assert_same_weights(two.run(run)[0], train_plain(Case(), 2))


def assign_state(model):
    model.head.load_state_dict({"weight": torch.ones(3, WIDTH), "bias": torch.ones(3)}, assign=True)


@every_stage
@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda model: setattr(model, "head", nn.Linear(WIDTH, 2)), "head.weight"),
        (lambda model: model.blocks.insert(1, Block()), "blocks.1.norm.weight"),
        (lambda model: setattr(model.blocks[2].up, "bias", nn.Parameter(torch.ones(19))), "blocks.2.up.bias"),
        (assign_state, "head.weight"),
    ],
)
def test_a_parameter_that_was_put_in_later_is_named_at_the_step(two, transport, stage, change, name):
    def run(rank):
        engine = start_case(Case(), stage, rank, transport)
        train_engine(engine, Case(), [0])
        change(engine.module)
        with pytest.raises(ZerofitError, match=f"{name} was put into the model after"):
            train_engine(engine, Case(), [1])

    two.run(run)


def once(change):
    return Case(before_step=lambda model, step: step == 1 and change(model))


def frozen_head(model):
    torch.manual_seed(0)
    model.head = nn.Linear(WIDTH, 3, device="cpu").requires_grad_(False).to(DEVICE)


CHANGES = {
    "a frozen head": once(frozen_head),
    "a block taken out": once(lambda model: model.blocks.pop(1)),
    "a block wrapped": once(lambda model: model.blocks.__setitem__(1, nn.Sequential(model.blocks[1], nn.Tanh()))),
    "weights tied": once(lambda model: setattr(model.blocks[3].up, "weight", model.blocks[0].up.weight)),
    "a teacher that gets no gradient": once(lambda model: setattr(model, "teacher", Case().build())),
}


@every_stage
@pytest.mark.parametrize("name", CHANGES)
def test_changes_that_need_no_new_training_match_and_are_saved(two, transport, stage, name, tmp_path):
    case = CHANGES[name]

    def run(rank):
        engine = start_case(case, stage, rank, transport)
        train_engine(engine, case, [0, 1])
        engine.save_checkpoint(tmp_path)
        train_engine(engine, case, [7])
        engine.load_checkpoint(tmp_path)
        return train_engine(engine, case, [2])

    assert_same_weights(two.run(run)[0], train_plain(case, 2))


def test_a_deep_copy_of_the_engine_says_what_to_copy(one):
    def run(rank):
        with pytest.raises(ZerofitError, match=r"Copy engine.module"):
            copy.deepcopy(start_case(Case(), 1, rank, TRANSPORTS[0]))

    one.run(run)


@pytest.mark.parametrize("stage", [1, 3])
def test_weights_that_were_swapped_with_another_models_come_back_after_a_save(two, transport, stage):
    def swap(engine, other):
        with engine.gathered():
            for mine, theirs in zip(engine.parameters(), other.parameters(), strict=True):
                mine.data, theirs.data = theirs.data, mine.data

    def run(rank):
        engine, other = start_case(Case(), stage, rank, transport), Case().build(seed=5)
        train_engine(engine, Case(), [0])
        swap(engine, other)
        assert_same_bits(engine.full_state_dict(), Case().build(seed=5).cpu().state_dict())
        swap(engine, other)
        weights = train_engine(engine, Case(), [1, 2])
        assert_same_bits(other.state_dict(), Case().build(seed=5).state_dict())
        return weights

    assert_same_weights(two.run(run)[1], train_plain(Case(), 2))


@pytest.mark.parametrize("kept", ["one at a time", "all from the start", "after others were dropped"])
def test_old_data_keeps_its_values_through_one_assignment_after_another(two, kept):
    def run(rank):
        engine = start_case(Case(), 1, rank, "late")
        parameters = [*engine.module.first.parameters()] * (1 if kept == "all from the start" else 2)
        early = [] if kept == "one at a time" else [parameter.data for parameter in parameters]
        for index, parameter in enumerate(parameters):
            old = early[index] if kept == "all from the start" else parameter.data
            expected, parameter.data = old.clone(), torch.full_like(old, index)
            train_engine(engine, Case(), [index])
            assert_same_bits(old, expected)
            if kept == "after others were dropped":
                early.clear()

    two.run(run)


AFTER_GC_FREEZE = """
import gc, torch, zerofit

model = torch.nn.Linear(4, 4)
view, first = model.weight.detach().t(), model.weight.detach().clone()
gc.freeze()
engine = zerofit.initialize(model, {"optimizer": {"type": "SGD", "params": {"lr": 0.5}}, "gradient_clipping": 0})
engine.backward(engine(torch.ones(1, 4)).sum())
engine.step()
assert torch.equal(view.t(), first - 0.5), "the view stayed behind"

old = model.weight.data
gc.freeze()
model.weight.data = first.clone()
engine.backward(engine(torch.ones(1, 4)).sum() * 2)
engine.step()
assert torch.equal(old, first - 0.5), "the old data was overwritten"
"""


@pytest.mark.skipif(DEVICE != "cpu", reason="the model stays on the host")
def test_views_are_found_in_a_script_that_froze_the_garbage_collector():
    ran = subprocess.run([sys.executable, "-c", AFTER_GC_FREEZE], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
