import sys
from unittest import mock

import pytest
import torch

from zerofit.ops import cuda_kernels, nvrtc
from zerofit.ops.toolchain import OpUnavailable, cuda_recipe


@pytest.fixture(autouse=True)
def no_toolkit(tmp_path, monkeypatch):
    monkeypatch.setenv("ZEROFIT_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CUDA_HOME", raising=False)


def test_kernels_are_built_once_and_without_a_toolkit(tmp_path):
    cubin = nvrtc.find_or_build(cuda_recipe(9, 0))
    assert cubin.read_bytes().startswith(b"\x7fELF") and b"adam2_fp32_bf16" in cubin.read_bytes()
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".cubin", ".lock"]
    with mock.patch.object(nvrtc, "compile_source", side_effect=AssertionError):
        assert nvrtc.find_or_build(cuda_recipe(9, 0)) == cubin


def test_kernels_use_16_byte_accesses_and_no_local_memory():
    _, *entries = nvrtc.compile_source(cuda_recipe(8, 0), "PTX").decode().split(".entry ")
    assert len(entries) == 1 + 8 * 3 + 2 * 3 and not any(".local" in entry for entry in entries)
    for entry in entries:
        assert "ld.global.v4" in entry or entry.startswith("dequantise")
        assert "st.global.v4" in entry or entry.startswith(("sum_squares", "quantise"))


def test_compiler_that_does_not_know_the_gpu_is_reported():
    with pytest.raises(OpUnavailable, match=r"NVRTC [\d.]+ could not build cuda-sm_999"):
        nvrtc.find_or_build(cuda_recipe(99, 9))


def test_missing_bindings_are_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(OpUnavailable, match="pip install 'cuda-bindings"):
        nvrtc.find_or_build(cuda_recipe(9, 0))


def test_error_at_the_first_launch_means_the_fallback(monkeypatch):
    module = mock.Mock(**{"launch.side_effect": RuntimeError("cuLaunchKernel failed with CUDA_ERROR_INVALID_IMAGE.")})
    monkeypatch.setattr(cuda_kernels, "CudaModule", lambda *_: module)
    monkeypatch.setattr(nvrtc, "compile_source", lambda _: b"")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    with pytest.raises(OpUnavailable, match=r"do not run.*INVALID_IMAGE.*Delete .*cubin"):
        cuda_kernels.load_cuda_kernels(torch.device("cpu"))
