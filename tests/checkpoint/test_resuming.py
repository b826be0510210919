"""A run that is saved and resumed is the run that never stopped."""

import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.support.models import Block, Stack, TiedLanguageModel, next_token_loss
from tests.support.parity import (
    Case,
    Turn,
    assert_same_bits,
    assert_same_weights,
    every_stage,
    squares,
    start_case,
    train_engine,
    train_plain,
)
from tests.support.ranks import DEVICE, start
from tests.support.saved_runs import SCHEDULE, SMALL, collect_warnings, refusal, started, state_of, trained
from tests.support.transports import use_transport
from tests.zero.storage.test_offload import OPTIMIZERS, WIDE, start_offloaded


class NoisySamples(torch.utils.data.Dataset):
    def __len__(self):
        return 26

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + torch.rand((), device="cpu")
        return index, torch.full((7,), index / 26, device="cpu") + noise


def eventful_run(rank, stage, transport, folder, *, saves_after=None):
    """Warm-up, dropout, batch statistics, shuffling over several epochs, and a loss scale that falls and rises."""
    seed = rank + (0 if saves_after else 100)
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    model = Stack(block=lambda: nn.Sequential(Block(), nn.BatchNorm1d(7), nn.Dropout(0.3)), depth=2)
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "fp16": {"enabled": True, "initial_scale_power": 17, "loss_scale_window": 3, "hysteresis": 1},
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {"stage": stage},
        "communication": use_transport(transport),
    }
    engine, history = start(model, config | SCHEDULE), []
    loader = engine.dataloader(NoisySamples())
    if not saves_after:
        history = engine.load_checkpoint(folder)[1]["history"]
    for indices, x in itertools.chain.from_iterable(itertools.repeat(loader)):
        engine.backward(loss := engine(x.half()).float().square().mean())
        engine.step()
        history.append([indices.tolist(), loss.item(), engine.optimizer.param_groups[0]["lr"], engine.loss_scale])
        if len(history) == saves_after and folder:
            engine.save_checkpoint(folder, client_state={"history": history})
        if len(history) == 20:
            break
    assert engine.skipped_steps and len({scale for *_, scale in history}) > 1
    return state_of(engine) | {"history": history, "own": [buffer.cpu() for buffer in model.buffers()]}


@every_stage
@pytest.mark.parametrize("stop", [10, 13], ids=["between steps", "inside an accumulation"])
def test_ten_steps_equal_five_a_save_and_five_more(two, transport, stage, stop, tmp_path):
    run = partial(eventful_run, stage=stage, transport=transport, folder=tmp_path)
    straight = two.run(partial(run, saves_after=stop))
    if stop == 10 or stage > 1:  # otherwise the save sums the gradients early
        assert_same_bits(two.run(partial(run, saves_after=stop, folder=None)), straight)
    if (stage, stop) == (3, 10):
        two.close()  # the next run has new processes
    assert_same_bits(two.run(run), straight)


LAYOUTS = [
    (1, 1, "none", "none"),
    (3, 0, "none", "none"),
    (3, 2, "cpu", "none"),
    (2, 3, "none", "none"),
    (1, 3, "nvme", "nvme"),
    (3, 3, "nvme", "cpu"),
]


@pytest.mark.parametrize("precision", [{}, {"bf16": {"enabled": True, "auto_cast": True}}], ids=["fp32", "bf16"])
@pytest.mark.slow
def test_the_state_moves_through_every_kind_of_layout_unchanged(ranks_of, transport, precision, tmp_path):
    case = WIDE.but(config=SCHEDULE | precision, loss=lambda m, turn: m(turn.floats(4, 7).to(m.head.bias.dtype)).sum())

    def load_train_and_save(rank, placement):
        engine = start_offloaded(case, *placement, tmp_path, rank, transport)
        loaded = engine.load_checkpoint(tmp_path / "run")[0] and state_of(engine)
        train_engine(engine, case, [engine.global_steps])
        engine.save_checkpoint(tmp_path / "run")
        return loaded, state_of(engine)

    saved = None
    for size, *placement in [*LAYOUTS, LAYOUTS[0]]:
        results = ranks_of(size).run(partial(load_train_and_save, placement=placement))
        for loaded, _ in results:
            assert_same_bits(loaded, saved)
        saved = results[0][1]
    assert saved["counters"][0] == len(LAYOUTS) + 1


