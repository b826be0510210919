"""The sections that save activations: `activation_checkpointing` and `tiling`."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from zerofit.config.offload import Destination
from zerofit.config.section import BadKey, Count, Real, Section, any_case, hint

_WHOLE_BLOCKS = "Whole blocks are recomputed, with torch.utils.checkpoint."

Kept = Literal["none", "attention", "matmuls"]


class ActivationOffloadConfig(Destination):
    pin_memory: bool = Field(True, description="Page-lock the host buffers.")


class RecomputationConfig(Section):
    enabled: bool = Field(
        False,
        description="Drop a block's activations, and compute them again in backward. `keep` or `offload` turns it on.",
    )
    fraction: Real = Field(1.0, le=1, description="The share of the blocks, from the first, that this applies to.")
    keep: Annotated[Kept, any_case("none", "attention", "matmuls")] = Field(
        "none", description="What is not computed again: `attention`, or with `matmuls` the matrix products as well."
    )
    offload: ActivationOffloadConfig = Field(
        ActivationOffloadConfig(), description="Where the inputs of recomputed blocks wait for backward: see below."
    )
    cpu_checkpointing: Any = Field(
        False, description='`"offload": {"device": "cpu"}` for what is recomputed already. It turns nothing on.'
    )
    partition_activations: Any = hint(_WHOLE_BLOCKS)
    contiguous_memory_optimization: Any = hint(_WHOLE_BLOCKS)
    number_checkpoints: Any = hint(_WHOLE_BLOCKS)
    synchronize_checkpoint_boundary: Any = hint(_WHOLE_BLOCKS)
    profile: Any = hint(_WHOLE_BLOCKS)

    @model_validator(mode="after")
    def _fraction_is_used(self) -> "RecomputationConfig":
        if self.fraction < 1 and not {"enabled"} & {*self.model_fields_set, *self.unfilled}:
            raise BadKey("fraction", self.fraction, 'Add "enabled": true beside it.')
        return self


def count_recomputed(fraction: float, blocks: int) -> int:
    return math.ceil(fraction * blocks - 1e-9)


class TilingConfig(Section):
    loss: bool = Field(False, description="A language model that gets `labels` makes its logits a tile at a time.")
    mlp: bool = Field(False, description="The MLPs, experts and norms run on a tile of the tokens at a time.")
    loss_tile_size: Count | None = Field(None, description="Tokens in a tile of the loss; by default from the shapes.")
    mlp_tile_size: Count | None = Field(None, description="Tokens in a tile of an MLP; by default from the shapes.")
