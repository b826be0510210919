"""What zerofit offers under DeepSpeed's names is there in DeepSpeed too, with its arguments in the same order."""

import argparse
import functools
import importlib
import inspect
from unittest import mock

import pytest

from zerofit.cli.launch import add_to
from zerofit.compat import deepspeed as ours
from zerofit.compat import surface

OFFERED = [(path, name) for path, names in surface.MODULES.items() for name in names]


def find_theirs(path, name):
    try:
        return getattr(importlib.import_module(f"deepspeed.{path}".rstrip(".")), name)
    except ModuleNotFoundError:  # such as deepspeed.zero, which is only an attribute
        return functools.reduce(getattr, [*path.split("."), name], importlib.import_module("deepspeed"))


def positional(thing):
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return [each.name for each in inspect.signature(thing).parameters.values() if each.kind is kinds]


def test_the_version_is_the_one_that_is_tested():
    assert ours.__version__.partition("+")[0] == find_theirs("", "__version__")


@pytest.mark.parametrize(("path", "name"), OFFERED)
def test_arguments_come_in_deepspeeds_order(path, name):
    mine, theirs = functools.reduce(getattr, filter(None, [*path.split("."), name]), ours), find_theirs(path, name)
    if order := getattr(mine, "_ORDER", None):
        assert order.split() == [
            each for each in positional(theirs) if each not in ("optimizer", "last_batch_iteration")
        ]
    elif (
        name not in ("DeepSpeedEngine", "DeepSpeedConfigError")
        and callable(mine)
        and mine.__module__.startswith("zerofit")
    ):
        shared = min(len(positional(mine)), len(positional(theirs)))
        assert positional(mine)[:shared] == positional(theirs)[:shared]


def test_the_launcher_knows_every_flag_of_deepspeeds():
    add_to(commands := argparse.ArgumentParser().add_subparsers())
    with mock.patch.object(argparse.ArgumentParser, "parse_args", lambda parser, **_: parser):
        theirs = find_theirs("launcher.runner", "parse_args")()
    assert not theirs._option_string_actions.keys() - commands.choices["launch"]._option_string_actions.keys()
