import errno
import fcntl
import os
import resource
import signal
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from tests.engine.step.test_precision import train_with_master_weights
from tests.support.models import Block, Stack, TiedLanguageModel, Weights, next_token_loss
from tests.support.parity import (
    Case,
    Turn,
    adamw,
    assert_same_bits,
    assert_same_weights,
    sgd,
    squares,
    start_case,
    train_engine,
    train_plain,
)
from tests.support.ranks import DEVICE, Raised, after_task, start
from tests.support.tiers import LateDevice, every_placement, offloading, play_a_gpu
from tests.support.transports import TRANSPORTS
from tests.zero import test_diverging_ranks
from tests.zero.grads import test_gradients
from tests.zero.params import test_autograd
from tests.zero.step.test_full_tensors import (
    ADAMW,
    LayerwiseSGD,
    Linearised,
    TextbookShampoo,
    exact_gradients,
    with_adamw,
)
from zerofit import ConfigError, ZerofitError
from zerofit.config import load_config
from zerofit.device import Transfer
from zerofit.engine.build import capacity
from zerofit.zero.step.streamed_update import round_stochastically

# Each matrix is larger than a chunk, and than a shard.
WIDE = Case(partial(Stack, block=partial(Block, hidden=700), depth=3), optimizer=adamw, accumulation=2, clip=0.25)
simulated = pytest.mark.skipif(DEVICE != "cpu", reason="uses the double of the device layer")


def start_offloaded(case, stage, state, weights, folder, rank, transport=TRANSPORTS[0]):
    play_a_gpu()
    return start_case(case.but(config=case.config | offloading(state, weights, folder)), stage, rank, transport)


def train_offloaded(ranks, case, *placement, transport=TRANSPORTS[0]):
    return ranks.run(lambda rank: train_engine(start_offloaded(case, *placement, rank, transport), case))[-1]


OPTIMIZERS = {
    "AdamW": WIDE,
    "SGD": WIDE.but(optimizer=sgd),
    "NAdam, which has no kernel": WIDE.but(optimizer=partial(torch.optim.NAdam, eps=1e-4)),
    "Adagrad, which starts with state": WIDE.but(optimizer=partial(torch.optim.Adagrad, initial_accumulator_value=0.1)),
    "Adafactor": WIDE.but(optimizer=torch.optim.Adafactor),
    "Muon": Case(
        Linearised,
        exact_gradients,
        with_adamw(partial(torch.optim.Muon, lr=0.01)),
        config={"optimizer": {"type": "Muon", "params": ADAMW}},
    ),
    "Shampoo": Case(
        TiedLanguageModel,
        next_token_loss,
        with_adamw(partial(TextbookShampoo, block=8, interval=2, damping=0.01)),
        config={
            "optimizer": {"type": "Shampoo", "params": {**ADAMW, "block_size": 8, "root_interval": 2, "damping": 0.01}}
        },
    ),
}


@every_placement
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_placement_matches_plain_pytorch(two, transport, tmp_path, stage, state, weights, name):
    actual = train_offloaded(two, OPTIMIZERS[name], stage, state, weights, tmp_path, transport=transport)
    assert_same_weights(actual, train_plain(OPTIMIZERS[name], 2))


@every_placement
@pytest.mark.parametrize("size", [1, 3])
def test_bf16_matches_master_weights_kept_by_hand(ranks_of, tmp_path, stage, state, weights, size):
    case = Case(
        TiedLanguageModel,
        next_token_loss,
        accumulation=2,
        clip=0.25,
        config={"bf16": {"enabled": True}, "communication_data_type": "fp32"},
    )
    actual = train_offloaded(ranks_of(size), case, stage, state, weights, tmp_path)
    assert_same_weights(actual, train_with_master_weights(case, size, torch.bfloat16, 1))


UNUSUAL = {
    "a row in each backward": Case(
        lambda: Weights(w=(3, 50)), lambda m, turn: [m(w=test_gradients.one_row(row, turn)) for row in range(3)]
    ),
    **{name: test_diverging_ranks.CASES[name] for name in ("each rank another block, by step", "opposite orders")},
    **{
        name: test_autograd.CASES[name]
        for name in (
            "forward clamps through .data",
            "view of a weight kept across steps",
            "frozen base with adapters under checkpointing, reentrant=True",
            "block used twice under checkpointing, reentrant=True",
        )
    },
}


@pytest.mark.parametrize("tier", ["cpu", "nvme"])
@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_models_match_with_everything_offloaded(several, tmp_path, tier, name):
    assert_same_weights(
        train_offloaded(several, UNUSUAL[name], 3, tier, tier, tmp_path), train_plain(UNUSUAL[name], several.size)
    )


