"""Configs that DeepSpeed accepts, with keys that do nothing in them or that are spelled the older way."""

import copy

import pytest

from zerofit import Config, ConfigError
from zerofit.config import load_config
from zerofit.config.loading import settings_of

HOST = {"device": "cpu", "pin_memory": False}


def zero(stage, **keys):
    return {"zero_optimization": {"stage": stage, **keys}}


# Each has a config, the plainer one that it amounts to, and the key that a notice names.
IDLE = {
    "weights offloaded at stage 2": (zero(2, offload_param=HOST), zero(2), "offload_param"),
    "a disk with no folder at stage 1": (zero(1, offload_param={"device": "nvme"}), zero(1), "offload_param"),
    "state offloaded at stage 0": (zero(0, offload_optimizer=HOST), {}, "offload_optimizer"),
    "offload with no stage": ({"zero_optimization": {"offload_param": {"device": "auto"}}}, {}, "offload_param"),
    "older offload at stage 0": (zero(0, cpu_offload=True), {}, "cpu_offload"),
    "older offload of weights at stage 2": (zero(2, cpu_offload_param=True), zero(2), "offload_param"),
    "quantised at stage 2": (zero(2, zero_quantized_nontrainable_weights=True), zero(2), "nontrainable_weights"),
    "null optimizer type": ({"optimizer": {"type": None}}, {}, "optimizer"),
    "optimizer with no type": ({"optimizer": {"params": {"rho": 1}}}, {}, "optimizer"),
    "empty scheduler": ({"scheduler": {}}, {}, "scheduler"),
    "null scheduler type": ({"scheduler": {"type": None, "params": {}}}, {}, "scheduler"),
    "no least scale, fp16 off": ({"fp16": {"enabled": False, "min_loss_scale": 0}}, {}, "fp16.min_loss_scale"),
    "auto, fp16 off": ({"fp16": {"enabled": False, "hysteresis": "auto"}}, {}, "fp16.hysteresis"),
    "no window, fixed scale": (
        {"fp16": {"enabled": True, "loss_scale": 128, "loss_scale_window": 0}},
        {"fp16": {"enabled": True, "loss_scale": 128}},
        "fp16.loss_scale_window",
    ),
    "fp32 autocast, off": ({"torch_autocast": {"enabled": False, "dtype": "float32"}}, {}, "torch_autocast.dtype"),
    "profiler off": ({"flops_profiler": {"enabled": False, "top_modules": 0}}, {}, "flops_profiler.top_modules"),
    "no tensor parallelism": (
        {"tensor_parallel": {"autotp_size": 0, "partition_config": {"layer_specs": [{}]}}},
        {},
        "partition_config",
    ),
    "aio with no disk": ({"aio": {"block_size": -1}}, {}, "aio.block_size"),
}
# These load as they are written.
NAMED = {
    "nvme_path": zero(2, offload_optimizer={"nvme_path": "swap"}),
    "offload_optimizer.ratio": zero(3, offload_optimizer={"device": "cpu", "ratio": 0.3}),
    "zero_hpz_partition_size": zero(3, zero_hpz_partition_size=8),
    "zero_quantized_weights": zero(2, zero_quantized_weights=True),
    "aio.queue_depth": {"aio": {"block_size": 1000000, "queue_depth": 4096}},
    "aio.use_gds is not used. Swap files go through host memory": {"aio": {"use_gds": True}},
    "bf16.bf16_master_weights_and_grads is not used. Master weights and gradients stay fp32": zero(2)
    | {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}},
    "fp16_master_weights_and_grads": zero(2) | {"fp16": {"enabled": True, "fp16_master_weights_and_grads": True}},
    "fp16.loss_scale": {"fp16": {"loss_scale": 128}},
    "wandb.project": {"wandb": {"enabled": False, "project": "mine"}},
    "pipeline": {"pipeline": {"stages": "auto", "activation_checkpoint_interval": 1}},
    "allgather_size": {"zero_optimization": True, "allgather_size": 5e8},
    "deterministic_mode is not used. Call torch": {"deterministic_mode": True},
    "adam_w_mode": {"optimizer": {"type": "AdamW", "params": {"adam_w_mode": False}}},
    "ns_method": {"optimizer": {"type": "Muon", "params": {"ns_method": "gram"}}},
    "fp32_optimizer_states": {"optimizer": {"type": "Adam", "params": {"fp32_optimizer_states": False}}},
}
OLDER = {
    "false": ({"zero_optimization": False}, zero(0)),
    "true": ({"zero_optimization": True}, zero(1)),
    "cpu_offload_param": (zero(3, cpu_offload_param=True), zero(3, offload_param={"device": "cpu"})),
    "null beside the older name": ({"bf16": None, "bfloat16": {"enabled": True}}, {"bf16": {"enabled": True}}),
    "null sections": (zero(3, offload_param=None, zenflow=None) | {"aio": None}, zero(3)),
    "negative clipping": ({"gradient_clipping": -1}, {"gradient_clipping": 0}),
}


