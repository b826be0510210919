"""Expert parallelism, from the config."""

import functools

from torch import nn

from zerofit.config import Config
from zerofit.engine.blocks.changes import ModuleChanges
from zerofit.errors import ConfigError
from zerofit.integrations.hugging_face import experts as hugging_face_experts
from zerofit.optim.kinds import Reach, Reaches
from zerofit.optim.muon import Muon
from zerofit.parallel.expert.layers import ExpertLayers
from zerofit.parallel.expert.order import ExpertOrder
from zerofit.parallel.expert.plan import ExpertPlan, make_expert_plan, splits_made
from zerofit.parallel.expert.route import ExpertGroup
from zerofit.parallel.expert.stand_ins import StandIns
from zerofit.parallel.part_guard import PartGuard
from zerofit.tiling.tiles import is_in_tile
from zerofit.zero.expert_weights import ExpertWeights
from zerofit.zero.model import ShardedModel


def plan_experts(model: nn.Module, config: Config, reaches: Reaches, ranks: int, rank: int) -> ExpertPlan:
    """It changes nothing, and refuses what the model or the optimizer cannot have."""
    plan = make_expert_plan(model, config, ranks, rank, hugging_face_experts)
    names, splits = {parameter: name for name, parameter in model.named_parameters()}, plan.splits
    for optimizer, reach in reaches.items():
        stacks = [p for group in optimizer.param_groups for p in group["params"] if p in splits and p.requires_grad]
        # Muon updates each expert's matrix on its own.
        whole = [stack for stack in stacks if type(optimizer) is not Muon or stack.dim() != 3]
        if whole and reach is not Reach.ELEMENT:
            raise ConfigError(
                f"{config.source}: {type(optimizer).__name__} needs all of {names[whole[0]]}, and expert_parallel "
                "splits it. Give it to an element-wise optimizer such as AdamW, or a stack of matrices to the "
                "config's Muon."
            )
    return plan


def split_experts(model: ShardedModel, plan: ExpertPlan, config: Config, changes: ModuleChanges) -> ExpertOrder:
    module, world = model.table.module, model.world
    # For good: the parameters stay parts when the engine is gone.
    for layer in (layer for layer in plan.layers if not any(map(splits_made.get, layer.splits))):
        layer.module.register_state_dict_post_hook(StandIns(layer.module))
    splits_made.update(plan.splits)
    with model.weight_sync.guards_off():  # the guard of a split weight goes under that of a resharded one
        PartGuard(module, plan.splits, "use it inside `with engine.gathered():`")
    order = ExpertOrder(world.sequencer, model.mesh, is_in_tile, tiles_experts=config.tiling.mlp)
    group, weights_of = ExpertGroup(model.mesh.expert, world), functools.partial(ExpertWeights, model, is_in_tile)
    changes.add_experts(layers := ExpertLayers(plan, group, order, weights_of, world.device))
    if not model.triggers:
        blocks = [unit.module for unit in model.table.units[1:]]
        for wrapper in order.make_calls(f"engine {model.number}", module, blocks, layers.modules):
            changes.add(wrapper)
    return order
