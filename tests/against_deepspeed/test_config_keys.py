"""Every key that the installed DeepSpeed reads is a setting, a hint or refused here. A failure lists the others."""

import inspect
import typing

import deepspeed
import pydantic
import pytest
import torch
from deepspeed.autotuning import constants as autotuning
from deepspeed.runtime import config as theirs
from deepspeed.runtime import lr_schedules

from zerofit.config.optimizers import OptimizerConfig, SchedulerConfig
from zerofit.config.reference import _section_in
from zerofit.config.schema import Config
from zerofit.config.section import Kind, kind_of


class Spy(dict):
    """A section that claims every inner section, and notes each key that is looked for."""

    def __init__(self, seen, path=""):
        self.seen, self.path = seen, path

    def get(self, key, default=None):
        self.seen.add(self.path + key)
        return Spy(self.seen, f"{self.path}{key}.") if isinstance(default, dict) else default

    def __contains__(self, key):
        self.seen.add(self.path + key)
        return False

    def keys(self):
        return self


def fields_of(model, path):
    for name, field in model.model_fields.items():
        yield from (f"{path}.{key}" for key in (name, field.alias) if key)
        for inner in (field.annotation, *typing.get_args(field.annotation)):
            if inspect.isclass(inner) and issubclass(inner, pydantic.BaseModel):
                yield from fields_of(inner, f"{path}.{name}")


def constants_of(module, path, leave_out=()):
    named = {name: value for name, value in vars(module).items() if isinstance(value, str) and name.isupper()}
    with_default = (value for name, value in named.items() if f"{name}_DEFAULT" in vars(module))
    return {f"{path}.{key}" for key in with_default if key != path and key not in leave_out}


def their_keys():
    seen = set()
    parsed = object.__new__(theirs.DeepSpeedConfig)
    parsed._initialize_params(Spy(seen))
    models = {
        "zero_optimization": parsed.zero_config,
        "fp16": parsed.float16_config,
        "bf16": parsed.bfloat16_config,
        "compile": parsed.compile_config,
        "tensor_parallel": parsed.tensor_parallel_config,
        **{name: getattr(parsed.monitor_config, name) for name in type(parsed.monitor_config).model_fields},
    }
    runtime = deepspeed.runtime
    return (
        seen
        | {key for path, model in models.items() for key in fields_of(type(model), path)}
        | {f"aio.{key}" for key in parsed.aio_config}
        | {f"checkpoint.{key}" for key in parsed.checkpoint_config}
        | {f"torch_autocast.{key}" for key in ("enabled", "dtype", "lower_precision_safe_modules")}
        | constants_of(runtime.activation_checkpointing.config, "activation_checkpointing")
        | constants_of(deepspeed.profiling.constants, "flops_profiler")
        | constants_of(autotuning, "autotuning", leave_out=("profile", "num_params", "hidden_size", "num_layers"))
        | set(theirs._REMOVED_TOP_LEVEL_CONFIG_KEYS)
        | {f"zero_optimization.{key}" for key in theirs._REMOVED_ZERO_CONFIG_KEYS}
    )


def is_classified(path, section=Config):
    """What is inside a hint or a refused section is of that kind too."""
    key, _, rest = path.partition(".")
    if key not in section.spellings():
        return False
    field = section.keys()[section.spellings()[key]]
    return not rest or kind_of(field) is not Kind.SETTING or is_classified(rest, _section_in(field))


def test_every_config_key_is_classified():
    keys = their_keys()
    assert {"zero_optimization.offload_param.max_in_cpu", "aio.use_gds", "autotuning.fast", "timers"} <= keys
    assert sorted(key for key in keys if not is_classified(key)) == []


def arguments_of(*classes):
    return {name for cls in classes for name in list(inspect.signature(cls).parameters)[1:]}


def optimizer_keys():
    from deepspeed.ops import adagrad, adam, lamb, lion

    engine = deepspeed.DeepSpeedEngine
    return {
        "Adam": arguments_of(adam.FusedAdam, adam.DeepSpeedCPUAdam) | {"torch_adam", "foreach", "max_grad_norm"},
        "Lamb": arguments_of(lamb.FusedLamb),
        "Lion": arguments_of(lion.FusedLion, lion.DeepSpeedCPULion),
        "Adagrad": arguments_of(adagrad.DeepSpeedCPUAdagrad, torch.optim.Adagrad),
        "SGD": arguments_of(torch.optim.SGD),
        "Muon": {*engine._MUON_HALF_KEYS, *engine._ADAM_HALF_KEYS, "muon_lr", "adam_lr", "adam_w_mode", "torch_adam"},
    }


def test_every_optimizer_parameter_is_classified():
    missing = {name: keys - set(OptimizerConfig.TYPES[name].spellings()) for name, keys in optimizer_keys().items()}
    assert {name: keys for name, keys in missing.items() if keys} == {}
    offered = {name.lower() for name in OptimizerConfig.TYPES}
    assert set(theirs.DEEPSPEED_OPTIMIZERS) - offered == {"muadam", "muadamw", "musgd"}  # refused by name


@pytest.mark.parametrize("name", lr_schedules.VALID_LR_SCHEDULES)
def test_every_scheduler_parameter_is_classified(name):
    assert arguments_of(getattr(lr_schedules, name)) - set(SchedulerConfig.TYPES[name].spellings()) == set()
