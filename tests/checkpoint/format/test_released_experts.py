"""A checkpoint that the release 8e159ff wrote, whose Muon left stacked experts to AdamW. Never rewrite it.

That release trained `CASE` for 2 steps on 2 ranks at stage 3.
"""

from pathlib import Path

import pytest
import torch

from tests.optim.test_experts import MIXTURE, MUON
from tests.support.parity import adamw, assert_same_bits, assert_same_weights, start_case, train_engine, train_plain
from tests.support.ranks import DEVICE
from tests.support.saved_runs import collect_warnings, refusal, state_of
from tests.support.tiers import offloading
from tests.support.transports import TRANSPORTS
from tests.zero.step.test_full_tensors import Together

FIXTURE = Path(__file__).with_name("fixtures") / "release-8e159ff-experts"
SCHEDULE = {"scheduler": {"type": "LRRangeTest", "params": {"lr_range_test_min_lr": [0.02, 0.01]}}}


def mixture():
    model = MIXTURE.model()
    for index, parameter in enumerate(model.parameters()):  # no random numbers, which a torch release may change
        parameter.data.copy_(torch.arange(parameter.numel()).add(index).cos().view_as(parameter))
    return model


def gradients(model, turn):
    """Whole numbers, whose sum is the same in any order."""
    return model(_Steady(turn.step + turn.rank))


class _Steady:
    def __init__(self, shift):
        self.shift = shift

    def tokens(self, below, *shape, salt):
        places = torch.arange(torch.Size(shape).numel(), device=DEVICE)
        return (places.square() + self.shift).remainder(below).view(shape)


def as_released(parameters):
    matrices = [p for p in parameters[:-2] if p.dim() == 2]
    muon = torch.optim.Muon(matrices, lr=0.02, weight_decay=0.1)
    return Together(muon, adamw([p for p in parameters if p not in set(matrices)]))


CASE = MIXTURE.but(model=mixture, loss=gradients, optimizer=as_released)


@pytest.mark.parametrize(("stage", "tier"), [(0, "none"), (3, "nvme")])
def test_it_goes_on_as_it_began_and_so_do_its_later_checkpoints(two, tmp_path, stage, tier):
    case = CASE.but(config=MUON | offloading(tier, tier, tmp_path))

    def run(rank):
        warnings = collect_warnings()
        for step, folder in ((2, FIXTURE), (3, tmp_path)):
            (engine := start_case(case, stage, rank, TRANSPORTS[0])).load_checkpoint(folder)
            weights = train_engine(engine, case, [step])
            engine.save_checkpoint(tmp_path)
        assert sum("trained the experts with AdamW" in text for text in warnings) == (0 if rank else 2)
        return weights

    assert_same_weights(two.run(run)[0], train_plain(CASE, 2))


def test_a_refused_load_and_a_newer_checkpoint_leave_the_experts_with_muon(two, tmp_path):
    case = CASE.but(config=MUON | SCHEDULE)

    def run(rank):
        engine, twin = (start_case(case, 2, rank, TRANSPORTS[0]) for _ in range(2))
        for each in (engine, twin):
            train_engine(each, case, [0])
        assert "Its scheduler is None" in refusal(engine.load_checkpoint, FIXTURE)
        engine.save_checkpoint(tmp_path)
        engine.load_checkpoint(FIXTURE, load_lr_scheduler_states=False)
        train_engine(engine, case, [2])
        engine.load_checkpoint(tmp_path)
        for each in (engine, twin):
            train_engine(each, case, [1])
        assert_same_bits(state_of(engine, ()), state_of(twin, ()))

    two.run(run)
