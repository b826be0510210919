"""Train PyTorch models too large for plain data parallelism.

Names load on first use, so that the command line starts without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from zerofit.launcher.heartbeat import show_stack_on_request as _show_stack_on_request
from zerofit.version import __version__ as __version__

if TYPE_CHECKING:
    from zerofit.api import initialize
    from zerofit.checkpoint.state.attachments import Stateful
    from zerofit.config import Config
    from zerofit.engine import Engine
    from zerofit.engine.data.loader import ShardedLoader
    from zerofit.errors import CheckpointError, ConfigError, RankError, ZerofitError
    from zerofit.phases import Phase
    from zerofit.training import fit
    from zerofit.zero.memory_report import MemoryReport
    from zerofit.zero.state.shards import Shard

__all__ = [
    "CheckpointError",
    "Config",
    "ConfigError",
    "Engine",
    "MemoryReport",
    "Phase",
    "RankError",
    "Shard",
    "ShardedLoader",
    "Stateful",
    "ZerofitError",
    "fit",
    "initialize",
]

_HOMES = {
    "CheckpointError": "errors",
    "Config": "config",
    "ConfigError": "errors",
    "Engine": "engine",
    "MemoryReport": "zero.memory_report",
    "Phase": "phases",
    "RankError": "errors",
    "Shard": "zero.state.shards",
    "ShardedLoader": "engine.data.loader",
    "Stateful": "checkpoint.state.attachments",
    "ZerofitError": "errors",
    "fit": "training",
    "initialize": "api",
}

_show_stack_on_request()  # here, because a script can stall long before `initialize`


def __getattr__(name: str) -> Any:
    if name in ("compat", "parallel", "tiling", "training"):
        return import_module(f"zerofit.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'zerofit' has no attribute {name!r}")
    return getattr(import_module(f"zerofit.{_HOMES[name]}"), name)
