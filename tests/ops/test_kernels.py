import itertools
import math
import mmap
import subprocess
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.ranks import DEVICE
from zerofit.ops import builder, fallback
from zerofit.ops.cuda_kernels import CudaKernels
from zerofit.ops.kernels import CpuKernels, load_kernels, open_library
from zerofit.ops.tables import Rule, Segment
from zerofit.ops.toolchain import cpu_recipe, find_cxx, instruction_sets

ADAM = (0.0, 0.999, 0.1, 0.99, 0.01, 0.05, 3.0, 1e-8)
KEEP = (0, 0, 0, 0, 0, 0)
SUBTRACT = (1, 0, 0, 0, 1, 0)
HALVES = [torch.bfloat16, torch.float16]
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="about the C++ kernels")


def cuda_on_cpu(folder):
    """The CUDA source, compiled for the CPU, with a stand-in for the driver. A misaligned access traps."""
    flags = (*cpu_recipe("").flags, "-O1", "-fno-strict-aliasing", f"-I{builder.SOURCES}")
    checks = ("-fsanitize=alignment,signed-integer-overflow,bounds", "-fsanitize-undefined-trap-on-error")
    if not (path := folder / "cuda-on-cpu.so").exists():
        subprocess.run([*find_cxx().command, *flags, *checks, Path(__file__).with_name("cuda_on_cpu.cpp"), "-o", path])
    library = open_library(path)

    def launch(name, blocks, threads, argument):
        assert blocks > 0 and threads <= 1024 and len(argument) <= 4096
        is_int8, is_sum = "quantise" in name, name == "sum_squares"
        runner = library.run_int8 if is_int8 else library.run_sum if is_sum else library.run_update
        assert runner(library[name], blocks, threads, argument) == len(argument), "the structs differ in size"

    return CudaKernels("cuda-on-cpu", torch.device("cpu"), launch)


@pytest.fixture(scope="module")
def own_kernels():
    return load_kernels(torch.device(DEVICE))


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    return cuda_on_cpu(tmp_path_factory.getbasetemp())


@pytest.fixture(params=["own_kernels", "emulated"] if DEVICE == "cpu" else ["own_kernels"])
def kernels(request):
    return request.getfixturevalue(request.param)


def adam_step(kernels, size, half, cuts=(), shift=0):
    """Everything that one update writes. `shift` moves all arrays off their alignment."""
    values = torch.randn(4, size, generator=torch.Generator().manual_seed(0))
    values[3].abs_()
    master, gradient, mean, square = (torch.cat([row[:shift], row]).to(DEVICE)[shift:] for row in values)
    copy = torch.cat([master[:shift], master]).to(half)[shift:]
    parts = [slice(*ends) for ends in itertools.pairwise([0, *cuts, size])]
    kernels.update(
        Rule.ADAM, [Segment(master[p], gradient[p], (mean[p], square[p]), copy[p], ADAM) for p in parts], 0.5
    )
    return master, mean, square, copy


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("shift", [0, 1, 3])
def test_any_chunking_and_any_alignment_give_the_same_bits(kernels, half, shift):
    cuts = [0, 1, 2, 17, 48, 111, 65536 + 111, 131072 + 113, *range(140_000, 140_300, 3)]
    expected = adam_step(kernels, 150_001, half)
    torch.testing.assert_close(adam_step(kernels, 150_001, half, cuts, shift), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("rule", "states"), [(Rule.ADAM, 2), (Rule.SGD, 1), (Rule.LION, 1)])
def test_bf16_state_is_the_fp32_state_rounded_without_bias_and_by_its_place_alone(kernels, rule, states):
    size = 1 << 17

    def stepped(seed, cuts=()):
        master, gradient = (torch.full((size,), value, device=DEVICE) for value in (1.0, 0.37))
        state = [torch.full_like(master, 0.75, dtype=None if seed is None else torch.bfloat16) for _ in range(states)]
        segments = [
            Segment(master[a:b], gradient[a:b], tuple(each[a:b] for each in state), None, ADAM, seed and seed + a)
            for a, b in itertools.pairwise([0, *cuts, size])
        ]
        kernels.update(rule, segments, 1.0)
        return master, *state

    (exact_master, *exact), (master, *rounded) = stepped(None), stepped(2**32 - 5)
    torch.testing.assert_close(master, exact_master)
    for low, wide in zip(rounded, exact, strict=True):
        below, above = low.unique().tolist()
        assert low.double().mean().item() == pytest.approx(wide[0].item(), abs=(above - below) / 100)
    torch.testing.assert_close(stepped(2**32 - 5, [1, 17, 70_001]), (master, *rounded), rtol=0, atol=0)
    assert not torch.equal(stepped(77)[1], rounded[0])


