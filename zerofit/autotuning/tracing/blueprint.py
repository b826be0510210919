"""A model under one config's mesh, as the engine would plan it. It allocates nothing, and changes nothing."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from zerofit.config import Config
from zerofit.engine.build.expert_parallel import plan_experts
from zerofit.engine.build.long_sequences import LongSequences
from zerofit.engine.build.pipeline import plan_pipeline
from zerofit.engine.build.sizing import Sizing
from zerofit.engine.build.tensor_parallel import check_optimizers
from zerofit.integrations.hugging_face import tensor_parallel as hugging_face_plans
from zerofit.low_precision import packed
from zerofit.parallel.expert.plan import ExpertPlan
from zerofit.parallel.plan import TensorPlan, make_tensor_plan
from zerofit.zero.plan.memory_plan import Plan


class StandIn(NamedTuple):
    """For a parameter or a buffer, as one rank computes with it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_trainable: bool | None = None
    """None for a buffer."""
    unit: int | None = None


def _stand_ins(plan: Plan) -> dict[str, StandIn]:
    model, found = plan.units[0].module, {}
    for index, unit in enumerate(plan.units):
        for flat in (flat for flat in unit.flats if flat.form != "packed"):
            for name, parameter in flat.parameters.items():
                shape = flat.splits[parameter].shape_of(0) if flat.splits else parameter.shape
                found[name] = StandIn(tuple(shape), flat.dtype, flat.trainable, index)
    quantised = {weight for unit in plan.units for weight in unit.packed}
    for name, weight in model.named_parameters():
        if weight in quantised:  # it saves for backward what a plain frozen weight does
            found[name] = StandIn(packed.shape_of(weight), plan.policy.compute_dtype or torch.float32, False)
    others = (*model.named_parameters(), *model.named_buffers())
    return {name: StandIn(each.shape, each.dtype) for name, each in others} | found


@dataclass(frozen=True)
class Blueprint:
    config: Config
    sizing: Sizing
    plan: Plan
    tensor_plan: TensorPlan
    expert_plan: ExpertPlan
    stand_ins: dict[str, StandIn]
    """They outlast the model's own tensors, which an engine takes apart."""

    @staticmethod
    def of(sizing: Sizing, config: Config) -> "Blueprint":
        """For rank 0. It refuses what the engine would."""
        model, reaches = sizing.model, sizing.reaches
        tensor_plan = make_tensor_plan(model, config.tensor_parallel, 0, hugging_face_plans)
        check_optimizers(tensor_plan, reaches, config)
        expert_plan = plan_experts(model, config, reaches, sizing.ranks, 0)
        splits = {**tensor_plan.splits, **expert_plan.splits}
        sizing = replace(sizing, rank=0, splits=splits, pipeline=plan_pipeline(model, config, reaches))
        plan = sizing.plan(config)
        LongSequences.of(model, config)
        return Blueprint(config, sizing, plan, tensor_plan, expert_plan, _stand_ins(plan))

    @property
    def blocks(self) -> list[nn.Module]:
        return [unit.module for unit in self.plan.units[1:]]
