"""One of torch's schedulers, named in the config.

torch's own `load_state_dict` brings back a scheduler's arguments with its position, so an edited config would be
ignored after a resume. Like `Schedule`, these take only the position from a checkpoint.
"""

import warnings
from typing import Any

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from zerofit.config.optimizers import SchedulerConfig

_PROGRESS_ON_A_PLATEAU = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch", "_last_lr")


def torch_scheduler(optimizer: Optimizer, config: SchedulerConfig) -> LRScheduler:
    base, options = getattr(lr_scheduler, config.type), config.params.settings()
    options = {name: list(value) if isinstance(value, tuple) else value for name, value in options.items()}

    def keep_progress(self: ReduceLROnPlateau, state_dict: dict[str, Any]) -> None:
        vars(self).update({name: state_dict[name] for name in _PROGRESS_ON_A_PLATEAU})

    def replay(self: LRScheduler, state_dict: dict[str, Any]) -> None:
        """Most of them work each rate out from the one before, so a position is reached from the start."""
        steps = state_dict["last_epoch"]
        for group in self.optimizer.param_groups:
            group["lr"] = group.pop("initial_lr", group["lr"])
        base.__init__(self, self.optimizer, **options)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # that the optimizer has not stepped
            for _ in range(steps):
                self.step()

    # A checkpoint knows a scheduler by its class's name.
    cls = type(config.type, (base,), {"load_state_dict": keep_progress if base is ReduceLROnPlateau else replay})
    scheduler: LRScheduler = cls(optimizer, **options)
    return scheduler
