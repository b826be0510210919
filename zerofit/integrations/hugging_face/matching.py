"""Pairs a file's keys with a model's tensors: by the model's own names, or as `from_pretrained` does."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from zerofit.checkpoint.format.tensor_file import Spec
from zerofit.checkpoint.state.inventory import portable
from zerofit.errors import summarize
from zerofit.integrations.hugging_face.adapters import copies_in, tensors_of_adapters
from zerofit.integrations.hugging_face.conversions import Conversion, has_conversions, map_keys
from zerofit.integrations.hugging_face.plain_model import PlainModel, is_pretrained, pretrained_models, uncompiled
from zerofit.integrations.hugging_face.saved_form import saved_form

# Parts of a base model that only some tasks train, so that a pretrained one often comes without them.
_FOR_A_TASK = re.compile(r"(^|\.)(pooler\.|masked_spec_embed$|mask_token$)")
_A_HEAD = re.compile(r"(^|_)(head|classifier|score|outputs)($|_)")
# Old files have what newer models compute.
_COMPUTED = [r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$"]


class Origin(NamedTuple):
    """Where a tensor's values come from: the one with this name among those that the conversion makes."""

    conversion: Conversion
    name: str
    stand_in: Tensor
    model: nn.Module
    """That in which it has the name."""

    def __str__(self) -> str:
        first, *others = self.conversion.keys
        return first if self.conversion.converter is None else f"{self.name} (from {first} and {len(others)} more)"


@dataclass
class Match:
    origins: dict[Tensor, list[Origin]] = field(default_factory=lambda: defaultdict(list))
    """A tied tensor has several if the file has several of its names."""
    missing: list[str] = field(default_factory=list)
    new: list[str] = field(default_factory=list)
    """Those that the file need not have, and has not."""
    faults: list[str] = field(default_factory=list)
    """Keys that do not fit, each in a sentence."""
    ignored: list[str] = field(default_factory=list)
    """Patterns of the keys that are expected to be spare."""
    used_mappings: dict[nn.Module, list[Any]] = field(default_factory=dict)

    def add(self, tensor: Tensor, origin: Origin) -> None:
        if origin.stand_in.shape != tensor.shape:
            self.faults.append(
                f"{origin} has shape {tuple(origin.stand_in.shape)}, but {tuple(tensor.shape)} in the model"
            )
        self.origins[tensor].append(origin)

    @property
    def keys(self) -> set[str]:
        conversions = {origin.conversion for origins in self.origins.values() for origin in origins}
        return {key for conversion in conversions for key in conversion.keys}


def match(model: nn.Module, stored: Mapping[str, Tensor]) -> Match:
    """`stored` has a meta tensor for each key."""
    pretrained = dict.fromkeys(pretrained_models(model))
    own = _by_own_names(model, stored, every_tied_name=bool(pretrained))
    if not pretrained or not has_conversions():
        return own
    plains = [PlainModel(each) for each in pretrained]
    is_bare = is_pretrained(uncompiled(model)) and not plains[0].adapted
    if not own.missing and not own.faults and not (is_bare and _is_saved_under_own_names(plains[0])):
        return own  # a state_dict, which a converter could take for the Hub's form and convert once more
    converted = _as_from_pretrained(model, plains, stored)
    # A wrapper's own state_dict that is not whole must be refused as that, and not pass for a body with a new head.
    return converted if is_bare or len(converted.keys) >= len(own.keys) else own


def _is_saved_under_own_names(plain: PlainModel) -> bool:
    specs = {name: Spec(tensor.dtype, list(tensor.shape)) for name, tensor in plain.tensors.items()}
    try:
        return saved_form(plain, specs).keys() <= specs.keys()
    except Exception:  # then no file in that form can have been saved
        return False


def _saved_tensors(model: nn.Module) -> dict[Tensor, list[str]]:
    tensors, names = {*model.parameters(), *model.buffers()}, defaultdict(list)
    for name, value in model.state_dict(keep_vars=True).items():
        if isinstance(value, Tensor) and value in tensors:
            names[value].append(name)
    return names


