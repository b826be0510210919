"""engine.offload_states() and reload_states()."""

import weakref

import pytest
import torch

from tests.support.parity import Case, Turn, adamw, assert_same_bits, every_stage, squares, start_case, train_engine
from tests.support.tiers import every_placement, offloading, play_a_gpu
from tests.support.transports import BOTH_KINDS
from zerofit import ZerofitError

BF16 = {"bf16": {"enabled": True, "auto_cast": True}}
CASES = {
    "fp32": Case(optimizer=adamw),
    "bf16": Case(optimizer=adamw, config=BF16),
    "bf16 moments": Case(optimizer=adamw, config={"bf16": BF16["bf16"] | {"bf16_optimizer_states": True}}),
    "full tensors": Case(optimizer=torch.optim.Adafactor),
    "persistent": Case(optimizer=adamw, config={"zero_optimization": {"param_persistence_threshold": 21}}),
}


def on_device(engine):
    return {row.kind for row in engine.memory_report().rows if row.tier == "device" and row.measured} - {"pool"}


def assert_goes_on_as_if_nothing_had_happened(start, case):
    """Gives the kinds that stayed on the device between steps."""
    engine, other = start(), start()
    for each in (engine, other):
        each.add_companion("average")
        train_engine(each, case)
    engine.offload_states()
    stayed = on_device(engine)
    engine.reload_states()
    for each in (engine, other):
        each.backward(squares(each, Turn(3, 0, each.rank)))
    engine.offload_states()  # with a gradient that waits for its step
    engine.reload_states()
    for each in (engine, other):
        each.step()
    assert_same_bits(*(train_engine(each, case, range(4, 6)) for each in (engine, other)))
    assert_same_bits(*(each.full_tensor("head.weight", "average") for each in (engine, other)))
    assert engine.memory_report() == other.memory_report()
    return stayed


@every_stage
@pytest.mark.parametrize("name", CASES)
def test_the_device_is_freed_and_all_comes_back_bit_for_bit(two, transport, stage, name):
    def run(rank):
        if transport != "shared":
            play_a_gpu()
        case = CASES[name]
        return assert_goes_on_as_if_nothing_had_happened(lambda: start_case(case, stage, rank, transport), case)

    stayed = two.run(run)[0]
    if transport != "shared":  # memory that the ranks map together is the host's already
        assert stayed == ({"weights"} if name == "persistent" and stage == 3 else set())


@every_placement
def test_it_goes_with_the_configs_offload(two, tmp_path, stage, state, weights):
    case = Case(optimizer=adamw, config=BF16 | offloading(state, weights, tmp_path))

    def run(rank):
        play_a_gpu()
        return assert_goes_on_as_if_nothing_had_happened(lambda: start_case(case, stage, rank, BOTH_KINDS[0]), case)

    assert two.run(run)[0] == set()


@every_stage
def test_what_stays_can_be_used_and_the_rest_is_refused(two, stage, tmp_path):
    case = CASES["bf16"]

    def run(rank):
        play_a_gpu()
        engine, turn = start_case(case, stage, rank, BOTH_KINDS[0]), Turn(0, 0, rank)
        weights, loss = train_engine(engine, case), squares(engine, turn).item()
        engine.offload_states(["optimizer", "master", "gradients"])
        assert on_device(engine) == {"weights"}
        assert_same_bits(engine.full_state_dict(), weights)
        assert engine.backward(squares(engine, turn)).item() == loss
        uses = [engine.step, lambda: engine.save_checkpoint(tmp_path), engine.optimizer.state_dict]
        for kinds, more in (((), []), ("weights", [lambda: squares(engine, turn), engine.full_state_dict])):
            engine.offload_states(kinds)
            for use in uses + more:
                with pytest.raises(ZerofitError, match=r"Call engine.reload_states\(\) first"):
                    use()
        with pytest.raises(ZerofitError, match="has no kind 'moments'"):
            engine.offload_states("moments")
        engine.reload_states()
        engine.step()
        return engine.global_steps

    assert two.run(run) == [4, 4]


def test_another_engine_trains_meanwhile(two):
    def run(rank):
        reference, engine = (start_case(Case(), 3, rank, BOTH_KINDS[0]) for _ in range(2))
        reference.offload_states()
        trained = train_engine(engine, Case())
        reference.reload_states()
        assert_same_bits(train_engine(reference, Case()), trained)

    two.run(run)


def test_a_resumed_run_frees_its_state_too_and_the_model_may_run_meanwhile(two, tmp_path):
    case = CASES["fp32"]

    def run(rank):
        engine, other = (start_case(case, 3, rank, BOTH_KINDS[0]) for _ in range(2))
        train_engine(other, case)
        other.save_checkpoint(tmp_path)
        engine.load_checkpoint(tmp_path)
        storages = [weakref.ref(state["exp_avg"].untyped_storage()) for state in engine.optimizer.state.values()]
        engine.offload_states()
        assert storages and not any(storage() for storage in storages)
        with torch.no_grad():
            squares(engine.module, Turn(0, 0, rank))
        engine.reload_states()
        assert_same_bits(*(train_engine(each, case, range(3, 5)) for each in (engine, other)))

    two.run(run)
