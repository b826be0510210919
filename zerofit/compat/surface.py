"""Every name of DeepSpeed's that is offered, by module, and what to use for those that are not."""

VERSION = "0.20.3+zerofit"
"""The release whose behaviour is followed. Hugging Face turns features on by it."""
MAJOR, MINOR, PATCH = map(int, VERSION.partition("+")[0].split("."))
GIT_HASH = GIT_BRANCH = "zerofit"
OPS: dict[str, bool] = {}
"""Which of DeepSpeed's own compiled ops can be loaded: none."""


def _from(home: str, names: str) -> dict[str, str]:
    """`theirs=ours` renames one."""
    module = home if "." in home else f"zerofit.compat.{home}"
    return {name.partition("=")[0]: f"{module}:{name.rpartition('=')[2]}" for name in names.split()}


_ZERO = _from("zero", "Init GatheredParameters register_external_parameter") | _from("parameters", "ZeroParamStatus")
_GENERATION = _from("zero", "unwrap_model_for_generation")
_LEAF_MODULES = _from(
    "leaf_modules",
    """set_z3_leaf_module set_z3_leaf_modules set_z3_leaf_modules_by_name set_z3_leaf_modules_by_suffix
    unset_z3_leaf_modules get_z3_leaf_modules z3_leaf_module""",
)
_ON_DEVICE = _from("utils", "OnDevice")
_CONFIG_ERROR = _from("zerofit.errors", "DeepSpeedConfigError=ConfigError")
_ENGINE = _from("engine", "DeepSpeedEngine")
_LOGGING = _from("utils", "logger log_dist")
_ACCELERATOR = _from("accelerator", "get_accelerator")
_CHECKPOINTING = _from("utils", "checkpoint non_reentrant_checkpoint=checkpoint configure is_configured reset")
_FULL_TENSORS = _from(
    "full_tensors",
    """safe_get_full_fp32_param safe_get_full_grad safe_get_full_optimizer_state
    safe_set_full_fp32_param safe_set_full_grad safe_set_full_optimizer_state
    safe_get_local_fp32_param safe_get_local_grad safe_get_local_optimizer_state
    safe_set_local_fp32_param safe_set_local_grad safe_set_local_optimizer_state safe_update_full_grad_vectorized""",
)
_GROUPS = """get_sequence_parallel_group get_sequence_parallel_world_size get_sequence_parallel_rank
    get_sequence_data_parallel_group get_sequence_data_parallel_world_size get_sequence_data_parallel_rank"""
_CPU_ADAM, _FUSED_ADAM = _from("optimizers", "DeepSpeedCPUAdam"), _from("optimizers", "FusedAdam")

