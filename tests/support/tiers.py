"""A double of the device layer, and the configs that offload."""

import weakref
from unittest import mock

import pytest
import torch

from tests.support.ranks import DEVICE, after_task
from zerofit.device import Device, Transfer


class LateDevice(Device):
    """A CPU that plays a GPU: host memory is a tier of its own, and a copy between the two happens as late as its
    wait allows. Until then the target is NaN, and the source must not change."""

    has_host_tier = True
    copied_bytes = 0

    def __init__(self, compute):
        super().__init__(compute)
        self._host = weakref.WeakSet()

    def allocate_host(self, size, dtype, *, pinned):
        tensor = super().allocate_host(size, dtype, pinned=pinned)
        self._host.add(tensor.untyped_storage())
        return tensor.view(torch.uint8).fill_(0xFF).view(dtype)

    def is_host(self, tensor):
        return tensor.untyped_storage() in self._host

    def copy(self, target, source):
        if self.is_host(target) == self.is_host(source):
            return super().copy(target, source)
        LateDevice.copied_bytes += source.nbytes
        sent = source.clone()
        target.view(torch.uint8).fill_(0xFF)

        def finish():
            assert torch.equal(source.view(torch.uint8), sent.view(torch.uint8)), "the source changed during a copy"
            target.copy_(source)

        return Transfer(finish)


def play_a_gpu():
    """On a rank, before the engine starts."""
    if DEVICE == "cpu":
        after_task(mock.patch("zerofit.engine.build.builder.open_device", LateDevice))


def offloading(state, weights, folder, **zero):
    devices = {"offload_optimizer": state, "offload_param": weights}
    sections = {key: {"device": device, "nvme_path": str(folder)} for key, device in devices.items()}
    return {"zero_optimization": {"update_chunk_size": 2048, **sections, **zero}}


PLACEMENTS = [
    *((stage, state, "none") for stage in (1, 2, 3) for state in ("cpu", "nvme")),
    *((3, state, weights) for state in ("none", "cpu", "nvme") for weights in ("cpu", "nvme")),
]
every_placement = pytest.mark.parametrize(("stage", "state", "weights"), PLACEMENTS)
