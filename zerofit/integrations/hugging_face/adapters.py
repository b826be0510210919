"""What PEFT's layers need when the base model gets its values after they were added, and how they are merged."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from zerofit.errors import ZerofitError
from zerofit.instances import is_instance
from zerofit.integrations.hugging_face.plain_model import PlainModel, is_adapted, is_tuner_layer, pretrained_models

_RANDOM_LORA = (True, False, "gaussian")
_INDEPENDENT_OF_BASE = {"LORA", "ADALORA", "IA3", "LOHA", "LOKR", "PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING"}


def _configs(module: nn.Module) -> dict[str, Any]:
    """By the adapter's name, if they are this module's own: a wrapper hands on the attributes of what it wraps."""
    return vars(module).get("peft_config") or vars(module).get("_peft_config") or {}


def _reads_base(config: Any) -> bool:
    """Whether the adapter's first values are computed from the base model's."""
    return (
        config.peft_type not in _INDEPENDENT_OF_BASE
        or getattr(config, "init_lora_weights", True) not in (*_RANDOM_LORA, "orthogonal")
        or getattr(config, "use_dora", False)
        or getattr(config, "trainable_token_indices", None) is not None
        or getattr(config, "prompt_tuning_init", "RANDOM") != "RANDOM"
    )


def check_independent_of_base(model: nn.Module) -> None:
    for name, config in (item for module in model.modules() for item in _configs(module).items()):
        if _reads_base(config):
            raise ZerofitError(
                f"weights: the adapter {name!r} ({type(config).__name__}) may take its first values from the base "
                "model's, as DoRA and PiSSA do, and those are about to be replaced. Load the base model with "
                "from_pretrained before you add the adapter, and leave `weights` out."
            )


def tensors_of_adapters(model: nn.Module, plains: Sequence[PlainModel]) -> set[Tensor]:
    """All that PEFT has added to these pretrained models."""
    owners = [module for module in model.modules() if is_instance(module, "peft", "PeftModel")]
    owners += [layer for plain in plains for layer in plain.adapted.values()]
    inside = {tensor for owner in owners for tensor in (*owner.parameters(), *owner.buffers())}
    return inside - {tensor for plain in plains for tensor in plain.tensors.values()}


def heads_and_adapters(model: nn.Module) -> set[nn.Module]:
    """The layers that low precision suits least. A model that names no head has it in its last linear layer."""
    named = [each.get_output_embeddings() for each in pretrained_models(model)]
    heads = list(filter(None, named)) or [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1:]
    tuners = (layer for layer in model.modules() if is_tuner_layer(layer))
    added = [child for layer in tuners for name, child in layer.named_children() if name != "base_layer"]
    return {inner for module in (*heads, *added) for inner in module.modules()}


def copies_in(plain: PlainModel) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor of a module in `modules_to_save`, and its copy that is trained."""
    for wrapper in plain.adapted.values():
        for copy in dict(wrapper.named_children()).get("modules_to_save", nn.ModuleDict()).children():
            originals = wrapper.original_module.state_dict(keep_vars=True)
            yield from (
                (originals[name], t) for name, t in copy.state_dict(keep_vars=True).items() if name in originals
            )


def initialise_adapter(module: Any, enclosing: Sequence[Any]) -> bool:
    """Whether the module is part of an adapter. The base model's init code must then stay away: it would take LoRA's
    second matrix for any linear layer, and not start it at zero."""
    depth = next((depth for depth, each in enumerate(enclosing) if is_tuner_layer(each)), None)
    if depth is None or (depth and enclosing[depth - 1] is enclosing[depth].base_layer):
        return False
    if depth:
        if isinstance(module, nn.Linear | nn.modules.conv._ConvNd):
            module.reset_parameters()
        return True
    own = [tensor for name, tensor in module.named_parameters() if not name.startswith("base_layer.")]
    if all(tensor.is_meta for tensor in own):  # only the base layer is being made
        return True
    for name, config in next(filter(None, map(_configs, enclosing)), {}).items():
        if config.peft_type != "LORA" or config.init_lora_weights not in _RANDOM_LORA or config.use_dora:
            raise ZerofitError(
                f"The adapter {name!r} is on the meta device, where only a plain LoRA can be initialised. Load the "
                "base model with from_pretrained before you add the adapter."
            )
        if name in module.lora_embedding_A:
            nn.init.normal_(module.lora_embedding_A[name])
            nn.init.normal_(module.lora_embedding_B[name])
        module.reset_lora_parameters(name, config.init_lora_weights)
    return True


def merged(module: Any) -> nn.Module:
    """The plain layer that computes what an adapted one does. It writes to the module's tensors."""
    if is_adapted(module):
        merge = not module.disable_adapters and not (is_tuner_layer(module) and module.merged)
        if not merge and is_instance(module, "peft.utils", "ModulesToSaveWrapper"):
            module = module.original_module  # before 0.22, PEFT would unload to the trained copy
        elif hasattr(type(module), "unload_and_optionally_merge_module"):
            module = module.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None)
        else:
            if merge:
                module.merge()
            module = module.get_base_layer()
    for name, child in list(module.named_children()):
        module.add_module(name, merged(child))
    plain: nn.Module = module
    return plain