@pytest.mark.parametrize("tier", ["cpu", "nvme"])
@pytest.mark.parametrize(("optimizer", "key"), [(torch.optim.AdamW, "exp_avg"), (torch.optim.Adafactor, "row_var")])
def test_offloaded_tensors_can_be_read_and_written(two, tmp_path, tier, optimizer, key):
    case, name = (
        WIDE.but(
            optimizer=partial(optimizer, lr=0),
            accumulation=1,
            clip=0,
            config={"bf16": {"enabled": True, "auto_cast": True}},
        ),
        "blocks.1.up.weight",
    )

    def run(rank):
        engine = start_offloaded(case, 3, tier, tier, tmp_path, rank)
        train_engine(engine, case)
        engine.backward(squares(engine, Turn(0, 0, rank)))
        engine.module.head.zero_grad()
        for kind in ("weight", key, "gradient"):
            engine.set_full_tensor(name, kind, value := torch.full_like(engine.full_tensor(name, kind), 1 + 2**-12))
            assert torch.equal(engine.full_tensor(name, kind), value)
        gradients = [engine.full_tensor(p, "gradient") for n, p in engine.module.named_parameters() if "head" not in n]
        with engine.gathered(engine.module.head):
            engine.module.head.bias.data.fill_(3)
        engine.step()
        assert engine.get_global_grad_norm() == pytest.approx(
            torch.cat([g.flatten() for g in gradients]).double().norm().item()
        )
        assert engine.full_tensor("head.bias").eq(3).all() and engine.full_tensor(name).eq(1 + 2**-12).all()

    two.run(run)


@simulated
@pytest.mark.parametrize("skipped", range(6, 70, 9))  # not the 14th, a wrong prefetch that nothing reads
def test_double_notices_a_copy_that_is_not_waited_for(one, tmp_path, skipped):
    expected = train_offloaded(one, WIDE, 3, "cpu", "cpu", tmp_path)

    def run(rank):
        copy, calls = LateDevice.copy, iter(range(10_000))

        def one_is_not_waited_for(*arguments):
            transfer = copy(*arguments)
            return Transfer() if next(calls) == skipped else transfer

        after_task(mock.patch.object(LateDevice, "copy", one_is_not_waited_for))
        with pytest.raises(AssertionError, match="not equal"):
            assert_same_bits(train_engine(start_offloaded(WIDE, 3, "cpu", "cpu", tmp_path, rank), WIDE), expected)

    one.run(run)


@simulated
@every_placement
def test_bytes_lie_in_the_tiers_that_the_config_names_and_the_plan_knows_them(two, tmp_path, stage, state, weights):
    case = WIDE.but(config={"bf16": {"enabled": True, "auto_cast": True}})

    def run(rank):
        train_engine(engine := start_offloaded(case, stage, state, weights, tmp_path, rank), case)
        return engine.memory_report().rows

    tier, rows = {"none": "device", "cpu": "host", "nvme": "disk"}, two.run(run)[0]
    expected = {"weights": weights, "gradients": state if stage > 1 else "none", "master": state, "optimizer": state}
    assert {row.kind: row.tier for row in rows if row.kind != "pool"} == {
        kind: tier[at] for kind, at in expected.items()
    }
    assert all(row.planned == row.measured for row in rows if row.kind != "optimizer")


def swap_of(engine):
    return engine._model().tiers.swap


def test_step_moves_no_more_than_it_must(one, tmp_path):
    def run(rank):
        engine = start_offloaded(case := WIDE.but(accumulation=1), 3, "nvme", "nvme", tmp_path, rank)
        train_engine(engine, case)
        swap, size = swap_of(engine), engine.memory_report().rows[0].measured
        before = swap.bytes_read, swap.bytes_written
        engine.backward(squares(engine, Turn(0, 0, 0)))
        engine.step()
        # Weights for forward and backward; then gradient, weights and two moments in, and all but the first out.
        assert 5 * size < swap.bytes_read - before[0] <= 6 * size and swap.bytes_written - before[1] == 4 * size

    one.run(run)


@pytest.mark.parametrize("lacking", ["a compiler", "direct I/O"])
def test_disk_offload_works_without(two, tmp_path, lacking):
    def run(rank):
        no_direct_io = mock.patch.object(fcntl, "fcntl", side_effect=OSError(errno.EINVAL, "no"))
        after_task(no_direct_io if lacking == "direct I/O" else mock.patch.dict(os.environ, ZEROFIT_OPS="0"))
        engine = start_case(WIDE.but(config=offloading("nvme", "nvme", tmp_path)), 3, rank, TRANSPORTS[0])
        assert not swap_of(engine).is_direct if lacking == "direct I/O" else engine.kernels == "pytorch"
        return train_engine(engine, WIDE)

    assert_same_weights(two.run(run)[0], train_plain(WIDE, 2))


