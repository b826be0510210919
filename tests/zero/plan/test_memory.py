"""Live bytes against the ZeRO paper's formulas, written out here without the engine's plan."""

import gc
import weakref
from unittest import mock

import psutil
import pytest
import torch
from torch import nn

import zerofit
from tests.support.parity import Case, Turn, adamw, every_stage, start_case, train_engine
from tests.support.ranks import DEVICE
from tests.support.transports import TRANSPORTS
from zerofit.low_precision.wrappers import is_wrapper
from zerofit.zero.storage.pool import Pool

on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's allocator is the pool")

WIDTH, DEPTH = 192, 8  # multiples of ranks x alignment, so that there is no padding
BLOCK, ROOT = WIDTH * WIDTH + WIDTH, 2 * WIDTH * WIDTH
PARAMETERS = DEPTH * BLOCK + ROOT


class Even(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))
        self.head = nn.Linear(WIDTH, 2 * WIDTH, bias=False)

    def forward(self, x):
        for block in self.blocks:
            x = block(x).tanh()
        return self.head(x)


def even_loss(model, turn):
    return model(turn.floats(1, WIDTH).to(model.head.weight.dtype)).float().square().mean()


EVEN = Case(Even, even_loss, adamw, steps=2)


def live_tensor_bytes(collect=True):
    """Of all tensors in this process, whoever holds them."""
    if collect:
        gc.collect()
    with torch._C.DisableTorchFunctionSubclass():
        tensors = [t for t in gc.get_objects() if issubclass(type(t), torch.Tensor) and not t.is_meta]
        # A placeholder and a quantised wrapper have no memory of their own.
        with_memory = [t for t in tensors if type(t).__name__ != "GradientPlaceholder" and not is_wrapper(t)]
        storages = [t.untyped_storage() for t in with_memory if not t.is_sparse]
    spans = sorted({(storage.data_ptr(), storage.nbytes()) for storage in storages}, key=lambda s: (s[0], -s[1]))
    total = end = 0
    for start, size in spans:  # some storages are windows on others
        total, end = total + max(0, start + size - max(start, end)), max(end, start + size)
    return total


def formula(stage, size, half):
    weights, gradients, optimizer = (2, 4, 12) if half else (4, 4, 8)
    kinds = ((weights, 3), (gradients, 2), (optimizer, 1))
    return sum(width * PARAMETERS // (size if stage >= sharded_from else 1) for width, sharded_from in kinds)


def stated_pool(stage, size, half):
    """As docs/architecture.md states it."""
    gather = ROOT + 2 * BLOCK if stage == 3 else 0
    staging = max(ROOT, BLOCK) * (stage >= 2 or (half and size > 1))
    inbox = max(ROOT, BLOCK) * (size - 1) // size * (stage > 0)
    return (gather + staging + inbox) * (2 if half else 4)


@on_cpu
@every_stage
@pytest.mark.parametrize("half", [False, True], ids=["fp32", "bf16"])
@pytest.mark.usefixtures("new_ranks")
def test_live_bytes_are_the_zero_formula_plus_the_pool(ranks, stage, half):
    case = EVEN.but(config={"bf16": {"enabled": half}})

    def measure(rank):
        before = live_tensor_bytes()
        engine = start_case(case, stage, rank, "pairwise")
        train_engine(engine, case)
        samples = [live_tensor_bytes() - before]
        engine.module.blocks[3].register_full_backward_hook(lambda *_: samples.append(live_tensor_bytes() - before))
        engine.backward(even_loss(engine, Turn(0, 0, rank)))
        samples.append(live_tensor_bytes() - before)
        return samples, engine.memory_report()

    expected = formula(stage, ranks.size, half) + stated_pool(stage, ranks.size, half)
    for samples, report in ranks.run(measure):
        assert report.planned == report.measured == expected
        assert report.unsharded == formula(0, 1, half)
        assert len(samples) == 3
        # In the middle of backward, the root's gradients wait to be sent. A block's go as soon as they are there.
        waiting = ROOT * (2 if half else 4) * (stage >= 2)
        for live, extra in zip(samples, (0, waiting, 0), strict=True):
            assert (
                0 <= live - expected - extra < BLOCK
            )  # a few activations and scalars, far less than one block's bytes


@on_cpu
@every_stage
@pytest.mark.parametrize("prefetch", [0, 1, 3])
def test_steady_steps_allocate_no_buffer(three, transport, stage, prefetch):
    case = EVEN.but(accumulation=2, steps=3, config={"zero_optimization": {"prefetch_units": prefetch}})

    def count(rank):
        engine = start_case(case, stage, rank, transport)
        with mock.patch.object(Pool, "_allocate", autospec=True, side_effect=Pool._allocate) as allocate:
            train_engine(engine, case)
        return allocate.call_count

    assert three.run(count) == [0, 0, 0]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.usefixtures("new_ranks")
def test_stage_3_keeps_no_weights_in_the_graph(two, autocast):
    case = EVEN.but(config={"torch_autocast": {"enabled": autocast}})

    def growth(rank):
        engine = start_case(case, 3, rank, TRANSPORTS[0])
        before, pool = live_tensor_bytes(), engine.memory_report().measured
        loss = even_loss(engine, Turn(0, 0, rank))
        return live_tensor_bytes() - before - (engine.memory_report().measured - pool), loss.requires_grad

    for grown, has_graph in two.run(growth):
        assert has_graph and grown < 2 * BLOCK


@every_stage
@pytest.mark.usefixtures("new_ranks")
def test_ten_engines_leave_nothing_behind(two, stage):
    config = {"zero_optimization": {"stage": stage}, "optimizer": {"type": "AdamW"}}

    def cycle():
        model = EVEN.build()
        engine = zerofit.initialize(model, config)
        train_engine(engine, EVEN)
        engine.destroy()
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
        assert not any(p._post_accumulate_grad_hooks or p.grad is not None for p in model.parameters())
        return weakref.ref(model)

    def usage():
        process = psutil.Process()
        return live_tensor_bytes(), process.num_threads(), process.num_fds()

    def run(rank):
        cycle()
        before = usage()
        models = [cycle() for _ in range(10)]
        return before, usage(), [model() is None for model in models]

    for before, after, freed in two.run(run):
        assert after == before and all(freed)


@every_stage
@pytest.mark.usefixtures("new_ranks")
def test_destroy_frees_the_buffers_while_the_model_and_engine_are_still_referenced(two, stage):
    def left(rank):
        before = live_tensor_bytes()
        engine = start_case(EVEN, stage, rank, TRANSPORTS[0])
        train_engine(engine, EVEN)
        engine.destroy()
        return live_tensor_bytes(collect=False) - before

    for remaining in two.run(left):
        assert 0 <= remaining - (0 if stage == 3 else 4 * PARAMETERS) < BLOCK
