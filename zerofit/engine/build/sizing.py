"""What a config means for one model on given ranks: the policy, the plan and the bytes. It allocates nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from zerofit.config import Config
from zerofit.config.mesh import PIPELINE_AXES, SHARD_AXES, Axes, MeshShape
from zerofit.config.offload import OffloadConfig
from zerofit.device import Tier
from zerofit.engine.step.precision import DTYPES, compute_dtype, kept_in_fp32
from zerofit.optim.kinds import Reach, Reaches, state_bytes
from zerofit.parallel.pipeline.plan import PipelinePlan
from zerofit.zero.plan.flats import plan_units
from zerofit.zero.plan.memory_plan import Bytes, Plan
from zerofit.zero.plan.owners import bytes_for_owning
from zerofit.zero.plan.policy import Policy
from zerofit.zero.plan.split import Split
from zerofit.zero.plan.units import whole_tensors

# Python spends about 0.5 ms on each chunk of an update. A GPU, or its host's many cores, need long ones to hide it.
_CPU_CHUNK, _GPU_CHUNK = 1 << 22, 1 << 25


@dataclass(frozen=True)
class Sizing:
    model: nn.Module
    reaches: Reaches
    ranks: int
    rank: int = 0
    has_host_tier: bool = True
    can_share: bool = False
    """Whether the ranks compute on CPUs, and so may be able to share memory."""
    needs_inbox: bool = False
    ranks_per_host: int | None = None
    """None if hosts differ."""
    splits: Mapping[Tensor, Split] = field(default_factory=dict)
    shard_axes: Mapping[str, Axes] = field(default_factory=dict)
    """By name, the units that are sharded over other axes of the mesh than the usual ones."""
    pipeline: PipelinePlan | None = None

    def mesh_shape(self, config: Config) -> MeshShape:
        return config.mesh_shape(self.ranks, self.ranks_per_host)

    def _tier(self, section: OffloadConfig) -> Tier:
        if section.device == "nvme":
            return "disk"
        return "host" if section.device == "cpu" and self.has_host_tier else "device"

    def policy(self, config: Config) -> Policy:
        """The only place that knows what a stage number means."""
        zero = config.zero_optimization
        has_owners = any(reach is not Reach.ELEMENT for reach in self.reaches.values())  # one rank has a tensor's state
        state_tier, weights_tier = self._tier(zero.optimizer_offload), self._tier(zero.offload_param)
        quantises_weights = zero.zero_quantized_weights and zero.stage >= 3
        quantises = quantises_weights or zero.zero_quantized_gradients
        is_one_group = self.mesh_shape(config).shard == self.ranks > 1 and not (self.shard_axes or self.splits)
        can_share = self.can_share and is_one_group and weights_tier == "device" and not quantises
        return Policy(
            shard_optimizer=zero.stage >= 1 or has_owners,
            shard_gradients=zero.stage >= 2,
            shard_weights=zero.stage >= 3,
            shared_memory=config.communication.shared_memory and can_share,
            has_host_tier=self.has_host_tier,
            state_tier=state_tier,
            weights_tier=weights_tier,
            update_tier="host" if state_tier != "device" and self.has_host_tier else "device",
            chunk_size=zero.update_chunk_size or (_GPU_CHUNK if self.has_host_tier else _CPU_CHUNK),
            bf16_moments=config.bf16.bf16_optimizer_states,
            compute_dtype=compute_dtype(config),
            fp32_parameters=config.data_types.fp32_parameters,
            fp32_if_present=kept_in_fp32(config, self.model),
            wire_dtype=DTYPES[config.communication_data_type] if config.communication_data_type else None,
            quantises_weights=quantises_weights,
            quantises_gradients=zero.zero_quantized_gradients,
            prefetch=zero.prefetch_units,
            unsharded_units=zero.unsharded_units,
            persistence_threshold=zero.param_persistence_threshold,
            persistence_limit=zero.model_persistence_threshold,
            is_pipelined=config.pipeline.stages > 1,
            reserves_pool=config.splits_batches,
        )

    def plan(self, config: Config) -> Plan:
        policy, mesh = self.policy(config), self.mesh_shape(config)
        units = plan_units(
            self.model,
            policy,
            mesh,
            trains=bool(self.reaches),
            splits=self.splits,
            shard_axes=self.shard_axes,
            stages=self.pipeline.stages_of if self.pipeline else {},
        )
        per_host, left_over = divmod(self.ranks_per_host or 1, mesh.tensor)
        return Plan(
            policy,
            mesh,
            units,
            self.needs_inbox,
            per_host=1 if left_over else per_host,
            whole=whole_tensors(self.model),
            stage=mesh.index(self.rank, PIPELINE_AXES),
            stage_of_buffer=self.pipeline.stage_of_buffer if self.pipeline else {},
        )

    def replan(self, plan: Plan, config: Config) -> Plan:
        """For another stage, tier or shard size, without going through the model again."""
        plan, mesh = replace(plan, policy=self.policy(config)), self.mesh_shape(config)
        return plan if mesh.sizes == plan.mesh.sizes else plan.on_mesh(mesh)

    def bytes_of(self, plan: Plan) -> Bytes:
        by_kind = plan.bytes_by_kind(state_bytes(self.reaches, plan.policy.bf16_moments))
        return by_kind + bytes_for_owning(plan, self.reaches, plan.mesh.index(self.rank, SHARD_AXES))