def test_two_jobs_share_a_swap_folder_and_leave_nothing_in_it(two, three, tmp_path):
    def swap_files():
        return [
            path
            for path in Path("/proc/self/fd").iterdir()
            if path.exists() and str(path.resolve()).startswith(str(tmp_path))
        ]

    def run(rank):
        train_engine(
            first := start_case(WIDE, 3, rank, TRANSPORTS[0]), WIDE, [0]
        )  # CUDA and autograd start their threads
        first.destroy()
        before = psutil.Process().num_threads()
        engines = [start_offloaded(WIDE, 3, "nvme", "nvme", tmp_path, rank) for _ in range(2)]
        results = [train_engine(engine, WIDE, [step]) for step in range(3) for engine in engines]
        assert [path.stat().st_mode & 0o777 for path in swap_files()] == [0o600] * 2 and not list(tmp_path.iterdir())
        for engine in engines:
            engine.destroy()
        assert not swap_files() and psutil.Process().num_threads() <= before
        return results[-2:]

    assert_same_weights(two.run(run)[0], [train_plain(WIDE, 2)] * 2)
    killed = three.attempt(
        lambda rank: start_offloaded(WIDE, 3, "nvme", "nvme", tmp_path, rank) and os.kill(os.getpid(), signal.SIGKILL)
    )
    assert "Died" in str(killed) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", "cannot be written (No such file"),
        ("read-only", "cannot be written"),
        ("full", "has no room for a swap file"),
    ],
)
def test_bad_swap_folder_on_one_rank_is_named_on_all_before_the_model_is_touched(two, tmp_path, fault, message):
    folder = {"missing": tmp_path / "absent", "read-only": Path("/proc/self"), "full": tmp_path}[fault]

    def run(rank):
        model = WIDE.build()
        if rank and fault == "full":
            after_task(mock.patch.object(os, "posix_fallocate", side_effect=OSError(errno.ENOSPC, "No space left")))
        after_task(mock.patch.object(capacity, "free_disk_bytes", return_value=None))
        with pytest.raises(ZerofitError) as raised:
            start_offloaded(WIDE.but(model=lambda: model), 3, "nvme", "nvme", folder if rank else tmp_path, rank)
        assert_same_bits(model.state_dict(), WIDE.build().state_dict())
        return str(raised.value)

    assert all(f"nvme_path {folder} {message}" in text for text in two.run(run))


@pytest.mark.parametrize("ops", ["1", "0"])
@pytest.mark.parametrize(
    ("fault", "message"), [("short read", "read (the file ended early)"), ("failed write", "written (File too large)")]
)
@pytest.mark.usefixtures("new_ranks")  # the size limit also holds for the pool's store, which grows with each test
def test_disk_error_in_mid_run_is_named_on_every_rank(two, tmp_path, ops, fault, message):
    def run(rank):
        after_task(mock.patch.dict(os.environ, ZEROFIT_OPS=ops))
        train_engine(engine := start_offloaded(WIDE, 3, "nvme", "nvme", tmp_path, rank), WIDE)
        if rank and fault == "short read":
            os.ftruncate(swap_of(engine).descriptor, 4096)
        elif rank:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        train_engine(engine, WIDE)

    for raised in two.attempt(run):
        assert isinstance(raised, Raised) and f"The swap file in {tmp_path} could not be {message}" in raised.message


def test_optimizer_that_must_see_a_step_whole_is_refused_on_disk_and_runs_on_the_host(two, tmp_path):
    case = Case(optimizer=LayerwiseSGD)
    assert_same_weights(train_offloaded(two, case, 3, "cpu", "nvme", tmp_path), train_plain(case, 2))
    for raised in two.attempt(lambda rank: start_offloaded(case, 3, "nvme", "none", tmp_path, rank)):
        assert "LayerwiseSGD may need to see each step whole" in raised.message


def test_disk_without_a_folder_is_refused():
    with pytest.raises(ConfigError, match=r"offload_optimizer\.nvme_path is missing"):
        load_config({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "NVMe"}}})


def test_each_of_two_folders_holds_its_own_part_whatever_aio_says(two, tmp_path):
    def run(rank):
        config = offloading("nvme", "nvme", tmp_path) | {"aio": {"block_size": 10**5, "use_gds": True}}
        config["zero_optimization"]["offload_param"]["nvme_path"] = tmp_path / "weights"
        weights = train_engine(engine := start_case(WIDE.but(config=config), 3, rank, TRANSPORTS[0]), WIDE)
        tiers, shard = engine._model().tiers, engine.memory_report().rows[0].measured
        swaps = tiers.weights_swap, tiers.swap
        folders = [Path(f"/proc/self/fd/{swap.descriptor}").resolve().parent for swap in swaps]
        assert folders == [tmp_path / "weights", tmp_path] and all(swap.bytes_read for swap in swaps)
        assert os.fstat(tiers.weights_swap.descriptor).st_size == shard
        return weights

    (tmp_path / "weights").mkdir()
    assert_same_weights(two.run(run)[0], train_plain(WIDE, 2))


