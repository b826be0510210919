"""The tensors that `save_pretrained` writes, as recipes. transformers' own code decides; it is only watched."""

import contextlib
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from zerofit.checkpoint.export.recipes import sources_of
from zerofit.checkpoint.export.tracing import Tensors, trace
from zerofit.checkpoint.format.manifest import Recipe
from zerofit.checkpoint.format.tensor_file import Spec
from zerofit.integrations.hugging_face.plain_model import PlainModel


class _Traced(NamedTuple):
    question: Any
    recipes: dict[str, Recipe]


# A model with hundreds of experts takes seconds to trace, and every save asks again.
_traced: weakref.WeakKeyDictionary[nn.Module, _Traced] = weakref.WeakKeyDictionary()


def saved_form(plain: PlainModel, specs: Mapping[str, Spec], *, dequantised: bool = False) -> dict[str, Recipe]:
    """`specs` stands for the state_dict. The result is in its order, so that the tensors of a block are neighbours."""
    specs = _without_repeats(plain.skeleton, specs)
    question = specs, (conversions := getattr(plain.model, "_weight_conversions", None))
    if dequantised and conversions:  # among them is the one that put each quantised weight together
        plain.skeleton._weight_conversions = [each for each in conversions if not _is_of_quantizer(each)]
    if (known := _traced.get(plain.model)) and known.question == question:
        return known.recipes
    recipes = trace(lambda state: _as_saved(plain.skeleton, state), specs)
    places = {name: place for place, name in enumerate(specs)}
    recipes = dict(sorted(recipes.items(), key=lambda item: places[sources_of(item[1])[0]]))
    _traced[plain.model] = _Traced(question, recipes)
    return recipes


def _is_of_quantizer(conversion: Any) -> bool:
    return any(hasattr(operation, "hf_quantizer") for operation in getattr(conversion, "operations", ()))


def _without_repeats(skeleton: Any, specs: Mapping[str, Spec]) -> dict[str, Spec]:
    """Without what the model makes anew when it is loaded: tied names, and tables that it computes."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    left_out = set(skeleton._keys_to_ignore_on_save or ())
    tensors = dict(
        skeleton.named_parameters(remove_duplicate=False), **dict(skeleton.named_buffers(remove_duplicate=False))
    )
    state = {name: tensors[name] for name in specs if name in tensors and name not in left_out}
    # It refuses ties that the model does not declare. `from_pretrained` would not restore those, so all names stay.
    with contextlib.suppress(RuntimeError):
        left_out |= state.keys() - remove_tied_weights_from_state_dict(dict(state), skeleton).keys()
    return {name: spec for name, spec in specs.items() if name not in left_out}


def _as_saved(skeleton: Any, state: Tensors) -> Tensors:
    from transformers.core_model_loading import revert_weight_conversion

    saved: Tensors = revert_weight_conversion(skeleton, state)
    return saved
