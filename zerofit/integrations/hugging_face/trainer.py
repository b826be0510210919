"""What transformers' Trainer needs beyond DeepSpeed's names."""

import sys
import traceback
import weakref


class CallingTrainer:
    """The Trainer that is making an engine, if one is.

    Each `train()` destroys the engine of an earlier `evaluate()` or `train()`, and then goes on to use it, since
    Trainer makes a new one only while its model is not wrapped.
    """

    def __init__(self) -> None:
        kind = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
        frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_varnames[:1] == ("self",))
        found = (each for frame in frames if isinstance(each := frame.f_locals.get("self"), kind))
        self._trainer = next(map(weakref.ref, found), None)

    def let_go_of(self, engine: object) -> None:
        if self._trainer and (trainer := self._trainer()) and trainer.model_wrapped is engine:
            trainer.model_wrapped, trainer.deepspeed = trainer.model, None


def turn_off_trainers_saves() -> None:
    """For a tuner's trial. Beside the engine's checkpoint, it writes files of its own, and removes older folders."""
    if module := sys.modules.get("transformers.trainer"):
        for owner, name in ((module.Trainer, "_save_checkpoint"), (module, "deepspeed_load_checkpoint")):
            setattr(owner, name, lambda *args, **kwargs: None)
