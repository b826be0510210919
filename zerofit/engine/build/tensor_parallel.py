"""Puts a tensor-parallel plan to work on a model that has been sharded with its splits."""

from zerofit.config import Config
from zerofit.engine.engine import Engine
from zerofit.errors import ConfigError
from zerofit.optim.kinds import Reach
from zerofit.parallel import checks
from zerofit.parallel.group import TensorGroup
from zerofit.parallel.layers import SplitLayers
from zerofit.parallel.plan import TensorPlan
from zerofit.zero.model import ShardedModel
from zerofit.zero.step.updater import Reaches


def check_optimizers(plan: TensorPlan, reaches: Reaches, config: Config) -> None:
    for optimizer, reach in reaches.items():
        if reach is not Reach.ELEMENT and any(p in plan.splits for g in optimizer.param_groups for p in g["params"]):
            raise ConfigError(
                f"{config.source}: {type(optimizer).__name__} needs whole matrices, and tensor parallelism splits "
                "them. Use an element-wise optimizer such as AdamW, or stage 3 without tensor_parallel."
            )


def split_layers(model: ShardedModel, plan: TensorPlan) -> None:
    module, device = model.module, model.world.device
    # A rank that fails cannot tell its group, which may be waiting in a collective outside the sequencer.
    model.world.sequencer.can_announce = False
    model.handles.append(SplitLayers(module, plan, TensorGroup(model.mesh, device)))
    model.handles.append(module.register_forward_pre_hook(checks.SameInputs(model.mesh, device), with_kwargs=True))
    for name in plan.styles:  # for good: the parameters stay parts when the engine is gone
        if any(parameter in plan.splits for parameter in module.get_submodule(name).parameters()):
            module.get_submodule(name).register_state_dict_pre_hook(checks.refuse_state_dict)


def check_first_update(engine: Engine, model: ShardedModel) -> None:
    def check(_engine: Engine) -> None:
        checks.check_whole_gradients(model)
        if engine.global_steps > engine.skipped_steps:  # the gradients of a step that fp16 skips show nothing
            remove()

    remove = engine.add_step_observer(check, before=True)
