"""Which of a pretrained model's modules sequence parallelism acts on, and whether it can."""

import inspect
import re
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import nn

from zerofit.config import Config
from zerofit.errors import ConfigError
from zerofit.integrations.hugging_face.pretrained import is_pretrained, pretrained_parts

_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_MIXES_TOKENS = re.compile(r"Conv[123]d|BatchNorm|LSTM|GRU|Mamba|Recurrent|Rglru|DeltaNet|Indexer|Compressor")
# In a forward, these look along the sequence.
_ALONG_THE_SEQUENCE = {"cumsum", "cummax", "roll", "conv1d", "unfold", "tril", "triu", "fft"}
_CHUNKS = "_zerofit_takes_chunks"


@dataclass(frozen=True)
class SequencePlan:
    entries: list[Any]
    """The pretrained models from the outermost to the decoder. A script may call any of them."""
    blocks: list[nn.Module]
    attentions: list[Any]
    norms: list[nn.Module]
    """The decoder's own."""


def expect_chunks(model: nn.Module, *, in_training: bool, in_eval: bool) -> None:
    """As under Accelerate: each rank passes its own chunk and gets that chunk's loss, and gradients are added up."""
    vars(model).pop(_CHUNKS, None)
    if in_training:
        vars(model)[_CHUNKS] = (True, False) if in_eval else (True,)


def modes_with_chunks(model: nn.Module) -> tuple[bool, ...]:
    """The values of `training` for which the script splits the sequence itself."""
    return tuple(vars(model).get(_CHUNKS, ()))


def _names_in(module: nn.Module) -> set[str]:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return set(code.co_names if code else ())


def _takes_keywords(module: nn.Module) -> bool:
    parameters = inspect.signature(type(module).forward).parameters.values()
    return any(each.kind is each.VAR_KEYWORD for each in parameters)


def _layers(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists that hold attention or anything else that sees other tokens."""
    if isinstance(module, nn.ModuleList):
        return list(module) if any(_REGISTRY in _names_in(each) or _problem(each) for each in module.modules()) else []
    return [layer for child in module.children() for layer in _layers(child)]


def _problem(module: nn.Module) -> str | None:
    name, names = type(module).__name__, _names_in(module)
    is_attention = _REGISTRY in names
    if _MIXES_TOKENS.search(name) or names & _ALONG_THE_SEQUENCE:
        return "passes values between tokens outside of attention"
    if name.endswith("Attention") and not any(_REGISTRY in _names_in(each) for each in module.modules()):
        return "does not use transformers' attention interface"
    if is_attention and ("arange" in names or getattr(module, "is_cross_attention", False) or "Cross" in name):
        return "counts positions itself" if "arange" in names else "attends to another sequence"
    return "takes no further keywords" if is_attention and not _takes_keywords(module) else None


def plan_sequence(model: nn.Module, config: Config) -> SequencePlan:
    def refuse(why: str) -> NoReturn:
        raise ConfigError(
            f"{config.source}: sequence_parallel_size cannot serve {type(model).__name__}, because {why}. For long "
            "sequences on it, use `tiling` and activation_checkpointing.offload."
        )

    if len(parts := pretrained_parts(model)) != 1:
        refuse(f"it needs exactly one Hugging Face model, and found {len(parts)}")
    decoder = outer = parts[0][1]
    if getattr(outer.config, "is_encoder_decoder", False):
        refuse("it has an encoder and a decoder")
    while is_pretrained(inner := decoder.get_decoder()) and inner is not decoder:
        decoder = inner
    if getattr(decoder, "layerdrop", 0):
        refuse("with layerdrop the ranks would skip different blocks")
    blocks, name_of = _layers(decoder), {module: name for name, module in model.named_modules()}
    for module in (module for block in blocks for module in block.modules()):
        if problem := _problem(module):
            refuse(f"{name_of[module]} ({type(module).__name__}) {problem}")
    attentions = [module for block in blocks for module in block.modules() if _REGISTRY in _names_in(module)]
    if not attentions or not all(map(_takes_keywords, blocks)):
        refuse("it has no list of blocks that pass their keywords on to transformers' attention interface")
    heads = getattr(decoder.config, "num_attention_heads", None)
    if heads and (most := heads // config.tensor_parallel.size) < config.sequence_parallel_size:
        raise ConfigError(
            f"{config.source}: sequence_parallel_size is {config.sequence_parallel_size}, but each of its ranks needs "
            f"an attention head, and there are {most} to share. Use a size of {most} or less."
        )
    return SequencePlan(
        entries=[each for each in outer.modules() if is_pretrained(each) and decoder in set(each.modules())],
        blocks=blocks,
        attentions=attentions,
        norms=[child for child in decoder.children() if re.search("(Layer|RMS)Norm$", type(child).__name__)],
    )
