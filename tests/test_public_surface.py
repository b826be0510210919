"""What programs may rely on. public_surface.txt gains a line for each new name, flag or key, and never loses one."""

import argparse
import importlib
import inspect
from pathlib import Path

import zerofit
from zerofit.cli import as_deepspeed, autotune, checkpoint, config, doctor, launch, plan
from zerofit.compat.surface import MODULES
from zerofit.config.reference import all_paths

PINNED = Path(__file__).with_name("public_surface.txt")
# Only the library makes these, so their constructors are not public.
GIVEN_OUT = {"DeepSpeedEngine", "Engine", "MemoryReport", "Run", "ShardedLoader"}


def signature_of(function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    plain = (type(None), bool, int, float, str, tuple, type)
    return inspect.Signature([p if isinstance(p.default, plain) else p.replace(default=...) for p in parameters])


def describe(name, thing):
    is_ours = getattr(thing, "__module__", "").startswith("zerofit")
    if not is_ours or not inspect.isclass(thing):
        yield f"{name}{signature_of(thing)}" if is_ours and inspect.isfunction(thing) else name
        return
    yield name
    members = {
        key: value
        for cls in thing.__mro__[::-1]
        if cls.__module__.startswith("zerofit")
        for key, value in vars(cls).items()
    }
    for key, member in members.items():
        is_constructor = key == "__init__" and inspect.isfunction(member) and thing.__name__ not in GIVEN_OUT
        is_public = not key.startswith(("_", "model_")) and thing.__name__ not in ("Config", "BatchSizes")
        if is_public or (is_constructor and member.__module__.startswith("zerofit")):
            yield f"{name}.{key}{signature_of(member) if inspect.isfunction(member) else ''}"


def flags_of(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags_of(command)
        elif action.dest != "help":
            yield from (f"{parser.prog} {flag}" for flag in action.option_strings or [action.dest])


def surface():
    for package in (
        "zerofit",
        "zerofit.compat",
        "zerofit.config",
        "zerofit.parallel",
        "zerofit.tiling",
        "zerofit.training",
    ):
        module = importlib.import_module(package)
        for name in module.__all__:
            yield from describe(f"{package}.{name}", getattr(module, name))
    described = set()
    for path, names in MODULES.items():
        for name, home in names.items():
            module, attribute = home.split(":")
            full_name = ".".join(filter(None, ["deepspeed", path, name]))
            is_new = home not in described and module.startswith("zerofit")
            yield from (
                describe(full_name, getattr(importlib.import_module(module), attribute)) if is_new else [full_name]
            )
            described.add(home)
    parser = argparse.ArgumentParser(prog="zerofit")
    commands = parser.add_subparsers()
    for command in (launch, as_deepspeed, autotune, plan, config, checkpoint, doctor):
        command.add_to(commands)
    yield from flags_of(parser)
    yield from (f"config key {path}" for path in all_paths())


def test_signatures_flags_and_config_keys_are_the_pinned_ones():
    pinned, found = set(PINNED.read_text().splitlines()), set(surface())
    assert not pinned - found, "a released program may use these"
    assert not found - pinned, f"if these are meant to be public, add them to {PINNED.name}"


def test_names_that_stored_files_refer_to_stay_where_they_are():
    """Pickled models refer to all but the last, and the script beside each checkpoint to that."""
    for name in (
        "zero.hooks:do_nothing",
        "low_precision.bitsandbytes:_new_state",
        "low_precision.trainable:_Rewrapping",
        "parallel.checks:refuse_state_dict",
        "compat.zero_to_fp32:main",
    ):
        module, function = name.split(":")
        assert getattr(importlib.import_module(f"zerofit.{module}"), function).__module__ == f"zerofit.{module}"


def test_public_surface_is_deliberate():
    names = """CheckpointError Config ConfigError Engine MemoryReport Phase RankError Shard ShardedLoader Stateful
        ZerofitError fit initialize"""
    assert zerofit.__all__ == names.split()
    assert all(getattr(zerofit, name) for name in zerofit.__all__) and zerofit.compat.__all__ == ["install"]
    methods = """add_companion add_state add_step_observer backward companions dataloader destroy eval_batch export
        for_each_shard forward freeze_and_free full_state_dict full_tensor full_weights gather_from_ranks gathered
        get_global_grad_norm global_samples global_steps gradient_accumulation_steps is_gradient_accumulation_boundary
        load_checkpoint loss_scale memory_report no_sync offload_states reload_states save_checkpoint scale
        set_full_tensor set_gradient_accumulation_boundary skipped_steps step step_loss sum_over_ranks tokens_per_expert
        train_batch train_batch_size train_micro_batch_size_per_gpu wait_for_checkpoint watch_phases zero_grad"""
    assert sorted(name for name in vars(zerofit.Engine) if not name.startswith("_")) == methods.split()
    training = """Callback ChannelsLast GradientStatistics LabelSmoothing LayerFreezing MixUp MovingAverage
        ProgressiveResizing Pruning Run SelectiveBackprop SequenceLengthWarmup averaged_weights evaluate fit
        freeze_layers hold_masks mix_up prune resize_images rewind select_hardest shorten_sequences smooth_labels
        to_channels_last update_average"""
    assert zerofit.training.__all__ == training.split()
