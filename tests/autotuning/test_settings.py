"""A candidate that is written into a config, however that was spelled, is read back as it was."""

import pytest

from zerofit.autotuning.candidates import Candidate, MeshSizes, Sharding
from zerofit.autotuning.settings import candidate_in, with_candidate
from zerofit.config import load_config

BASES = [
    {},
    {"tiling": True, "compile": True, "activation_checkpointing": {"keep": "matmuls"}, "sequence_parallel_size": 2},
    {"tensor_parallel": {"autotp_size": 2}, "compile": {"disable": True}, "pipeline": False},
    {"expert_parallel": {"autoep_size": 4}, "activation_checkpointing": {"cpu_checkpointing": True}},
    {"expert_parallel": {"enabled": False}, "pipeline": {"stages": 4, "cuts": [1, 2, 3]}},
]
CANDIDATES = [
    Candidate(Sharding(1), 2, 4, 0),
    Candidate(Sharding(3, unsharded_units=3, mesh=MeshSizes(2, 1, 1, 2)), 2, 4, 1, "attention", "nvme", "loss", True),
    Candidate(Sharding(2, mesh=MeshSizes(1, 2, 2, 1)), 2, 4, 0.5, "none", "cpu", "all"),
]


@pytest.mark.parametrize("candidate", CANDIDATES, ids=str)
@pytest.mark.parametrize("base", BASES)
def test_round_trip(base, candidate):
    settings = with_candidate(load_config(base), candidate, 8 // candidate.mesh.ranks_per_batch, "/swap")
    assert candidate_in(load_config(settings), 8) == candidate
