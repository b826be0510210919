"""Warnings that a process gives once."""

import functools
import logging

_log = logging.getLogger("zerofit")


@functools.cache
def say_once(notice: str) -> None:
    _log.warning("zerofit: %s", notice)