_LEAVES = {
    "": _from("initializing", "initialize add_config_arguments tp_model_init")
    | _from("comm", "init_distributed")
    | _from("surface", "__version__=VERSION __version_major__=MAJOR __version_minor__=MINOR __version_patch__=PATCH")
    | _from("surface", "__git_hash__=GIT_HASH __git_branch__=GIT_BRANCH")
    | _ON_DEVICE
    | _CONFIG_ERROR
    | _ENGINE
    | _ACCELERATOR
    | _LOGGING,
    "accelerator": _ACCELERATOR,
    "accelerator.real_accelerator": _ACCELERATOR,
    "checkpoint.utils": _from("utils", "clone_tensors_for_torch_save"),
    "checkpointing": _CHECKPOINTING,
    "comm": _from("comm", "init_distributed get_local_rank get_world_group")
    | _from(
        "torch.distributed",
        """ReduceOp all_gather all_gather_into_tensor all_gather_object all_reduce all_to_all all_to_all_single barrier
        broadcast broadcast_object_list destroy_process_group gather get_global_rank get_rank get_world_size irecv
        is_available is_initialized isend new_group recv reduce reduce_scatter reduce_scatter_tensor scatter send
        P2POp ProcessGroup batch_isend_irecv get_backend monitored_barrier allgather_fn=all_gather_into_tensor
        reduce_scatter_fn=reduce_scatter_tensor""",
    ),
    "compression.helper": _from("utils", "recursive_getattr recursive_setattr"),
    "git_version_info": _from("surface", "version=VERSION git_hash=GIT_HASH git_branch=GIT_BRANCH installed_ops=OPS"),
    "launcher.runner": _from("runner", "DEEPSPEED_ENVIRONMENT_NAME main"),
    "module_inject.layers": _from("zero", "GatherReplacedLayerParams"),
    "ops": _from("surface", "__compatible_ops__=OPS"),
    "ops.adagrad": _from("optimizers", "DeepSpeedCPUAdagrad"),
    "ops.adam": _CPU_ADAM | _FUSED_ADAM,
    "ops.adam.cpu_adam": _CPU_ADAM,
    "ops.adam.fused_adam": _FUSED_ADAM,
    "ops.lamb": _from("optimizers", "FusedLamb"),
    "ops.lion": _from("optimizers", "DeepSpeedCPULion FusedLion"),
    "runtime.activation_checkpointing.checkpointing": _CHECKPOINTING,
    "runtime.base_optimizer": _from("torch.optim", "DeepSpeedOptimizer=Optimizer"),
    "runtime.config": _CONFIG_ERROR,
    "runtime.dataloader": _from("data", "RepeatingLoader"),
    "runtime.engine": _ENGINE,
    "runtime.lr_schedules": _from(
        "schedules", "VALID_LR_SCHEDULES LRRangeTest OneCycle WarmupCosineLR WarmupDecayLR WarmupLR"
    ),
    "runtime.sequence_parallel.parallel_state_sp": _from("sequence_groups", f"initialize_sequence_parallel {_GROUPS}"),
    "runtime.sequence_parallel.ulysses_sp": _from("ulysses", "UlyssesSPAttentionHF UlyssesSPDataLoaderAdapter")
    | _from("tiles", "TiledMLP TiledFusedLogitsLoss"),
    "runtime.utils": _from("utils", "see_memory_usage set_random_seed empty_cache clip_grad_norm_"),
    "runtime.zero": _ZERO | _GENERATION,
    "runtime.zero.offload_config": _from("offloading", "OffloadDeviceEnum OffloadStateTypeEnum"),
    "runtime.zero.offload_states": _from("offloading", "get_state_devices"),
    "runtime.zero.partition_parameters": _ZERO
    | _from("zero", "unregister_external_parameter zero_wrapper_for_fp_tensor_constructor")
    | _from("parameters", "is_zero_param"),
    "runtime.zero.stage3": _GENERATION,
    "runtime.zero.utils": _from("parameters", "is_zero_param"),
    "utils": _LOGGING | _FULL_TENSORS | _LEAF_MODULES | _ON_DEVICE | _from("data", "RepeatingLoader"),
    "utils.groups": _from("sequence_groups", " ".join(f"_{name}={name}" for name in _GROUPS.split())),
    "utils.logging": _LOGGING,
    "utils.tensor_fragment": _FULL_TENSORS,
    "utils.zero_to_fp32": _from(
        "zero_to_fp32",
        """convert_zero_checkpoint_to_fp32_state_dict get_fp32_state_dict_from_zero_checkpoint
        load_state_dict_from_zero_checkpoint convert_zero_checkpoint_to_state_dict get_model_state_file
        get_optim_files""",
    ),
    "zero": _ZERO | _GENERATION,
    "zero.partition_parameters": _ZERO,
}
_PATHS = {path.rsplit(".", depth)[0] for path in _LEAVES for depth in range(path.count(".") + 1)}
MODULES = {path: _LEAVES.get(path, {}) for path in sorted(_PATHS)}
"""By its path below `deepspeed`, each module's names, as `module:attribute`."""

# The first whose words occur in a name is the advice for it.
_INSTEAD = {
    "inference module_inject replace_transformer hybrid": (
        "It has no inference kernels: model.generate() works at every stage, and engine.export() writes weights for "
        "an inference server."
    ),
    "compress quantiz": "Compress or quantise the exported weights with a tool for that, such as torchao.",
    "onebit zoadam": 'Use AdamW or Lamb, with "zero_quantized_gradients" for less traffic.',
    "pipe": 'The config\'s "pipeline" section takes the model as it is, with zerofit.initialize and train_batch.',
    "moe": "Write the experts as stacked weights, and name their module in expert_parallel.modules.",
    "sequence ulysses": "Use the config's sequence_parallel_size and `tiling`.",
    "transformer sparse_attention": "Use torch's scaled_dot_product_attention or flex_attention, and `compile`.",
    "estimate_zero stage3 stage_1_and_2": "`zerofit plan` estimates the memory of each stage.",
    "profil": "Use the config's flops_profiler section.",
    "op_builder": "Ops are built when they are first needed; `zerofit doctor` shows their state.",
    "tiled tiling": "Use the config's `tiling`, or the functions of zerofit.tiling.",
    "groups": "Use torch.distributed's default group.",
}


def refusal(path: str) -> str:
    advice = (text for words, text in _INSTEAD.items() if any(word in path.lower() for word in words.split()))
    return f"zerofit does not offer deepspeed.{path}. {next(advice, 'docs/migrating.md lists what it offers.')}"
