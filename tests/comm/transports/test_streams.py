"""What a GPU's streams need: every wait is in its place, and the host does not wait for the device."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.models import TiedLanguageModel, next_token_loss
from tests.support.parity import (
    Case,
    Turn,
    adamw,
    assert_same_bits,
    every_stage,
    start_case,
    train_engine,
    train_sharded,
)
from tests.support.ranks import DEVICE, Raised, after_task
from tests.support.transports import TRANSPORTS, LateTransport
from tests.training import kit
from zerofit.training import Callback

simulated = pytest.mark.skipif(DEVICE != "cpu", reason="uses the doubles of the CPU")
CASE = Case(TiedLanguageModel, next_token_loss, adamw, accumulation=2, clip=0.25)


@simulated
@every_stage
@pytest.mark.parametrize("half", [False, True])
def test_latest_possible_collectives_give_the_same_bits_as_no_overlap(three, stage, half):
    case = CASE.but(config={"bf16": {"enabled": half}})
    assert_same_bits(train_sharded(three, case, stage, "late"), train_sharded(three, case, stage, "immediate"))


@simulated
@pytest.mark.parametrize(
    ("stage", "operation"),
    [(0, "start_all_reduce"), (1, "reduce_scatter"), (2, "all_gather"), (3, "all_gather"), (3, "reduce_scatter")],
)
def test_double_notices_a_wait_that_is_taken_out(two, stage, operation):
    expected = train_sharded(two, CASE, stage, "immediate")

    def run(rank):
        started, calls = getattr(LateTransport, operation), iter(range(1000))

        def third_is_not_waited_for(*arguments):
            wait = started(*arguments)
            return (lambda: None) if next(calls) == 2 else wait

        after_task(mock.patch.object(LateTransport, operation, third_is_not_waited_for))
        assert_same_bits(train_engine(start_case(CASE, stage, rank, "late"), CASE), expected)

    assert "not equal" in str([result for result in two.attempt(run) if isinstance(result, Raised)])


class HostReads(TorchDispatchMode):
    """Counts the operations that would make the host wait for a GPU."""

    def __init__(self, host_tensors):
        super().__init__()
        self.count, self._host_tensors = 0, host_tensors

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        self.count += bool(waits) and not any(args[0] is tensor for tensor in self._host_tensors)
        return function(*args, **(kwargs or {}))


@every_stage
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_host_waits_for_the_device_once_in_a_step(two, stage, precision):
    case = CASE.but(config={precision: {"enabled": True}, "gradient_accumulation_steps": 1})
    case.config.setdefault("fp16", {})["loss_scale"] = 8

    def run(rank):
        engine = start_case(case, stage, rank, "late" if DEVICE == "cpu" else TRANSPORTS[0])
        train_engine(engine, case)
        after_task(mock.patch("tests.support.transports._same_bits", lambda *_: True))
        tolist = mock.Mock(side_effect=lambda tensor: tensor.cpu().numpy().tolist())
        after_task(mock.patch.object(torch.Tensor, "tolist", lambda tensor: tolist(tensor)))
        with HostReads([state["step"] for state in engine.optimizer.state.values()]) as reads:
            engine.backward(next_token_loss(engine, Turn(0, 0, rank)))
            in_passes = reads.count + tolist.call_count
            engine.step()
        return in_passes, reads.count + tolist.call_count

    assert two.run(run) == [(0, 1)] * 2


def test_fit_reads_no_tensor_beside_the_steps_sums(two):
    def run(_rank):
        engine, dataset = kit.engine_for(), kit.data()
        kit.fit(engine, dataset, steps=1)
        after_task(mock.patch("tests.support.transports._same_bits", lambda *_: True))
        with HostReads([*dataset.tensors, *(state["step"] for state in engine.optimizer.state.values())]) as reads:
            kit.fit(engine, dataset, steps=3, callbacks=[Callback()])
        return reads.count

    assert two.run(run) == [1] * 2  # the loader's seed, which is on the host
