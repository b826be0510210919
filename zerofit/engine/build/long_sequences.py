"""Tiling, activation offload and sequence parallelism, from the config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zerofit.config import Config
from zerofit.device import Device
from zerofit.engine.blocks.changes import ModuleChanges
from zerofit.engine.build.placement import file_queue
from zerofit.errors import ConfigError
from zerofit.integrations.hugging_face.labels import defer_logits, models_with_labels
from zerofit.integrations.hugging_face.sequence_parallel import SplitSequences
from zerofit.integrations.hugging_face.sequence_plan import SequencePlan, modes_with_chunks, plan_sequence
from zerofit.parallel.sequence.split import SequenceGroup
from zerofit.tiling.modules import mlps_of, norms_beside
from zerofit.zero.storage.pages import Pages
from zerofit.zero.storage.stores import Tiers
from zerofit.zero.storage.swap import SwapFile


@dataclass(frozen=True)
class LongSequences:
    """The modules that the config's settings act on."""

    model: nn.Module
    config: Config
    language_models: list[Any]
    mlps: dict[str, nn.Module]
    sequence: SequencePlan | None

    @staticmethod
    def of(model: nn.Module, config: Config) -> "LongSequences":
        """It changes nothing, and refuses what the model cannot have."""
        section, name = config.tiling, type(model).__name__
        sequence = plan_sequence(model, config) if config.sequence_parallel_size > 1 else None
        language_models = models_with_labels(model) if section.loss or sequence else []
        if section.loss and not language_models:
            raise ConfigError(
                f"{config.source}: tiling.loss needs a Hugging Face language model that takes `labels`, and {name} has "
                "none. Set it to false, and call zerofit.tiling.cross_entropy in the model."
            )
        mlps = mlps_of(model) if section.mlp else {}
        if section.mlp and not mlps:
            raise ConfigError(
                f"{config.source}: tiling.mlp finds no module in the blocks of {name} whose class is named as an MLP "
                "or as experts. Set it to false, and call zerofit.tiling.tiled in the model."
            )
        return LongSequences(model, config, language_models, mlps, sequence)

    def apply(self, changes: ModuleChanges, group: SequenceGroup, device: torch.device) -> None:
        section = self.config.tiling
        if self.mlps:
            changes.tile(self.mlps, norms_beside(self.model, self.mlps), section.mlp_tile_size)
        if self.sequence:
            changes.add(SplitSequences(self.sequence, group, device, modes_with_chunks(self.model)))
        for model in self.language_models:
            changes.add(defer_logits(model, section))


def open_pages(config: Config, device: Device) -> Pages | None:
    """None where activations stay, as they do if the host is the device."""
    section = config.activation_checkpointing.offload
    if section.device == "nvme" and section.nvme_path:
        swap = SwapFile(Path(section.nvme_path).expanduser(), file_queue(config))
        return Pages(Tiers(device, swap, pinned=section.pin_memory), "disk")
    if section.device == "cpu" and device.has_host_tier:
        return Pages(Tiers(device, None, pinned=section.pin_memory), "host")
    return None
