"""What the planner needs to build and run a model that it knows only by name."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

from torch import nn


def model_from_config(name: str) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config.use_cache = False
    named = (getattr(transformers, each, None) for each in config.architectures or ())
    model: nn.Module = next(filter(None, named), transformers.AutoModelForCausalLM.from_config)(config)
    return model


def unpacked_samples() -> AbstractContextManager[Any]:
    """On fake tensors a model cannot see that no samples are packed, and makes a mask that a real run does not."""
    masks = sys.modules.get("transformers.masking_utils")
    return mock.patch.object(masks, "find_packed_sequence_indices", return_value=None) if masks else nullcontext()


def takes_labels(model: Any) -> bool:
    """Whether it predicts tokens, and so computes its own loss."""
    return hasattr(model, "get_output_embeddings") and bool(model.get_output_embeddings())
