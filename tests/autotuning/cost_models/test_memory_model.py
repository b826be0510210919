from dataclasses import replace

import pytest

from tests.autotuning.driver.test_search import GIB, Cluster
from zerofit.autotuning.cost_models.memory_model import MemoryModel


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_activations_on_disk_pass_through_buffers_in_the_hosts_memory(device):
    cluster = Cluster()
    recomputed = replace(cluster.survey.candidate, recomputation=1)
    model = MemoryModel(replace(cluster.survey, device=device), cluster.trial(recomputed, True, 80 * GIB), [])
    more = model.peak(replace(recomputed, offload_activations="nvme")).mean - model.peak(recomputed).mean
    assert more == (16 * 2**20 if device == "cpu" else 0)
