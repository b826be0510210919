"""Uses of autograd that cannot give the right gradient."""

import pytest

from tests.support.models import WIDTH
from tests.support.parity import (
    Case,
    Turn,
    every_stage,
    squares,
    start_case,
)
from tests.zero.params.test_autograd import Adapted, running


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
