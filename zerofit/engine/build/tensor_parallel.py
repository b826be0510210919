"""Puts a tensor-parallel plan to work on a model that has been sharded with its splits."""

import torch
from torch import nn

from zerofit.comm.mesh import Mesh
from zerofit.config import Config
from zerofit.engine.blocks.changes import ModuleChanges
from zerofit.engine.engine import Engine
from zerofit.errors import ConfigError
from zerofit.optim.kinds import Reach, Reaches
from zerofit.parallel import checks
from zerofit.parallel.group import TensorGroup
from zerofit.parallel.layers import SplitLayers
from zerofit.parallel.plan import TensorPlan
from zerofit.zero.state.sharded_state import ShardedState


def check_optimizers(plan: TensorPlan, reaches: Reaches, config: Config) -> None:
    for optimizer, reach in reaches.items():
        if reach is not Reach.ELEMENT and any(p in plan.splits for g in optimizer.param_groups for p in g["params"]):
            raise ConfigError(
                f"{config.source}: {type(optimizer).__name__} needs whole matrices, and tensor parallelism splits "
                "them. Use an element-wise optimizer such as AdamW, or stage 3 without tensor_parallel."
            )


def split_layers(module: nn.Module, plan: TensorPlan, mesh: Mesh, device: torch.device, changes: ModuleChanges) -> None:
    changes.add_split_layers(SplitLayers(module, plan, TensorGroup(mesh, device)))
    changes.add(module.register_forward_pre_hook(checks.SameInputs(mesh, device), with_kwargs=True))
    for name in plan.styles:  # for good: the parameters stay parts when the engine is gone
        if any(parameter in plan.splits for parameter in module.get_submodule(name).parameters()):
            module.get_submodule(name).register_state_dict_pre_hook(checks.refuse_state_dict)


def check_first_update(engine: Engine, state: ShardedState) -> None:
    def check(_engine: Engine) -> None:
        checks.check_replicated_gradients(state)
        if engine.global_steps > engine.skipped_steps:  # the gradients of a step that fp16 skips show nothing
            remove()

    remove = engine.add_step_observer(check, before=True)
