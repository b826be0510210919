"""An optimizer that keeps objects in its state."""

import sys
import tempfile
import types
from unittest import mock

import pytest
import torch

from tests.support.parity import Case, assert_same_weights, every_stage, start_case, train_engine, train_plain
from zerofit import CheckpointError
from zerofit.checkpoint.format.encoding import decode, encode


class Projector:
    def __init__(self, gradient):
        self.direction, self.uses = gradient.sign(), [0]

    def __setstate__(self, _state):
        raise AssertionError("a load runs none of the class's code")


class Projecting(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            projector = self.state[parameter].setdefault("projector", Projector(parameter.grad))
            projector.uses[0] += 1
            parameter.sub_((parameter.grad + projector.direction) * 0.01 / projector.uses[0])


@every_stage
def test_a_run_resumes_on_another_number_of_ranks(one, two, stage, tmp_path):
    case = Case(loss=lambda model, turn: Case().loss(model, type(turn)(turn.step, 0, 0)), optimizer=Projecting)

    def save(rank):
        engine = start_case(case, stage, rank, "late")
        train_engine(engine, case, range(2))
        engine.save_checkpoint(tmp_path)

    def resume(rank):
        engine = start_case(case, 3, rank, "late")
        engine.load_checkpoint(tmp_path)
        return train_engine(engine, case, range(2, 3))

    one.run(save)
    assert_same_weights(two.run(resume)[0], train_plain(case, 1))


def test_a_class_from_elsewhere_must_be_allowed_by_the_script():
    module = types.ModuleType("elsewhere")
    module.Thing = type("Thing", (), {"__module__": "elsewhere"})
    thing = module.Thing()
    thing.size = 3
    with mock.patch.dict(sys.modules, elsewhere=module):
        with pytest.raises(CheckpointError, match="add_safe_globals"):
            encode(thing, "state", str, owner=Projecting)
        with torch.serialization.safe_globals([module.Thing]):
            encoded = encode(thing, "state", str, owner=Projecting)
            assert decode(encoded, str, Projecting).size == 3
        with pytest.raises(CheckpointError, match=r"has a elsewhere.Thing. Import that class"):
            decode(encoded, str, Projecting)


@pytest.mark.parametrize(
    "name",
    [["tempfile", "_TemporaryFileCloser"], ["os", "system"], ["this", "s"], [__name__, "tempfile.TemporaryDirectory"]],
)
def test_a_checkpoint_cannot_name_any_other(name):
    assert tempfile.__name__ in sys.modules
    with pytest.raises(CheckpointError, match="Import that class"):
        decode({"$object": [*name, {}]}, str, Projecting)
    assert "this" not in sys.modules
