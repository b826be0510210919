"""Keys that do nothing in this config, because of its other keys.

DeepSpeed does not read such a key, so real files hold stale values in it. Each is named in a notice. One whose value
is out of range, is "auto", or would take effect is also left out before the config is validated.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from zerofit.config.activations import RecomputationConfig, TilingConfig
from zerofit.config.compiling import CompileConfig
from zerofit.config.monitors import FileSinkConfig, FlopsConfig, MonitorConfig, WandbConfig
from zerofit.config.offload import AioConfig, OffloadConfig
from zerofit.config.parallel import ExpertParallelConfig, PipelineConfig, TensorParallelConfig
from zerofit.config.precision import AutocastConfig, Fp16Config
from zerofit.config.section import Kind, Section, is_comment, is_off, kind_of
from zerofit.config.zero import ZeroConfig, lowest_stage

Data = dict[str, Any]

_SWITCHED: dict[str, type[Section]] = {
    "torch_autocast": AutocastConfig,
    "compile": CompileConfig,
    "flops_profiler": FlopsConfig,
    "csv_monitor": FileSinkConfig,
    "jsonl_monitor": FileSinkConfig,
    "tensorboard": FileSinkConfig,
    "wandb": WandbConfig,
}
_DYNAMIC_SCALE = ("initial_scale_power", "loss_scale_window", "hysteresis", "consecutive_hysteresis", "min_loss_scale")
_OFFLOADS = ("offload_optimizer", "offload_param")


class IdleKey(NamedTuple):
    path: str
    why: str


def set_aside(data: Data) -> list[IdleKey]:
    """It changes `data` itself, and copies each inner section before it changes that."""
    return [
        *_typeless(data),
        *_switched_off(data),
        *_experts(data),
        *_pipeline(data),
        *_loss_scale(data),
        *_offload(data),
        *_activations(data),
        *_disks(data),
    ]


def _copied(parent: Data, name: str) -> Data:
    """A section that can be edited. Anything else counts as an empty one, and is left for validation to name."""
    if not isinstance(parent.get(name), Mapping):
        return {}
    parent[name] = dict(parent[name])
    return parent[name]


def _unread(data: Data, name: str, cls: type[Section], keys: list[str], why: str) -> Iterator[IdleKey]:
    """Sound values stay, since a script may read them from the config."""
    section = _copied(data, name)
    for key in (key for key in keys if section.get(key) is not None):
        yield IdleKey(f"{name}.{key}", why)
        if not cls.peek(section, key) and not _is_of_another_type(cls, key, section[key]):
            del section[key]


def _is_of_another_type(cls: type[Section], key: str, value: Any) -> bool:
    """Such as a word for a number, which DeepSpeed refuses too."""
    try:
        cls.model_validate({key: value})
    except ValidationError as error:
        return any(finding["type"].endswith(("_parsing", "_type")) for finding in error.errors())
    return False


def _all_but(cls: type[Section], *switches: str) -> list[str]:
    """Hints have a notice of their own."""
    fields = cls.keys()
    spellings = cls.spellings().items()
    return [key for key, name in spellings if name not in switches and kind_of(fields[name]) is not Kind.HINT]


def _typeless(data: Data) -> Iterator[IdleKey]:
    for name in ("optimizer", "scheduler"):
        section = data.get(name)
        if not isinstance(section, Mapping) or section.get("type") is not None:
            continue
        if all(key in ("type", "params", "legacy_fusion") or is_comment(key) for key in section):  # and no "typ"
            del data[name]
            yield IdleKey(name, "it names no type")


def _switched_off(data: Data) -> Iterator[IdleKey]:
    monitor = MonitorConfig.peek(data.get("monitor"), "peak_tflops")
    for name, cls in _SWITCHED.items():
        switch = cls.peek(data.get(name), "enabled")
        if switch and not switch.model_dump()["enabled"]:
            # peak_tflops counts FLOPs too, in the profiler's step.
            read = ["profile_step"] if not monitor or monitor.peak_tflops else []
            yield from _unread(data, name, cls, _all_but(cls, "enabled", *read), "the section is not enabled")
    section = _copied(data, "tensor_parallel")
    sized = TensorParallelConfig.peek(section, "size", "autotp_size")
    lacks_size = (section.get("plan") or section.get("sequence_parallel")) and not {"size", "autotp_size"} & {*section}
    if sized and sized.size == 1 and not lacks_size:
        keys = _all_but(TensorParallelConfig, "size")
        yield from _unread(data, "tensor_parallel", TensorParallelConfig, keys, "the tensor-parallel size is 1")


def _experts(data: Data) -> Iterator[IdleKey]:
    section = data.get("expert_parallel")
    if section == {"autoep_size": 1}:  # as DeepSpeed's configs switch it off
        del data["expert_parallel"]
    elif is_off(section):
        data.pop("expert_parallel", None)
        for key, value in section.items() if isinstance(section, Mapping) else ():
            if not (is_off(value) or is_comment(key)):
                yield IdleKey(f"expert_parallel.{key}", "the section is not enabled")
    elif (sized := ExpertParallelConfig.peek(section, "size", "autoep_size")) and sized.size == 1:
        keys = ["modules"] * ("size" in sized.model_fields_set)
        yield from _unread(data, "expert_parallel", ExpertParallelConfig, keys, "the expert-parallel size is 1")


def _pipeline(data: Data) -> Iterator[IdleKey]:
    staged = PipelineConfig.peek(data.get("pipeline"), "stages")
    if staged and staged.stages == 1 and "stages" in staged.model_fields_set:
        keys = ["schedule", "virtual_stages", "cuts", "replicated"]
        yield from _unread(data, "pipeline", PipelineConfig, keys, "there is one pipeline stage")


def _loss_scale(data: Data) -> Iterator[IdleKey]:
    fp16 = Fp16Config.peek(data.get("fp16"), "enabled")
    autocast = AutocastConfig.peek(data.get("torch_autocast"), "enabled", "dtype")
    scale = Fp16Config.peek(data.get("fp16"), "loss_scale")
    if fp16 and autocast and not fp16.enabled and not (autocast.enabled and autocast.dtype == "fp16"):
        yield from _unread(data, "fp16", Fp16Config, _all_but(Fp16Config, "enabled"), "the section is not enabled")
    elif scale and scale.loss_scale:
        yield from _unread(data, "fp16", Fp16Config, list(_DYNAMIC_SCALE), "the loss scale is fixed")


def _offload(data: Data) -> Iterator[IdleKey]:
    zero = _copied(data, "zero_optimization")
    if not (staged := ZeroConfig.peek(zero, "stage")):
        return
    why = f"the stage is {staged.stage}"
    for name, least in zip(_OFFLOADS, (lowest_stage("cpu", "none"), lowest_stage("none", "cpu")), strict=True):
        section = _copied(zero, name)
        if staged.stage < least and str(section.get("device")).strip().lower() in ("cpu", "nvme", "auto"):
            zero[name] = {key: value for key, value in section.items() if key not in OffloadConfig.spellings()}
            yield IdleKey(f"zero_optimization.{name}", f"{why}, and it needs stage {least}")
    older = ZeroConfig.peek(zero, "cpu_offload")
    if staged.stage < 1 and older and older.cpu_offload:
        del zero["cpu_offload"]
        yield IdleKey("zero_optimization.cpu_offload", f"{why}, and it needs stage 1")
    if staged.stage < 3:
        persistence = [key for key in ZeroConfig.spellings() if key.endswith("persistence_threshold")]
        for key in ("unsharded_units", "zero_quantized_weights", "zero_quantized_nontrainable_weights", *persistence):
            if zero.get(key):
                yield from _unread(data, "zero_optimization", ZeroConfig, [key], f"{why}, and it needs stage 3")


def _activations(data: Data) -> Iterator[IdleKey]:
    for name in ("loss", "mlp"):
        switch = TilingConfig.peek(data.get("tiling"), name)
        if switch and not getattr(switch, name):
            yield from _unread(data, "tiling", TilingConfig, [f"{name}_tile_size"], f"tiling.{name} is not true")
    section = RecomputationConfig.peek(data.get("activation_checkpointing"), "enabled", "keep")
    if section and section.keep != "none" and not section.enabled:
        yield IdleKey("activation_checkpointing.keep", "the section is not enabled")


def _disks(data: Data) -> Iterator[IdleKey]:
    may_swap = False
    for outer, name in (*(("zero_optimization", name) for name in _OFFLOADS), ("activation_checkpointing", "offload")):
        section = _copied(_copied(data, outer), name)
        if str(section.get("device")).strip().lower() in ("nvme", "auto"):
            may_swap = True
        elif section.get("nvme_path"):
            yield IdleKey(f"{outer}.{name}.nvme_path", 'the device is not "nvme"')
    if not may_swap:
        yield from _unread(data, "aio", AioConfig, _all_but(AioConfig), "nothing is offloaded to a disk")