def _by_own_names(model: nn.Module, stored: Mapping[str, Tensor], *, every_tied_name: bool) -> Match:
    """Unless `every_tied_name`, the first that the file has counts, and the others are not compared with it."""
    found, keys, saved = Match(), {portable(key): key for key in stored}, _saved_tensors(model)
    names = defaultdict(list, saved)
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        if name not in names[tensor]:  # a file may have what the state_dict leaves out
            names[tensor] = [*names[tensor], name]
    for tensor, spellings in names.items():
        present = [keys[name] for name in dict.fromkeys(map(portable, spellings)) if name in keys]
        for key in present if every_tied_name else present[:1]:
            found.add(tensor, Origin(Conversion(key, {key: None}), key, stored[key], model))
        found.ignored += [f"^{re.escape(key)}$" for key in present[1:]]
        if not present and tensor in saved:
            found.missing.append(portable(spellings[0]))
    return found


def _as_from_pretrained(model: nn.Module, plains: list[PlainModel], stored: Mapping[str, Tensor]) -> Match:
    found = Match()
    for plain in plains:
        _add_pretrained(found, plain, stored)
    # What a module of the user's adds around them is a head too. An adapter that has values is nothing new.
    known = {*found.origins, *(tensor for plain in plains for tensor in plain.tensors.values())}
    known |= {tensor for tensor in tensors_of_adapters(model, plains) if not tensor.is_meta}
    found.new += [portable(names[0]) for tensor, names in _saved_tensors(model).items() if tensor not in known]
    return found


def _add_pretrained(found: Match, plain: PlainModel, stored: Mapping[str, Tensor]) -> None:
    skeleton, mapped = plain.skeleton, map_keys(plain.skeleton, list(stored))
    found.used_mappings[plain.model] = mapped.used
    found.ignored += [*_COMPUTED, *(skeleton._keys_to_ignore_on_load_unexpected or ())]
    origins: dict[str, Origin] = {}
    for conversion in mapped.conversions:
        try:
            made = conversion.apply(stored)
        except Exception as error:
            count = len(conversion.keys)
            found.faults.append(f"{conversion.name} cannot be made from {count} keys ({summarize(error)})")
            continue
        origins |= {name: Origin(conversion, name, stand_in, plain.model) for name, stand_in in made.items()}
    for name, tensor in plain.tensors.items():
        if name in origins and not _is_head_of_another_size(plain, name, origins[name]):
            found.add(tensor, origins[name])
    _follow_declared_ties(found, plain)
    for original, copy in copies_in(plain):
        if original in found.origins:
            found.origins[copy] = found.origins[original]
    _sort_the_rest(found, plain)


def _follow_declared_ties(found: Match, plain: PlainModel) -> None:
    """A file has one name of a tie. The model may have two tensors for it: accelerate's meta device undoes ties."""
    for pair in getattr(plain.skeleton, "all_tied_weights_keys", {}).items():
        for name, other in (pair, pair[::-1]):
            tensor, twin = plain.tensors.get(name), plain.tensors.get(other)
            if tensor is not None and twin is not None and twin in found.origins and tensor not in found.origins:
                found.add(tensor, found.origins[twin][0])


def _sort_the_rest(found: Match, plain: PlainModel) -> None:
    """Of the tensors that the file lacks, some are computed, some are a new head's, and the others are missing."""
    skeleton, names = plain.skeleton, defaultdict(list)
    for name, tensor in plain.tensors.items():
        if tensor not in found.origins:
            names[tensor].append(name)
    optional = [r"\.num_batches_tracked$", *(skeleton._keys_to_ignore_on_load_missing or ())]
    optional += [f"^{re.escape(name)}$" for name in skeleton._keys_to_ignore_on_save or ()]
    for spellings in names.values():
        if all(re.search("|".join(optional), name) for name in spellings):
            continue
        if all(_is_head(skeleton, name) for name in spellings):
            found.new.append(spellings[0])
        else:
            found.missing.append(spellings[0])


def _is_head(skeleton: Any, name: str) -> bool:
    if _FOR_A_TASK.search(name):
        return True
    top = name.partition(".")[0]
    if skeleton.base_model is skeleton:
        return bool(_A_HEAD.search(top))
    child = getattr(skeleton, top)
    return child is not skeleton.base_model and not (isinstance(child, nn.Module) and any(pretrained_models(child)))


def _is_head_of_another_size(plain: PlainModel, name: str, origin: Origin) -> bool:
    """A classifier for another number of labels."""
    theirs, ours = origin.stand_in.shape, plain.tensors[name].shape
    labels = getattr(plain.skeleton.config, "num_labels", None)
    is_resized = theirs != ours and theirs[1:] == ours[1:] and ours[:1] == (labels,)
    return is_resized and _is_head(plain.skeleton, name)