MIB = 2**20


@simulated
@pytest.mark.parametrize(
    ("device", "host", "disk", "config", "says"),
    [
        (
            None,
            800,
            None,
            {},
            ["1.0 GiB on the host (weights 256.0 MiB, gradients 256.0 MiB, optimizer 512.0 MiB", '"stage": 1.'],
        ),
        (400, 9000, None, {}, ["on the device", '"stage": 3, "offload_optimizer": {"device": "cpu"}.']),
        (None, 450, None, {}, ['"stage": 3, "offload_optimizer": {"device": "nvme"}.']),
        (None, 9000, 100, "nvme", ["on the disk", "but has 100.0 MiB"]),
        (None, 10, None, {}, ["No setting fits"]),
    ],
)
def test_plan_that_does_not_fit_is_refused_with_what_would(two, tmp_path, device, host, disk, config, says):
    def model():
        with torch.device("meta"):
            return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(64)))

    def run(rank):
        if device:
            play_a_gpu()
            after_task(mock.patch.object(LateDevice, "free_bytes", lambda _: device * MIB))
        after_task(mock.patch.object(capacity, "free_host_bytes", return_value=2 * host * MIB))
        after_task(mock.patch.object(capacity, "free_disk_bytes", return_value=disk and 2 * disk * MIB))
        built = torch.nn.ModuleDict({"layers": torch.nn.ModuleList(model())})
        with pytest.raises(ZerofitError, match="does not fit") as raised:
            start(built, offloading("nvme", "none", tmp_path, stage=2) if config else {}, optimizer=adamw)
        assert all(p.is_meta for p in built.parameters())
        return str(raised.value)

    for message in two.run(run):
        assert all(part in message for part in says), message


def test_stochastic_rounding_keeps_the_mean_exactly():
    noise, rounded = torch.arange(1 << 16, dtype=torch.int32), torch.empty(1 << 16, dtype=torch.bfloat16)
    for value in (1.001, -0.3, 0.0, 2.0, float("inf")):
        round_stochastically(torch.full((1 << 16,), value), noise, rounded)
        assert rounded.double().mean() == torch.tensor(value) and len(rounded.unique()) <= 2


@pytest.mark.parametrize(("stage", "state"), [(0, "none"), (3, "none"), (2, "cpu"), (3, "nvme")])
def test_bf16_moments_take_half_the_bytes_and_still_decay(two, tmp_path, stage, state):
    case = Case(lambda: Weights(w=8192), optimizer=torch.optim.AdamW, config={"bf16": {"bf16_optimizer_states": True}})

    def run(rank):
        engine = start_offloaded(case, stage, state, "none", tmp_path, rank)
        for step in range(60):
            engine.backward(engine(w=0.0 if step else 1.0))
            engine.step()
        (row,) = (row for row in engine.memory_report().rows if row.kind == "optimizer")
        assert row.planned == row.measured == 2 * 2 * 8192 // (2 if stage else 1)
        return engine.full_tensor("w", "exp_avg_sq"), engine.full_state_dict()["w"]

    (square, weights), (_, other) = two.run(run)
    assert square.mean().item() == pytest.approx(0.001 * 0.999**59, rel=5e-3)  # to the nearest it would stay at 0.001
    assert torch.equal(weights, other)


def test_fit_counts_whole_tensors_and_credits_state_that_exists_already(one):
    def run(rank):
        model = Weights(w=MIB).to(DEVICE)
        with mock.patch.object(capacity.Capacity, "shortage", autospec=True, return_value=None) as shortage:
            start(Weights(w=MIB), {}, optimizer=LayerwiseSGD)
            assert shortage.call_args.args[1]["whole tensors", "device"] == 8 * MIB
            model(w=1.0).backward()
            (optimizer := adamw(model.parameters())).step()
            with mock.patch.object(capacity, "free_host_bytes", return_value=0):
                start(model, {}, optimizer=optimizer)
            assert DEVICE != "cpu" or shortage.call_args.args[0].host == 16 * MIB + 4

    one.run(run)


def test_state_on_disk_is_read_whole_under_a_default_device(two, tmp_path):
    case = Case(optimizer=adamw)

    def run(rank):
        train_engine(engine := start_offloaded(case, 3, "nvme", "nvme", tmp_path, rank), case)
        expected = engine.full_tensor("head.bias", "exp_avg")
        with torch.device(DEVICE):
            assert_same_bits(engine.full_tensor("head.bias", "exp_avg"), expected)

    two.run(run)
