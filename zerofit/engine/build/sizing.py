"""What a config means for one model on given ranks: the policy, the plan and the bytes. It allocates nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from zerofit.config import Config
from zerofit.config.offload import OffloadConfig
from zerofit.config.parallel import MeshShape
from zerofit.device import Tier
from zerofit.engine.step.precision import DTYPES, compute_dtype, kept_in_fp32
from zerofit.optim.kinds import Reach, state_bytes
from zerofit.zero.plan.memory_plan import Bytes, Plan, make_plan
from zerofit.zero.plan.policy import Policy
from zerofit.zero.plan.split import Split
from zerofit.zero.step.full_tensor_update import bytes_for_owning
from zerofit.zero.step.updater import Reaches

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
        quantises = zero.zero_quantized_weights and zero.stage >= 3, zero.zero_quantized_gradients
        is_plain = self.mesh_shape(config).shard == self.ranks and not any(quantises)
        can_share = self.can_share and self.ranks > 1 and weights_tier == "device" and is_plain
        return Policy(
            shard_optimizer=zero.stage >= 1 or has_owners,
            shard_gradients=zero.stage >= 2,
            shard_weights=zero.stage >= 3,
            shared_memory=config.communication.shared_memory and can_share,
            state_tier=state_tier,
            weights_tier=weights_tier,
            update_tier="host" if state_tier != "device" and self.has_host_tier else "device",
            chunk_size=zero.update_chunk_size or (_GPU_CHUNK if self.has_host_tier else _CPU_CHUNK),
            bf16_moments=config.bf16.bf16_optimizer_states,
            compute_dtype=compute_dtype(config),
            fp32_parameters=config.data_types.fp32_parameters,
            fp32_if_present=kept_in_fp32(config, self.model),
            wire_dtype=DTYPES[config.communication_data_type] if config.communication_data_type else None,
            quantises_weights=quantises[0],
            quantises_gradients=quantises[1],
            prefetch=zero.prefetch_units,
            reserves_pool=config.splits_batches,
        )

    def plan(self, config: Config) -> Plan:
        shape = self.mesh_shape(config)
        plan = make_plan(
            self.model,
            self.policy(config),
            shape.shard,
            trains=bool(self.reaches),
            needs_inbox=self.needs_inbox,
            replicas=shape.replicate,
            splits=self.splits,
        )
        per_host, left_over = divmod(self.ranks_per_host or 1, shape.tensor)
        return replace(plan, per_host=1 if left_over else per_host)

    def replan(self, plan: Plan, config: Config) -> Plan:
        """For another stage, tier or shard size, without going through the model again."""
        plan, shape = replace(plan, policy=self.policy(config)), self.mesh_shape(config)
        return plan if shape.shard == plan.ranks else plan.for_groups(shape.shard, shape.replicate)

    def bytes_of(self, plan: Plan) -> Bytes:
        by_kind = plan.bytes_by_kind(state_bytes(self.reaches, plan.policy.bf16_moments))
        place = self.rank // (self.ranks // (plan.ranks * plan.replicas)) % plan.ranks
        return by_kind + bytes_for_owning(self.reaches, plan.policy, place, plan.ranks)