def test_an_idle_key_is_named_and_changes_nothing():
    for name, (settings, plainer, key) in IDLE.items():
        before, config = copy.deepcopy(settings), load_config(settings)
        assert config.model_dump() == load_config(plainer).model_dump() == Config(**settings).model_dump(), name
        (notice,) = config.notices()
        assert "not used, because" in notice and notice.endswith(key), name
        assert settings == before and not config.keys_to_fill(), name


def test_a_key_that_cannot_change_the_result_is_named():
    for key, settings in NAMED.items():
        assert key in " ".join(load_config(settings).notices())


def test_an_older_spelling_is_the_newer_one():
    for name, (older, newer) in OLDER.items():
        config = load_config(older)
        assert config.model_dump() == load_config(newer).model_dump() and not config.notices(), name


def test_what_edits_a_config_finds_sections_and_idle_keys_in_its_settings():
    assert settings_of(load_config({"zero_optimization": True})) == zero(1)
    assert settings_of(load_config(zero(2, offload_param=HOST))) == zero(2, offload_param=HOST)


def test_offload_stays_while_the_stage_is_open():
    config = load_config(zero("auto", offload_param=HOST))
    assert config.zero_optimization.offload_param.device == "cpu" and not config.notices()


def test_aio_values_are_brought_to_what_direct_io_takes():
    config = load_config(
        zero(2, offload_optimizer={"device": "nvme", "nvme_path": "."})
        | {"aio": {"block_size": 5000, "queue_depth": 2048}}
    )
    assert (config.aio.block_size, config.aio.queue_depth, config.notices()) == (8192, 1024, [])


def test_param_dtype_is_accepted_where_it_agrees():
    assert not load_config({"bf16": {"enabled": True}, "data_types": {"param_dtype": "bfloat16"}}).notices()
    with pytest.raises(ConfigError, match=r'param_dtype is "bf16".* make the weights fp32'):
        load_config({"data_types": {"param_dtype": "bf16"}})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fp16": {"enabled": True, "min_loss_scale": 0}}, "fp16.min_loss_scale is 0"),
        ({"fp16": {"min_loss_scale": 0}, "torch_autocast": {"enabled": True, "dtype": "fp16"}}, "min_loss_scale is 0"),
        ({"fp16": {"enabled": "auto", "min_loss_scale": 0}}, "fp16.min_loss_scale is 0"),
        ({"fp16": {"enabled": False, "min_los_scale": 0}}, "fp16.min_los_scale is not a known key"),
        (zero(2, offload_param={"device": "cpu", "pin": True}), "offload_param.pin is not a known key"),
        (zero(2, offload_param={"device": "gpu"}), 'offload_param.device is "gpu"'),
        (zero(3, zero_quantized_nontrainable_weights=True), "does not offer this"),
        (zero(3, cpu_offload_param="perhaps"), "Use true or false"),
        ({"tensor_parallel": {"plan": {"up": "colwise"}}}, "tensor_parallel.size is missing"),
        ({"scheduler": {"type": "LambdaLR"}}, "pass your own to zerofit.initialize"),
        ({"scheduler": {"type": "StepLR"}}, "scheduler.params.step_size is missing"),
        ({"optimizer": {"type": "Adam", "params": {"amsgrad": True, "bias_correction": False}}}, "amsgrad is true"),
    ],
)
def test_a_fault_that_matters_or_may_be_a_slip_is_still_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        load_config(settings)
