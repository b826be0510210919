"""The keys for long sequences."""

import pytest

from zerofit import ConfigError
from zerofit.config import load_config
from zerofit.config.loading import settings_of


@pytest.mark.parametrize(
    ("section", "enabled", "device"),
    [
        ({"offload": {"device": "CPU"}}, True, "cpu"),
        ({"keep": "attention"}, True, "none"),
        ({"offload": {"device": "none"}, "keep": "none"}, False, "none"),
        ({"enabled": False, "offload": {"device": "cpu"}}, False, "cpu"),
        ({"cpu_checkpointing": True}, False, "cpu"),
        ({"cpu_checkpointing": "true", "enabled": True}, True, "cpu"),
        ({"cpu_checkpointing": True, "offload": {"device": "nvme", "nvme_path": "."}}, True, "nvme"),
        ({"cpu_checkpointing": False}, False, "none"),
        ({"cpu_checkpointing": "auto"}, False, "none"),
    ],
)
def test_what_turns_on_recomputation_and_offload(section, enabled, device):
    config = load_config({"activation_checkpointing": section})
    for each in (config, load_config(settings_of(config))):
        found = each.activation_checkpointing
        assert (found.enabled, found.offload.device, each.keys_to_fill()) == (enabled, device, [])


@pytest.mark.parametrize("off", [0, 1, False, None, "none"])
def test_a_sequence_size_that_asks_for_nothing_is_one(off):
    assert load_config({"sequence_parallel_size": off}).sequence_parallel_size == 1


def test_the_global_batch_counts_groups():
    config = load_config({"sequence_parallel_size": 2, "tensor_parallel": {"size": 2}, "train_batch_size": 6})
    assert config.batch_sizes(8).micro == 3 and config.mesh_shape(8, 8).shard == 4


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"tiling": {"mlp": True, "loss_tile_size": 9}}, "because tiling.loss is not true: tiling.loss_tile_size"),
        ({"activation_checkpointing": {"enabled": False, "keep": "matmuls"}}, "activation_checkpointing.keep"),
        ({"activation_checkpointing": {"offload": {"device": "cpu", "nvme_path": "."}}}, "offload.nvme_path"),
    ],
)
def test_a_key_that_does_nothing_is_named(settings, says):
    (notice,) = load_config(settings).notices()
    assert says in " ".join(notice.split())


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"tiling": {"loss": True, "loss_tile_size": 0}}, "tiling.loss_tile_size"),
        ({"tiling": {"mpl": True}}, "mlp"),
        ({"activation_checkpointing": {"offload": {"device": "nvme"}}}, "offload.nvme_path"),
        ({"activation_checkpointing": {"offload": "cpu"}}, "activation_checkpointing.offload"),
        ({"activation_checkpointing": {"keep": "all"}}, "attention"),
        ({"sequence_parallel_size": -2}, "sequence_parallel_size"),
        (
            {"sequence_parallel_size": 2, "train_batch_size": 4, "train_micro_batch_size_per_gpu": "auto"},
            'A micro-batch size of "auto" cannot go with it',
        ),
    ],
)
def test_a_faulty_key_is_named(settings, says):
    with pytest.raises(ConfigError, match=says):
        load_config(settings)
