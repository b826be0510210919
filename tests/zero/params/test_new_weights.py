"""At stages 1 and 2 the new weights arrive beside the next forward. The late transport keeps them NaN until then."""

import copy
import io
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from tests.support.parity import (
    Case,
    Turn,
    assert_same_bits,
    assert_same_weights,
    squares,
    start_case,
    train_engine,
    train_plain,
    train_sharded,
)
from tests.support.ranks import DEVICE, after_task
from tests.support.transports import LATE
from zerofit.comm.transports.base import Transport

pytestmark = pytest.mark.filterwarnings("ignore")
CASE = Case(steps=2)
gathering_stages = pytest.mark.parametrize("stage", [1, 2])


def train_steps(engine, rank):
    """Nothing follows the last step."""
    for step in range(CASE.steps):
        engine.backward(squares(engine, Turn(step, 0, rank)))
        engine.step()


def trained_plain():
    (model := CASE.build()).load_state_dict(train_plain(CASE, 2))
    return model


@gathering_stages
def test_each_unit_is_waited_for_just_before_it_runs(two, stage):
    def run(rank):
        engine, events, wait = start_case(CASE, stage, rank, LATE), [], Transport._wait

        def noted(transport, work, activity):
            if "new weights" in activity:
                events.append(activity.rpartition(" of ")[2])
            wait(transport, work, activity)

        train_steps(engine, rank)
        after_task(mock.patch.object(Transport, "_wait", noted))
        for block in engine.module.blocks:
            block.register_forward_hook(lambda *_: events.append("ran"))
        squares(engine, Turn(0, 0, 0))
        return events

    blocks = [event for index in range(4) for event in (f"blocks.{index}.norm.weight", "ran")]
    assert two.run(run) == [["first.weight", *blocks]] * 2


def inputs():
    return Turn(9, 0, 0).floats(4, 7)


def in_a_child(model):
    receiver, sender = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: sender.send(last(model).tolist()))
    with mock.patch.dict(multiprocessing.current_process()._config, daemon=False):
        child.start()
    child.join()
    return torch.tensor(receiver.recv())


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def assigned_to_data(weight):
    (other := torch.empty(0)).data = weight
    return other


def last(model):
    return model.blocks[-1].down.weight


READS = {
    "an operator": lambda model: last(model) * 1,
    "a list of tensors": lambda model: torch.nn.utils.parameters_to_vector(model.parameters()),
    ".data": lambda model: last(model).data,
    "torch.tensor": lambda model: torch.tensor(last(model)),
    "torch.as_tensor": lambda model: torch.as_tensor(data=last(model), dtype=torch.float64).float(),
    "new_tensor": lambda model: inputs().new_tensor(last(model)),
    "another tensor's .data": lambda model: assigned_to_data(last(model)),
    "nn.Parameter": lambda model: torch.nn.Parameter(last(model)),
    "state_dict": lambda model: torch.cat([value.flatten() for value in model.state_dict().values()]),
    "torch.save": lambda model: saved_and_loaded(last(model)),
    "a deep copy": lambda model: copy.deepcopy(model)(inputs()),
    "a pickle": lambda model: pickle.loads(pickle.dumps(model))(inputs()),
    "an inner module": lambda model: model.blocks[2].up(inputs()),
    "forward itself": lambda model: model.blocks[2].forward(inputs()),
    "another thread": lambda model: ThreadPoolExecutor().submit(lambda: last(model).clone()).result(),
    "a cast": lambda model: last(model).double().float(),
    "torch.compile": lambda model: torch.compile(lambda: last(model) * 1, backend="eager", fullgraph=True)(),
    "torch.export": lambda model: torch.export.export(model, (inputs(),)).module()(inputs()),
    "torch.func": lambda model: torch.func.functional_call(model, dict(model.named_parameters()), inputs()),
} | ({"a forked process": in_a_child} if DEVICE == "cpu" else {})


@pytest.mark.parametrize("name", READS)
def test_one_rank_that_reads_right_after_the_step_gets_the_new_weights(two, name):
    def run(rank):
        train_steps(engine := start_case(CASE, 2, rank, LATE), rank)
        return READS[name](engine.module).detach().cpu().clone() if rank == 0 else None

    model = trained_plain()
    expected = last(model) if name == "a forked process" else READS[name](model)
    assert_same_weights(two.run(run)[0], expected.detach().cpu())


HOLDERS = {
    "a view": lambda model: (lambda view: lambda: view.clone())(last(model).detach().t()),
    "a state_dict": lambda model: (lambda state: lambda: state["blocks.3.down.weight"] * 1)(model.state_dict()),
    "a traced block": lambda model: (lambda traced: lambda: traced(inputs()))(
        torch.jit.trace(model.blocks[3], inputs())
    ),
}


@gathering_stages
@pytest.mark.parametrize("name", HOLDERS)
def test_what_held_a_weight_before_the_step_sees_the_new_one(two, stage, name):
    if name == "a traced block" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")

    def run(rank):
        engine = start_case(CASE, stage, rank, LATE)
        read = HOLDERS[name](engine.module) if rank == 0 else None
        train_steps(engine, rank)
        return read and read().detach().cpu()

    assert_same_weights(two.run(run)[0], HOLDERS[name](trained_plain())().detach().cpu())


@gathering_stages
def test_a_write_right_after_the_step_is_not_overwritten(two, stage):
    case = Case(before_step=lambda model, step: last(model).data.mul_(0.5))
    assert_same_weights(train_sharded(two, case, stage, LATE), train_plain(case, 2))


def test_the_scripts_own_function_modes_are_left_as_they_were(two):
    def run(rank):
        engine, stack = start_case(CASE, 1, rank, LATE), torch.overrides._get_current_function_mode_stack
        before = stack()
        with torch.device(DEVICE), torch.overrides.BaseTorchFunctionMode():
            train_steps(engine, rank)
        assert len(stack()) == len(before) + 1
        with torch.device(DEVICE), torch.overrides.BaseTorchFunctionMode():
            engine(inputs())
        assert stack() == before
        train_steps(engine, rank)
        last(engine.module).sum()
        engine.destroy()
        assert stack() == before

    two.run(run)


@gathering_stages
def test_the_model_has_its_last_weights_after_destroy(two, stage):
    def run(rank):
        model = (engine := start_case(CASE, stage, rank, LATE)).module
        train_steps(engine, rank)
        engine.destroy()
        assert all(type(parameter) is torch.nn.Parameter for parameter in model.parameters())
        return {name: value.cpu() for name, value in model.state_dict().items()}

    assert_same_weights(two.run(run)[1], train_plain(CASE, 2))


@pytest.mark.skipif(DEVICE != "cpu", reason="uses the doubles of the transport")
@pytest.mark.parametrize(("stage", "shard_size"), [(0, 4), (1, 4), (2, 4), (1, 2), (3, 2)])
def test_overlap_does_not_change_a_bit(four, stage, shard_size):
    case = Case(accumulation=2, clip=0.25, config={"zero_optimization": {"shard_size": shard_size}})

    def train(transport):
        return four.run(lambda rank: train_engine(start_case(case, stage, rank, transport), case))

    assert_same_bits(train("late"), train("immediate"))
