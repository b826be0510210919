"""A pipeline, from the config."""

from torch import nn

from zerofit.config import Config
from zerofit.engine.blocks.changes import ModuleChanges
from zerofit.engine.step.stage import Stage
from zerofit.errors import ConfigError
from zerofit.integrations.hugging_face import pipeline as hugging_face
from zerofit.optim.kinds import Reach, Reaches
from zerofit.parallel.expert.local import is_running_experts
from zerofit.parallel.pipeline.outer_buffers import OuterBuffers
from zerofit.parallel.pipeline.plan import PipelinePlan, make_pipeline_plan
from zerofit.parallel.pipeline.schedule import Schedule
from zerofit.parallel.pipeline.stage_pass import Surroundings
from zerofit.parallel.pipeline.weight_gradients import WeightGradients
from zerofit.tiling.tiles import is_in_tile
from zerofit.zero.model import ShardedModel


def plan_pipeline(model: nn.Module, config: Config, reaches: Reaches) -> PipelinePlan | None:
    """It changes nothing, and refuses what the model or the optimizer cannot have."""
    if not (plan := make_pipeline_plan(model, config, hugging_face)):
        return None
    for optimizer in (optimizer for optimizer, reach in reaches.items() if reach is Reach.MODEL):
        raise ConfigError(
            f"{config.source}: {type(optimizer).__name__} may couple its tensors, and a pipeline stage has only some "
            "of them. Use an optimizer from torch.optim, or ZeRO stage 3 without a pipeline."
        )
    hugging_face.check_can_collect(model, config.source)
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm:
            raise ConfigError(
                f"{config.source}: {name} has max_norm, so a forward pass changes the weights of the micro-batches "
                "that are still in the pipeline. Remove that, or the `pipeline` section."
            )
    return plan


def check_batch(config: Config, ranks: int) -> None:
    """Where the config does not say how large a step is, each batch does."""
    if config.train_batch_size or config.gradient_accumulation_steps:
        config.check_micro_batches(config.batch_sizes(ranks).accumulation)


def has_own_graph() -> bool:
    return is_in_tile() or is_running_experts()


def split_backward(model: ShardedModel, config: Config, changes: ModuleChanges) -> WeightGradients | None:
    """Before anything else wraps a linear layer."""
    if config.pipeline.stages == 1 or not Schedule.of(config.pipeline, 1).puts_off_weights(model.mesh.stage):
        return None
    gradients = WeightGradients(model.table.module, hugging_face, has_own_graph)
    changes.add(gradients)
    return gradients


def make_stage(
    model: ShardedModel, plan: PipelinePlan, config: Config, changes: ModuleChanges, gradients: WeightGradients | None
) -> None:
    """Last, so that its guard lies over those of split weights."""
    around = Surroundings(
        plan, hugging_face, model.world.device, changes.tensor_group, OuterBuffers(model.table.module, plan)
    )
    changes.add_stage(Stage(model, config, around, gradients))
