"""What `from_pretrained` needs beside the weights. It is saved as data, so an export needs no model code."""

import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from zerofit.checkpoint.export.batches import exportable_items
from zerofit.checkpoint.format.manifest import HuggingFace, HuggingFaceFile, Recipe
from zerofit.checkpoint.state.inventory import Inventory
from zerofit.errors import summarize
from zerofit.integrations.hugging_face.adapter_files import describe_adapter
from zerofit.integrations.hugging_face.conversions import has_conversions
from zerofit.integrations.hugging_face.plain_model import PlainModel, is_pretrained, uncompiled
from zerofit.integrations.hugging_face.saved_form import saved_form

_log = logging.getLogger("zerofit")


def describe(module: Any, inventory: Inventory) -> HuggingFace:
    """A `Describe`."""
    module, parts = uncompiled(module), dict[str, Any]()
    with _or_warning("suit load_state_dict, but not from_pretrained"):
        if getattr(module, "peft_config", None):
            return describe_adapter(module, inventory)
        if hasattr(module, "save_pretrained"):
            parts["files"] = _config_files(module)
    if parts and is_pretrained(module):
        with _or_warning("have the model's own names, and not those of save_pretrained"):
            parts["tensors"] = _recipes(module, inventory) if has_conversions() else {}
        with _or_warning("lack the model's source files"):
            parts["code"] = HuggingFace(code=_remote_code(module, parts["files"]["config.json"])).code
    return HuggingFace(**parts)


def describe_plain(module: Any, recipes: dict[str, Recipe]) -> HuggingFace:
    """For the model under any adapters, with its weights dequantised."""
    if not is_pretrained(module):
        return HuggingFace(tensors=recipes)
    files = _config_files(module)
    _drop_quantisation(config := files["config.json"])
    tied = getattr(module, "all_tied_weights_keys", {})
    if config.get("tie_word_embeddings") and any(name in recipes for name in tied):
        config["tie_word_embeddings"] = False  # an adapter on one of the two has parted them
    return HuggingFace(files=files, tensors=recipes, code=_remote_code(module, config))


@contextmanager
def _or_warning(outcome: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # an unusual model is still saved
        _log.warning("zerofit: an export will %s (%s).", outcome, summarize(error))


def _config_files(model: Any) -> dict[HuggingFaceFile, dict[str, Any]]:
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    config.pop("transformers_weights", None)  # the name of the file that it was loaded from
    if getattr(model, "hf_quantizer", None) is None:  # its config came with quantised weights, but these are not
        _drop_quantisation(config)
    files: dict[HuggingFaceFile, dict[str, Any]] = {"config.json": config}
    if model.can_generate():
        files["generation_config.json"] = json.loads(model.generation_config.to_json_string())
    return files


def _drop_quantisation(config: dict[str, Any]) -> None:
    config.pop("quantization_config", None)
    for inner in config.values():
        if isinstance(inner, dict):
            _drop_quantisation(inner)


def _recipes(model: Any, inventory: Inventory) -> dict[str, Recipe]:
    specs = {name: item.spec for name, item in exportable_items(inventory).items()}
    return saved_form(PlainModel(model, inventory.shape_of), specs)


def _remote_code(model: Any, config: dict[str, Any]) -> dict[str, str]:
    """The files of a model that came with `trust_remote_code`. It also enters their classes in the config."""
    owners = [owner for owner in (model, model.config) if owner._auto_class is not None]
    if not owners:
        return {}
    from transformers.dynamic_module_utils import custom_object_save

    with tempfile.TemporaryDirectory() as folder:
        for owner in owners:
            custom_object_save(owner, folder, config=config)
        return {path.name: path.read_bytes().decode() for path in sorted(Path(folder).iterdir())}