def same_batches_on(size, case):
    """Six micro-batches a step, however many ranks share them."""
    loss = case.loss
    return case.but(accumulation=6 // size, loss=lambda m, t: loss(m, Turn(t.step, t.micro * size + t.rank, 0)))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("first", "second"), [(LAYOUTS[3], LAYOUTS[5]), (LAYOUTS[5], LAYOUTS[0])], ids=str)
def test_a_run_that_changes_layout_matches_plain_pytorch(ranks_of, name, first, second, tmp_path):
    def train(rank, layout, steps):
        case = same_batches_on(layout[0], OPTIMIZERS[name])
        engine = start_offloaded(case, *layout[1:], tmp_path, rank)
        engine.load_checkpoint(tmp_path / "run")
        weights = train_engine(engine, case, steps)
        engine.save_checkpoint(tmp_path / "run")
        return weights

    ranks_of(first[0]).run(lambda rank: train(rank, first, [0]))
    weights = ranks_of(second[0]).run(lambda rank: train(rank, second, [1, 2]))[-1]
    assert_same_weights(weights, train_plain(same_batches_on(1, OPTIMIZERS[name]), 1))


def test_an_unfinished_accumulation_goes_on_with_another_number_of_ranks(one, two, tmp_path):
    def half_a_step(rank, size, loads):
        engine = started(rank, Case(accumulation=4 // size), stage=2)
        engine.load_checkpoint(tmp_path)
        for micro in range(2 * loads + rank, 2 * loads + 2, size):
            engine.backward(squares(engine, Turn(0, micro, 0)))
            engine.step()
        engine.save_checkpoint(tmp_path)
        return engine.full_state_dict()

    two.run(lambda rank: half_a_step(rank, 2, False))
    [weights] = one.run(lambda rank: half_a_step(rank, 1, True))
    assert_same_weights(weights, train_plain(Case(accumulation=4, steps=1), 1))


def test_another_number_of_ranks_skips_and_repeats_no_sample(ranks_of, tmp_path):
    def take(rank, batches):
        engine, seen = started(rank, SMALL.but(config={"train_micro_batch_size_per_gpu": 2})), []
        engine.load_checkpoint(tmp_path)  # before the loader exists
        for indices in itertools.islice(engine.dataloader(range(30)), batches):
            engine.backward(squares(engine, Turn(0, 0, 0)))
            engine.step()
            engine.save_checkpoint(tmp_path, keep_last=1)
            seen += indices.tolist()
        return seen

    parts = [ranks_of(size).run(partial(take, batches=batches)) for size, batches in ((2, 2), (3, 3), (1, 9))]
    assert sorted(index for part in parts for seen in part for index in seen) == list(range(30))


def test_bf16_moments_resume_with_the_same_random_rounding(two, tmp_path):
    case = WIDE.but(config={"bf16": {"bf16_optimizer_states": True}})

    def run(rank):
        engine, resumed = trained(rank, case), started(rank, case)
        engine.save_checkpoint(tmp_path)
        resumed.load_checkpoint(tmp_path)
        assert_same_bits(train_engine(resumed, case), train_engine(engine, case))

    two.run(run)


class WithEverything(TiedLanguageModel):
    def __init__(self):
        super().__init__()
        self.blocks[0].requires_grad_(False)
        self.empty = nn.Parameter(torch.empty(0, 3))
        self.scalar = nn.Parameter(torch.randn(()))
        self.codes = nn.Parameter(torch.randint(99, (5,), dtype=torch.int8), requires_grad=False)
        self.register_buffer("table", torch.randn(3, 4).T)
        self.note = {"drawn": torch.rand(2).tolist()}

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


EVERYTHING = Case(WithEverything, next_token_loss)


def from_another_seed(rank, stage):
    return start(EVERYTHING.build(seed=7), {"zero_optimization": {"stage": stage}}, optimizer=EVERYTHING.optimizer)


@every_stage
def test_frozen_weights_buffers_and_extra_state_are_restored(two, three, stage, transport, tmp_path):
    def save(rank):
        train_engine(engine := start_case(EVERYTHING, 3 - stage, rank, transport), EVERYTHING)
        engine.save_checkpoint(tmp_path)
        return engine.full_state_dict()

    def load(rank):
        (engine := from_another_seed(rank, stage)).load_checkpoint(tmp_path)
        state = engine.full_state_dict()
        return state, next_token_loss(engine, Turn(0, 0, 0)).item()

    saved, plain = two.run(save)[0], EVERYTHING.build()
    plain.load_state_dict(saved)
    state, loss = three.run(load)[0]
    assert_same_bits(state, saved)
    assert loss == pytest.approx(next_token_loss(plain, Turn(0, 0, 0)).item(), rel=1e-6)


ODD_VIEWS = {
    "one value of a column": lambda: torch.randn(3, 4)[:1, 2],
    "one value, expanded": lambda: torch.randn(()).expand(1),
    "conjugate": lambda: torch.randn(3, dtype=torch.complex64).conj(),
    "negated": lambda: torch.randn(1, dtype=torch.complex64).conj().imag,
}


def test_buffers_that_are_odd_views_are_shared_saved_and_exported(two, tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = Stack(depth=1)
        for name, make in ODD_VIEWS.items():
            model.register_buffer(name, make())
        return model

    def values_of(buffers):
        return {name: buffers[name].tolist() for name in ODD_VIEWS}

    def run(rank):
        gathered = (first := start(build(rank), {})).gather_from_ranks(build(rank).conjugate)
        (unchanged := start(build(0), {})).save_checkpoint(tmp_path / "run")
        unchanged.export(tmp_path / "out")
        (loaded := start(build(5), {})).load_checkpoint(tmp_path / "run")
        return [values_of(each.module.state_dict()) for each in (first, loaded)], gathered[0].tolist()

    expected = two.run(lambda _: values_of(build(0).state_dict()))[0]
    assert two.run(run) == [([expected] * 2, expected["conjugate"])] * 2
    assert values_of(load_file(tmp_path / "out" / "model.safetensors")) == expected


def test_a_base_that_was_left_out_is_checked_by_its_hash(two, three, tmp_path):
    def save(rank):
        (engine := trained(rank, EVERYTHING)).save_checkpoint(tmp_path, exclude_frozen_parameters=True)
        return state_of(engine, ["momentum_buffer"])

    def load(rank):
        (same := started(rank, EVERYTHING, stage=1)).load_checkpoint(tmp_path)
        return state_of(same, ["momentum_buffer"]), refusal(from_another_seed(rank, 3).load_checkpoint, tmp_path)

    saved = two.run(save)[0]
    assert b"model/blocks.0" not in b"".join(path.read_bytes() for path in tmp_path.glob("*/shard-*"))
    for state, error in three.run(load):
        assert_same_bits(state, saved)
        assert "blocks.0.up.weight" in error and "base weights" in error


@pytest.mark.parametrize(
    ("option", "steps", "has_moments", "follows_schedule"),
    [
        ({"load_module_only": True}, 0, False, False),
        ({"load_optimizer_states": False}, 2, False, True),
        ({"load_lr_scheduler_states": False}, 2, True, False),
    ],
)
def test_deepspeeds_options_load_a_part(two, tmp_path, option, steps, has_moments, follows_schedule):
    def run(rank):
        (saved := trained(rank)).save_checkpoint(tmp_path, "tag")
        engine = started(rank)
        rate = (saved if follows_schedule else engine).optimizer.param_groups[0]["lr"]
        assert engine.load_checkpoint(tmp_path, **option) == (str(tmp_path / "tag"), {})
        assert_same_bits(engine.full_state_dict(), saved.full_state_dict())
        return engine.global_steps, any(engine.optimizer.state.values()), engine.optimizer.param_groups[0]["lr"] == rate

    assert two.run(run) == [(steps, has_moments, True)] * 2


def test_an_engine_that_has_moved_on_rolls_back(two, transport, tmp_path):
    def run(rank):
        train_engine(engine := start_case(SMALL, 3, rank, transport), SMALL)
        engine.save_checkpoint(tmp_path)
        first = train_engine(engine, SMALL)
        engine.backward(squares(engine, Turn(9, 0, rank)))
        engine.load_checkpoint(tmp_path)
        assert_same_bits(train_engine(engine, SMALL), first)

    two.run(run)


def test_an_engine_without_an_optimizer_loads_the_weights(two, tmp_path):
    def run(rank):
        (saved := trained(rank)).save_checkpoint(tmp_path)
        engine = start(SMALL.build(seed=5), {"zero_optimization": {"stage": 3}})
        engine.load_checkpoint(tmp_path)
        assert_same_bits(engine.full_state_dict(), saved.full_state_dict())

    two.run(run)


def test_a_users_scheduler_resumes_and_an_edited_rate_is_pointed_out(one, tmp_path):
    def run(rank):
        def make(rate):
            schedule = partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: 0.5**step)
            return start(SMALL.build(), {}, optimizer=partial(torch.optim.SGD, lr=rate), lr_scheduler=schedule)

        train_engine(saved := make(0.5), SMALL)
        saved.save_checkpoint(tmp_path)
        engine, warnings = make(0.1), collect_warnings()
        engine.load_checkpoint(tmp_path)
        train_engine(engine, SMALL)
        return engine.optimizer.param_groups[0]["lr"], warnings

    [(rate, [warning])] = one.run(run)
    assert rate == 0.5**5 and "lr to 0.1" in warning


def test_each_rank_gets_its_own_client_state_and_a_new_rank_gets_rank_0s(two, three, tmp_path):
    two.run(
        lambda rank: started(rank).save_checkpoint(tmp_path, client_state={"x": torch.ones(2, device=DEVICE) * rank})
    )
    states = three.run(lambda rank: started(rank).load_checkpoint(tmp_path)[1]["x"].tolist())
    assert states == [[0, 0], [1, 1], [0, 0]]


@pytest.mark.skipif(DEVICE != "cpu", reason="needs 12 devices")
@pytest.mark.slow
def test_twelve_shards_load_in_their_numeric_order(ranks_of, two, tmp_path):
    def save(rank):
        (engine := trained(rank, SMALL.but(steps=1))).save_checkpoint(tmp_path)
        return state_of(engine)

    def load(rank):
        (engine := started(rank)).load_checkpoint(tmp_path)
        return state_of(engine)

    saved = ranks_of(12).run(save)[0]
    ranks_of(12).close()
    assert_same_bits(two.run(load), [saved] * 2)
