"""The user's settings, with DeepSpeed's keys and meanings. Nothing here imports torch."""

from zerofit.config.batch import BatchSizes
from zerofit.config.loading import ConfigSource, load_config
from zerofit.config.schema import Config

__all__ = ["BatchSizes", "Config", "ConfigSource", "load_config"]
