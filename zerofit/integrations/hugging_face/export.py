"""What `from_pretrained` needs beside the weights. It is saved as data, so an export needs no model code."""

import json
import logging
import sys
from typing import Any

import torch

from zerofit.checkpoint.format.manifest import HuggingFace
from zerofit.checkpoint.state.inventory import Inventory
from zerofit.errors import summarize

_log = logging.getLogger("zerofit")


def _as_json(value: Any) -> dict[str, Any]:
    content: dict[str, Any] = json.loads(json.dumps(value, default=sorted))  # PEFT's configs have sets
    return content


def _describe_adapter(module: Any, inventory: Inventory) -> HuggingFace:
    active = module.active_adapters() if callable(module.active_adapters) else module.active_adapters
    if module.peft_config[active[0]].is_prompt_learning:
        raise ValueError("PEFT computes a prompt's adapter, so it is not among the weights")
    items = {name: item for item in inventory.items.values() for name in item.names}
    # PEFT picks and renames the entries. Stand-ins show which went where.
    stand_ins = {name: torch.empty(item.spec.shape, device="meta") for name, item in items.items()}
    names = {stand_in: name for name, stand_in in stand_ins.items()}
    picked = sys.modules["peft"].get_peft_model_state_dict(
        module, state_dict=stand_ins, adapter_name=active[0], save_embedding_layers=False
    )
    keys = {key: names[stand_in] for key, stand_in in picked.items()}
    covered = {items[name] for name in keys.values()}
    keys |= {name: name for name, item in items.items() if item.kind == "trainable" and item not in covered}
    prefix = "" if hasattr(module, "get_base_model") else "base_model.model."
    config = _as_json(module.peft_config[active[0]].to_dict() | {"inference_mode": True})
    return HuggingFace(files={"adapter_config.json": config}, adapter={prefix + k: name for k, name in keys.items()})


def describe(module: Any, inventory: Inventory) -> HuggingFace:
    """A `Describe`."""
    module = getattr(module, "_orig_mod", module)
    try:
        if getattr(module, "peft_config", None):
            return _describe_adapter(module, inventory)
        if hasattr(module, "save_pretrained"):
            config = json.loads(module.config.to_json_string()) | {"architectures": [type(module).__name__]}
            described = HuggingFace(files={"config.json": config})
            if module.can_generate():
                described.files["generation_config.json"] = json.loads(module.generation_config.to_json_string())
            return described
    except Exception as error:  # an unusual model is still saved
        _log.warning("zerofit: an export will suit load_state_dict, but not from_pretrained (%s).", summarize(error))
    return HuggingFace()