@on_cpu
def test_thread_count_does_not_change_a_bit(kernels, monkeypatch):
    def results(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        written = adam_step(kernels, 2_000_003, torch.bfloat16)
        return (*written, kernels.sum_squares(written[:3]))

    torch.testing.assert_close(results(5), results(1), rtol=0, atol=0)


@on_cpu
@pytest.mark.slow
def test_every_instruction_set_of_this_cpu_gives_the_same_bits(own_kernels):
    kernels, names = own_kernels, list(instruction_sets())
    expected = adam_step(kernels, 1001, torch.float16)
    for name in names[names.index(kernels.name.removeprefix("cpu-")) :]:
        other = CpuKernels(name)
        torch.testing.assert_close(adam_step(other, 1001, torch.float16), expected, rtol=0, atol=0)
        assert other.sum_squares(expected[:3]) == kernels.sum_squares(expected[:3])


@pytest.mark.parametrize("half", HALVES)
def test_rounding_to_16_bits_is_torchs_at_and_around_every_tie(kernels, half):
    exact = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(half).float()
    finite = exact[exact.isfinite()].double().sort().values
    ties = ((finite[1:] + finite[:-1]) / 2).float()
    edges = torch.tensor([65519.9, 65520.0, -65520.0, 3.4e38, 1e-45])
    values = torch.cat([finite.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), edges]).to(DEVICE)
    master, copy = torch.zeros_like(values), torch.zeros_like(values, dtype=half)
    kernels.update(Rule.SGD, [Segment(master, -values, (), copy, SUBTRACT)], 1.0)
    assert torch.equal(master, values) and torch.equal(copy, values.to(half))


@pytest.mark.parametrize("half", HALVES)
def test_written_16_bit_weight_replaces_its_master_and_others_keep_their_digits(kernels, half):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(half).to(DEVICE)
    copy = every[every.isfinite()]
    master = torch.full_like(copy, 1.0001, dtype=torch.float32)
    expected, by_fallback = torch.where(copy == 1, master, copy.float()), master.clone()
    fallback.adopt_written_weights(by_fallback, copy)
    kernels.update(Rule.SGD, [Segment(master, torch.zeros_like(master), (), copy, KEEP)], 1.0)
    assert torch.equal(master, expected) and torch.equal(by_fallback, expected)


@pytest.mark.parametrize("size", [0, 1, 31, 33, 65537, 3_000_001])
def test_sum_of_squares_matches_float64(kernels, size):
    values = torch.randn(size + 1, generator=torch.Generator().manual_seed(0)).to(DEVICE)[1:]
    expected = 2 * values.double().square().sum().item()
    assert kernels.sum_squares([values, values]).item() == pytest.approx(expected, rel=1e-12)
    assert fallback.sum_squares([values, values], values.device).item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("at", [0, 40, 99])
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, 3e38])
def test_sum_is_finite_exactly_if_every_element_is(kernels, at, value):
    values = torch.ones(100, device=DEVICE)
    values[at] = value
    assert kernels.sum_squares([values]).isfinite().item() == math.isfinite(value)


@on_cpu
@pytest.mark.slow
def test_more_than_2_to_the_31_elements(kernels):
    if psutil.virtual_memory().available < 12 * 2**30:  # asked now, as the pools of ranks have grown since collection
        pytest.skip("needs 12 GiB of free memory")
    size = 2**31 + 77

    def zeros():
        memory = mmap.mmap(-1, 4 * size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)  # unwritten pages cost nothing
        memory.madvise(getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL))
        return torch.frombuffer(memory, dtype=torch.float32)

    master, gradient, marks = zeros(), zeros(), [0, 2**31 - 1, 2**31, size - 1]
    gradient[marks] = torch.tensor([1.0, 2.0, 3.0, 4.0])
    assert kernels.sum_squares([gradient]) == 30
    kernels.update(Rule.SGD, [Segment(master, gradient, (), None, SUBTRACT)], 2.0)
    assert master[marks].tolist() == [-2, -4, -6, -8] and kernels.sum_squares([master]) == 120


def test_tensor_that_does_not_fit_is_refused_before_the_kernel_runs(kernels):
    four = torch.ones(4, device=DEVICE)
    for gradient in (four[:3], four.double(), four.repeat(2)[::2]):
        with pytest.raises(ValueError, match="4 contiguous"):
            kernels.update(Rule.SGD, [Segment(four, gradient, (), None, SUBTRACT)], 1.0)


@pytest.mark.parametrize("rule", Rule)
@pytest.mark.parametrize("half", [None, *HALVES])
def test_cuda_and_cpp_kernels_give_the_same_bits(own_kernels, emulated, rule, half):
    def run(kernels, device):
        master, gradient, *state = torch.rand(4, 70_008, generator=torch.Generator().manual_seed(0)).to(device)
        copy = half and master.to(half)
        kernels.update(rule, [Segment(master, gradient, state[: 1 + (rule == Rule.ADAM)], copy, (0.3,) * 8)], 0.5)
        return master, state, copy

    cuda, cpp = run(emulated, "cpu") if DEVICE == "cpu" else run(own_kernels, DEVICE), run(CpuKernels(), "cpu")
    torch.testing.assert_close(cuda, cpp, rtol=0, atol=0, check_device=False)


def test_sum_covers_more_tensors_than_one_launch_takes(kernels):
    tensors = [torch.ones(size, device=DEVICE) for size in (*[0] * 45, *range(100), 70_000)]
    assert kernels.sum_squares(tensors).item() == 4950 + 70_000
