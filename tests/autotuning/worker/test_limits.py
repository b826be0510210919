from unittest import mock

import pytest
import torch

from zerofit.autotuning.worker.gauge import CudaGauge
from zerofit.cli import arguments
from zerofit.launcher import memory

GIB = 2**30


def test_gpus_limit_leaves_torch_what_the_context_and_other_processes_do_not_hold():
    figures = {"mem_get_info": (68 * GIB, 80 * GIB), "memory_reserved": 10 * GIB, "max_memory_allocated": 7 * GIB}
    doubles = {name: mock.Mock(return_value=value) for name, value in figures.items()}
    with mock.patch.multiple(torch.cuda, set_per_process_memory_fraction=(cap := mock.Mock()), **doubles):
        gauge = CudaGauge(device := torch.device("cuda", 1))
        gauge.enforce(42 * GIB)
        assert gauge.peak() == 9 * GIB
    cap.assert_called_once_with(0.5, device)


def test_largest_worker_goes_when_the_host_is_nearly_full_whatever_the_limit(monkeypatch):
    free = iter([20 * GIB, 2 * GIB, GIB // 2])
    monkeypatch.setattr(memory, "free_host_bytes", lambda: next(free))
    monkeypatch.setattr(memory, "resident_bytes", lambda pid, peak: pid * GIB)
    watch = memory.MemoryWatch(100 * GIB)
    assert [watch.offenders({0: 3, 1: 9}) for _ in range(2)] == [{}, {1: 9 * GIB}]


def test_sizes_and_times_need_units_that_make_sense():
    assert [arguments.size(text) for text in ("80GiB", "1.5g", "500 MB")] == [80 * GIB, 1.5 * GIB, 5 * 10**8]
    assert [arguments.duration(text) for text in ("90", "90s", "1.5m", "2h")] == [90, 90, 90, 7200]
    for read, text in (
        (arguments.size, "80"),
        (arguments.size, "0GiB"),
        (arguments.duration, "m"),
        (arguments.duration, ""),
    ):
        with pytest.raises(Exception, match="is not a"):
            read(text)
