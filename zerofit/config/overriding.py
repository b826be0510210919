"""`zerofit launch --config FILE`: the file's sections replace those of the config that the script passes."""

import json
import os
from pathlib import Path

from zerofit.config.batch import BATCH_KEYS
from zerofit.config.loading import ConfigSource, load_config, settings_of, validate
from zerofit.config.schema import Config

# The settings travel as text, because the file may be on the launcher's host alone.
_VARIABLE = "_ZEROFIT_CONFIG"
# Half of such a set from each side would contradict itself.
_TOGETHER = (
    set(BATCH_KEYS),
    {"fp16", "bf16", "bfloat16", "torch_autocast"},
)


def variable_for(path: Path) -> dict[str, str]:
    return {_VARIABLE: json.dumps([str(path), settings_of(load_config(path))])}


def load_with_override(source: ConfigSource) -> Config:
    own = load_config(source)
    if _VARIABLE not in os.environ:
        return own
    name, settings = json.loads(os.environ[_VARIABLE])
    replaced = set(settings).union(*(keys for keys in _TOGETHER if keys & set(settings)))
    kept = {key: value for key, value in settings_of(own).items() if key not in replaced}
    return validate(kept | settings, f"{name} over {own.source}")
