"""DeepSpeed pickles `client_state`, so scripts put any object into it. Lightning puts the model's hyper-parameters."""

import io
import pickle
from typing import Any

import torch

from zerofit.checkpoint.format.encoding import encode
from zerofit.errors import CheckpointError

_PICKLED = "zerofit: from torch.save"


def packed(client_state: Any) -> Any:
    """Each value that a checkpoint has no form for becomes what torch.save writes."""
    if type(client_state) is not dict:
        return client_state
    return {key: _packed(value) for key, value in client_state.items()}


def _packed(value: Any) -> Any:
    try:
        encode(value, "", lambda _: "")
    except CheckpointError:
        try:
            torch.save(value, file := io.BytesIO())
        except (pickle.PicklingError, AttributeError, TypeError):
            return value  # the save names it, on all ranks
        return {_PICKLED: file.getvalue()}
    return value


def unpacked(client_state: Any) -> Any:
    if type(client_state) is not dict:
        return client_state
    return {key: _unpacked(key, value) for key, value in client_state.items()}


def _unpacked(key: Any, value: Any) -> Any:
    if not (isinstance(value, dict) and _PICKLED in value):
        return value
    try:
        return torch.load(io.BytesIO(value[_PICKLED]), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(value[_PICKLED]))
        raise CheckpointError(
            f"The checkpoint's client_state[{key!r}] is a pickle of {', '.join(sorted(names)) or 'objects'}. If you "
            "trust it, pass those to torch.serialization.add_safe_globals() before you load it."
        ) from None
