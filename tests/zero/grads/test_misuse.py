"""Uses of autograd that cannot give the right gradient."""

import pytest

from tests.support.models import WIDTH
from tests.support.parity import (
    Case,
    Turn,
    assert_same_weights,
    every_stage,
    squares,
    start_case,
    train_engine,
    train_plain,
)
from tests.zero.params.test_autograd import Adapted, running
from zerofit import ZerofitError


def stale_graph(engine, turn):
    stale = squares(engine, turn)
    engine.backward(squares(engine, turn))
    engine.step()
    engine.backward(stale)


def unfreeze(engine, turn):
    engine.module.requires_grad_(True)
    engine.backward(squares(engine, turn))
    engine.step()


@every_stage
@pytest.mark.parametrize(
    ("case", "misuse", "message"),
    [
        (Case(), stale_graph, "modified by an inplace operation"),
        (
            running(lambda m, x: m.blocks[0](x).tanh().mul_(2)),
            lambda e, turn: e.backward(squares(e, turn)),
            "modified by an inplace operation",
        ),
        (running(None, block=Adapted), unfreeze, "blocks.0.norm.weight was frozen at zerofit.initialize"),
        (
            Case(),
            lambda engine, turn: engine.backward(engine(turn.floats(4, WIDTH))),
            r"one value, but got shape \(4, 3\)",
        ),
    ],
    ids=[
        "step before backward",
        "saved tensor edited",
        "unfreezing",
        "no scalar",
    ],
)
def test_what_cannot_be_right_is_an_error_and_the_engine_goes_on(two, transport, stage, case, misuse, message):
    def run(rank):
        engine = start_case(case, stage, rank, transport)
        with pytest.raises(RuntimeError, match=message):
            misuse(engine, Turn(0, 0, rank))
        engine.zero_grad()
        assert engine.full_state_dict().keys() == case.build().state_dict().keys()

    two.run(run)


@every_stage
def test_the_way_out_of_unfreezing_works_as_the_error_says(two, transport, stage):
    case = running(None, block=Adapted)

    def run(rank):
        engine = start_case(case, stage, rank, transport)
        model = engine.module
        with pytest.raises(ZerofitError, match=r"load_state_dict\(state, assign=True\)"):
            unfreeze(engine, Turn(0, 0, rank))
        state = engine.full_state_dict()
        engine.destroy()
        model.load_state_dict(state, assign=True)
        return train_engine(start_case(case.but(model=lambda: model), stage, rank, transport), case)

    assert_same_weights(two.run(run)[0], train_plain(case.but(model=lambda: case.model().requires_grad_(True)), 2))
