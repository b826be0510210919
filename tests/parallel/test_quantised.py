from unittest import mock

import numpy as np
import pytest
import torch

from tests.ops.test_kernels import emulated, kernels, own_kernels  # noqa: F401
from tests.support.models import Weights
from tests.support.parity import Case, assert_same_bits, start_case, train_engine, train_plain, train_sharded
from tests.support.ranks import DEVICE, after_task, start
from tests.support.tiers import offloading, play_a_gpu
from tests.support.transports import TRANSPORTS, use_transport
from zerofit.comm.world import World
from zerofit.ops import quantising

BOTH = {"zero_quantized_weights": True, "zero_quantized_gradients": True}


def packed_by(ops, values):
    ops.quantise(values, packed := values.new_empty(quantising.packed_bytes(len(values)), dtype=torch.uint8))
    return packed


def round_trip(ops, values):
    ops.dequantise(packed_by(ops, values), back := torch.empty_like(values))
    return back


@pytest.mark.parametrize("dtype", quantising.DTYPES)
def test_kernels_and_fallback_give_the_same_bits(kernels, dtype):  # noqa: F811
    generator = torch.Generator().manual_seed(0)
    sizes = 10.0 ** torch.randint(-44, 38, (4200, 1), generator=generator, device="cpu")
    values = (torch.randn(4200, 32, generator=generator, device="cpu") * sizes).to(DEVICE, dtype).flatten()
    values[:32], values[40], values[70], values[96:128] = 0, torch.inf, torch.nan, torch.arange(32) * 4 + 3
    assert_same_bits(packed := packed_by(kernels, values), packed_by(quantising, values))
    sums = [torch.empty_like(values[: len(values) // 3]) for _ in range(2)]
    kernels.dequantise(packed, sums[0])
    quantising.dequantise(packed, sums[1])
    torch.testing.assert_close(*sums, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", quantising.DTYPES)
def test_values_need_no_alignment(kernels, dtype):  # noqa: F811
    values, back = torch.randn(2, 1 + 96, device=DEVICE).to(dtype)[:, 1:]
    kernels.dequantise(packed_by(kernels, values), back)
    assert_same_bits(back, round_trip(quantising, values))


def test_the_error_is_half_a_step_of_each_blocks_own_scale(kernels):  # noqa: F811
    values = (torch.randn(50, 32, device=DEVICE) * 10.0 ** torch.arange(-25, 25, device=DEVICE)[:, None]).flatten()
    blocks, back = (each.view(50, 32).double().cpu().numpy() for each in (values, round_trip(kernels, values)))
    assert (np.abs(back - blocks) <= np.abs(blocks).max(1, keepdims=True) / 254 * (1 + 2**-7)).all()
    values[33] = -torch.inf
    assert round_trip(kernels, values).isnan().nonzero().flatten().tolist() == list(range(32, 64))


@pytest.mark.parametrize("transport", TRANSPORTS[:2])
@pytest.mark.parametrize("stage", [1, 3])
def test_a_gradient_is_its_owners_own_plus_the_others_rounded_once(three, transport, stage):
    gradients = torch.randn(3, 96, generator=torch.Generator().manual_seed(0), device="cpu")

    def reduce(rank):
        config = {"zero_optimization": {"stage": stage, "zero_quantized_gradients": True}, "optimizer": {"type": "SGD"}}
        engine = start(Weights(w=96), config | {"communication": use_transport(transport)})
        engine.backward(engine(w=gradients[rank].to(DEVICE)))
        return engine.full_tensor("w", "gradient").cpu()

    expected = torch.stack([round_trip(quantising, row) for row in gradients]).view(3, 3, 32)
    expected[range(3), range(3)] = gradients.view(3, 3, 32)[range(3), range(3)]
    torch.testing.assert_close(three.run(reduce)[0], expected.mean(0).flatten())


@pytest.mark.parametrize("transport", TRANSPORTS[:2])
@pytest.mark.parametrize("stage", [1, 3])
def test_a_hosts_gradients_are_added_up_before_they_are_rounded(four, transport, stage):
    gradients = torch.randn(4, 128, generator=torch.Generator().manual_seed(0), device="cpu")

    def reduce(rank):
        after_task(mock.patch.object(World, "count_neighbours", lambda _: (2, True)))
        config = {"zero_optimization": {"stage": stage, "zero_quantized_gradients": True}, "optimizer": {"type": "SGD"}}
        engine = start(Weights(w=128), config | {"communication": use_transport(transport)})
        engine.backward(engine(w=gradients[rank].to(DEVICE)))
        return engine.full_tensor("w", "gradient").cpu()

    first, second = gradients.view(2, 2, 128).sum(1)
    halves = (first + round_trip(quantising, second))[:64], (second + round_trip(quantising, first))[64:]
    torch.testing.assert_close(four.run(reduce)[0], torch.cat(halves) / 4)


def test_a_pass_sees_rounded_weights_while_the_stored_ones_stay_exact(two, tmp_path):
    weights = torch.randn(64, generator=torch.Generator().manual_seed(0), device="cpu")

    def look(_rank):
        play_a_gpu()
        (model := Weights(w=64)).w.data.copy_(weights)
        engine = start(
            model, offloading("none", "cpu", tmp_path, stage=3, **BOTH) | {"communication": use_transport("late")}
        )
        seen = torch.stack([engine(w=row) for row in torch.eye(64, device=DEVICE)]).detach().cpu()
        with engine.gathered():
            return seen, model.w.detach().cpu().clone(), engine.full_state_dict()["w"]

    assert_same_bits(
        two.run(look)[0], (torch.cat([weights[:32], round_trip(quantising, weights)[32:]]), weights, weights)
    )


def test_training_in_groups_stays_near_plain_pytorch(four):
    case = Case(clip=0.3, accumulation=2, config={"zero_optimization": BOTH | {"shard_size": 2}})
    actual, expected, start_values = (
        train_sharded(four, case, 3, TRANSPORTS[0]),
        train_plain(case, 4),
        case.build().state_dict(),
    )
    error, moved = (
        torch.cat([(expected[name] - other[name].cpu()).flatten() for name in expected]).norm()
        for other in (actual, start_values)
    )
    assert 0 < error < 0.02 * moved


def test_an_overflow_is_still_seen_and_no_compiler_changes_no_bit(two):
    def loss(model, turn):
        return model(turn.floats(4, 7)).square().mean() * (torch.inf if (turn.step, turn.rank) == (1, 1) else 1)

    def train(rank, ops):
        with pytest.MonkeyPatch.context() as patch:
            if not ops:
                patch.setattr("zerofit.zero.storage.quantised.load_kernels", lambda _: quantising)
            engine = start_case(case := Case(loss=loss, config={"zero_optimization": BOTH}), 3, rank, TRANSPORTS[0])
        return train_engine(engine, case), engine.skipped_steps

    with_ops, without = (two.run(lambda rank, ops=ops: train(rank, ops))[0] for ops in (True, False))
    assert with_ops[1] == 1
    assert_same_bits(without, with_ops)
