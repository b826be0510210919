"""What PEFT's `save_pretrained` writes: the adapter's config, and its key for each of the adapter's tensors."""

import json
import sys
from pathlib import Path
from typing import Any

import torch

from zerofit.checkpoint.format.manifest import HuggingFace
from zerofit.checkpoint.state.inventory import Inventory
from zerofit.integrations.hugging_face.plain_model import is_tuner_layer, pretrained_models


def describe_adapter(module: Any, inventory: Inventory) -> HuggingFace:
    adapter = (module.active_adapters() if callable(module.active_adapters) else module.active_adapters)[0]
    config = module.peft_config[adapter]
    items = {name: item for item in inventory.items.values() for name in item.names}
    if config.is_prompt_learning:
        keys = _keys_of_prompt(module, adapter, inventory)
    else:
        keys = _keys_of_layers(module, adapter, inventory)
    covered = {items[name] for name in keys.values()}
    keys |= {name: name for name, item in items.items() if item.kind == "trainable" and item not in covered}
    prefix = "" if hasattr(module, "get_base_model") else "base_model.model."
    content = json.loads(json.dumps(config.to_dict() | {"inference_mode": True}, default=sorted))  # it has sets
    return HuggingFace(files={"adapter_config.json": content}, adapter={prefix + k: name for k, name in keys.items()})


def _keys_of_layers(module: Any, adapter: str, inventory: Inventory) -> dict[str, str]:
    # PEFT picks and renames the entries. Stand-ins show which went where.
    stand_ins = {name: torch.empty(spec.shape, device="meta") for name, spec in inventory.specs().items()}
    names = {stand_in: name for name, stand_in in stand_ins.items()}
    with_embeddings = any(_saves_embeddings(model, module.peft_config[adapter]) for model in pretrained_models(module))
    picked = sys.modules["peft"].get_peft_model_state_dict(
        module, state_dict=stand_ins, adapter_name=adapter, save_embedding_layers=with_embeddings
    )
    return {key: names[stand_in] for key, stand_in in picked.items()}


def _keys_of_prompt(module: Any, adapter: str, inventory: Inventory) -> dict[str, str]:
    encoder = dict(module.prompt_encoder[adapter].named_parameters())
    if encoder.keys() != {"embedding.weight"} or getattr(module, "modules_to_save", None):
        raise ValueError("PEFT computes this prompt's adapter, so it is not among the weights")
    return {"prompt_embeddings": inventory.name_of(encoder["embedding.weight"])}


def _saves_embeddings(model: Any, config: Any) -> bool:
    """If they were resized or are adapted. PEFT would decide the same, but it asks the Hub each time."""
    base_size = _vocabulary_size_of(config.base_model_name_or_path, model.config)
    if base_size not in (None, getattr(model.config.get_text_config(), "vocab_size", None)):
        return True
    if config.peft_type == "TRAINABLE_TOKENS" or getattr(config, "trainable_token_indices", None) is not None:
        return False
    names = sys.modules["peft.utils.constants"].EMBEDDING_LAYER_NAMES
    return any(path.rpartition(".")[2] in names and is_tuner_layer(layer) for path, layer in model.named_modules())


def _vocabulary_size_of(name: str | None, like: Any) -> int | None:
    """Of a model in a folder or in the Hub's cache. None if it is in neither."""
    from huggingface_hub import try_to_load_from_cache

    if not name:
        return None
    try:
        folder = Path(name)
        revision = getattr(like, "_commit_hash", None)
        file = (
            folder / "config.json" if folder.is_dir() else try_to_load_from_cache(name, "config.json", None, revision)
        )
        if not isinstance(file, str | Path):
            return None
        size: int = type(like).from_json_file(file).get_text_config().vocab_size
    except (OSError, ValueError, AttributeError):
        return None
    return size
