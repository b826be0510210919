"""What a config means for one model on given ranks: the policy, the plan and the bytes. It allocates nothing."""

from dataclasses import dataclass, replace

from torch import nn

from zerofit.config import Config
from zerofit.config.offload import OffloadConfig
from zerofit.device import Tier
from zerofit.engine.precision import DTYPES, compute_dtype, kept_in_fp32
from zerofit.optim.kinds import Reach, state_bytes
from zerofit.zero.plan import Bytes, Plan, make_plan
from zerofit.zero.policy import Policy
from zerofit.zero.update import Reaches
from zerofit.zero.whole_update import bytes_for_owning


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

    def _tier(self, section: OffloadConfig) -> Tier:
        if section.device == "nvme":
            return "disk"
        return "host" if section.device == "cpu" and self.has_host_tier else "device"

    def policy(self, config: Config) -> Policy:
        """The only place that knows what a stage number means."""
        zero = config.zero_optimization
        has_owners = any(reach is not Reach.ELEMENT for reach in self.reaches.values())  # one rank has a tensor's state
        state_tier, weights_tier = self._tier(zero.optimizer_offload), self._tier(zero.offload_param)
        can_share = self.can_share and self.ranks > 1 and weights_tier == "device"
        return Policy(
            shard_optimizer=zero.stage >= 1 or has_owners,
            shard_gradients=zero.stage >= 2,
            shard_weights=zero.stage >= 3,
            shared_memory=config.communication.shared_memory and can_share,
            state_tier=state_tier,
            weights_tier=weights_tier,
            update_tier="host" if state_tier != "device" and self.has_host_tier else "device",
            chunk_size=zero.update_chunk_size,
            bf16_moments=config.bf16.bf16_optimizer_states,
            compute_dtype=compute_dtype(config),
            fp32_parameters=config.data_types.fp32_parameters,
            fp32_if_present=kept_in_fp32(config, self.model),
            wire_dtype=DTYPES[config.communication_data_type] if config.communication_data_type else None,
            prefetch=zero.prefetch_units,
            reserves_pool=config.splits_batches,
        )

    def plan(self, config: Config) -> Plan:
        return make_plan(
            self.model, self.policy(config), self.ranks, trains=bool(self.reaches), needs_inbox=self.needs_inbox
        )

    def replan(self, plan: Plan, config: Config) -> Plan:
        """For another stage or tier, without going through the model again."""
        return replace(plan, policy=self.policy(config))

    def bytes_of(self, plan: Plan) -> Bytes:
        by_kind = plan.bytes_by_kind(state_bytes(self.reaches, plan.policy.bf16_moments))
        return by_kind + bytes_for_owning(self.reaches, plan.policy, self.rank, self.ranks)
