"""Checks at start-up: that the model can be sharded, and that all ranks were given the same one."""

import hashlib
import itertools
import json
from typing import Any

from torch import nn
from torch.optim import Optimizer

from zerofit import torch_internals
from zerofit.comm.world import START_UP, World
from zerofit.config import Config
from zerofit.errors import RankError, ZerofitError
from zerofit.zero.guard import ShardedByEngine, ShardedByInit
from zerofit.zero.hooks import takes_hooks
from zerofit.zero.registry import Registry

_OF_EACH_HOST = ("nvme_path", "checkpoint.dir", "output_path", "job_name", "trace_path")


def check_model(model: nn.Module, registry: Registry) -> None:
    if not isinstance(model, nn.Module):
        raise ZerofitError(f"zerofit.initialize needs a torch.nn.Module, but got a {type(model).__name__}.")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if isinstance(tensor, ShardedByEngine) or registry.model_with(tensor):
            raise ZerofitError(
                f"{name} belongs to another engine. Destroy that one first (at stage 3 or in a pipeline, build a new "
                "model from its full_state_dict()), or put both models in one nn.ModuleDict under one engine."
            )
        if nn.parameter.is_lazy(tensor):
            raise ZerofitError(f"{name} has no shape yet. Run one forward pass before zerofit.initialize.")
    _check_no_shared_memory(model)


def check_takes_hooks(model: nn.Module, config: Config) -> None:
    if not takes_hooks(model) and config.zero_optimization.stage == 3:
        raise ZerofitError(
            "A TorchScript model takes no hooks, which stage 3 needs. Pass the original, or use stage 2."
        )


def _check_no_shared_memory(model: nn.Module) -> None:
    dense = [
        (name, p)
        for name, p in model.named_parameters()
        if torch_internals.is_plain(p) and p.numel() and not p.is_meta and not isinstance(p, ShardedByInit)
    ]
    dense.sort(key=lambda named: (str(named[1].device), named[1].data_ptr(), named[1].nbytes, named[0]))
    for (name, first), (other, second) in itertools.pairwise(dense):
        gap = second.data_ptr() - first.data_ptr()
        overlaps = gap == 0 or (gap < first.nbytes and first.is_contiguous())
        if first.device == second.device and overlaps and (first.requires_grad or second.requires_grad):
            raise ZerofitError(
                f"{name} and {other} are two parameters in the same memory, which sharding would part. To tie "
                "them, assign the parameter itself (`a.weight = b.weight`); to part them, clone one."
            )


def _describe(model: nn.Module, config: Config, optimizer: Optimizer | None) -> dict[str, str]:
    facts = {f"config key {path}": repr(getattr(section, name)) for path, section, name in config.walk()}
    facts = {key: value for key, value in facts.items() if not key.endswith(_OF_EACH_HOST)}
    facts["the optimizer"] = type(optimizer).__name__
    groups = enumerate(optimizer.param_groups if optimizer else ())
    group_of = {parameter: index for index, group in groups for parameter in group["params"]}
    for index, (name, parameter) in enumerate(model.named_parameters()):
        state = "trainable" if parameter.requires_grad else "frozen"
        where = f", in group {group_of[parameter]}" if parameter in group_of else ""
        facts[f"parameter {index}"] = f"{name} ({state} {parameter.dtype} {tuple(parameter.shape)}{where})"
    for name, buffer in model.named_buffers():
        facts[f"buffer {name}"] = f"{buffer.dtype} {tuple(buffer.shape)}"
    return facts


def check_ranks_agree(world: World, model: nn.Module, config: Config, optimizer: Optimizer | None) -> None:
    facts = _describe(model, config, optimizer)
    digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
    if len(world.control.all_gather(START_UP, digest)) == 1:
        return
    versions: dict[int, Any] = world.control.all_gather(START_UP, facts)
    (_, first), (rank, other), *_ = versions.items()
    subject = next((key for key in first | other if first.get(key) != other.get(key)), "the order of the buffers")
    raise RankError(
        f"The ranks differ in {subject}: rank 0 has {first.get(subject, 'none')}, and rank {rank} has "
        f"{other.get(subject, 'none')}. Give every rank the same model and config."
    )
