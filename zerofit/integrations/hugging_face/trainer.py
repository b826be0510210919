"""Trainer, inside a trial of the tuner."""

import sys


def turn_off_trainers_saves() -> None:
    """Beside the engine's checkpoint, it writes files of its own, and removes older folders."""
    if module := sys.modules.get("transformers.trainer"):
        for owner, name in ((module.Trainer, "_save_checkpoint"), (module, "deepspeed_load_checkpoint")):
            setattr(owner, name, lambda *args, **kwargs: None)
