"""Before a job starts: what each agent finds on its host, and whether the hosts fit together."""

import importlib.metadata
import os
import platform
import shutil
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from zerofit.errors import ZerofitError
from zerofit.launcher import resources
from zerofit.launcher.hosts import Host
from zerofit.launcher.protocol import Facts
from zerofit.version import __version__


def versions() -> dict[str, str]:
    try:
        torch = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        torch = "none"
    return {"Python": ".".join(platform.python_version_tuple()[:2]), "torch": torch, "zerofit": __version__}


def missing_script(kind: str, name: str) -> str | None:
    if kind == "module":
        package = name.partition(".")[0]  # to look further would import it
        found = package and (Path(package).is_dir() or Path(f"{package}.py").exists() or find_spec(package))
        return None if found else f"has no module {name}. Install it there."
    if kind == "program":
        return None if shutil.which(name) else f"has no program {name}. Check the path, and that it is executable."
    return None if os.access(name, os.R_OK) else f"has no file {name}. Check the path, or add --module."


def look_around(folder: str, script: list[str]) -> Facts:
    """On the agent, which it leaves in the job's folder."""
    try:
        os.chdir(folder)
        problem = missing_script(*script)
    except OSError as error:
        problem = f"has no folder {folder} ({error.strerror}). Each host needs the job's files at the same path."
    addresses = os.environ.get("SSH_CONNECTION", "").split()[::2]
    return Facts(versions(), len(resources.visible_gpus()), [problem] if problem else [], addresses)


def slots_of(found: Mapping[Host, Facts | str]) -> dict[Host, list[int]]:
    """`found` has each host's facts, or why there are none. It raises one error with every problem of every host."""
    problems, slots, expected = [], {}, versions()
    some_have_gpus = any(isinstance(facts, Facts) and facts.gpus for facts in found.values())
    for host, facts in found.items():
        if isinstance(facts, str):
            problems.append((host.name, facts))
            continue
        differing = ((name, theirs) for name, theirs in facts.versions.items() if theirs != expected[name])
        texts = [
            f"has {name} {theirs}, and this host {expected[name]}. Install the same." for name, theirs in differing
        ]
        if some_have_gpus and not facts.gpus:
            texts.append("shows no GPU, but other hosts do. Check nvidia-smi there, or exclude it.")
        try:
            slots[host] = host.chosen_slots(facts.gpus)
            texts += [] if slots[host] else ["has no slot left. Exclude the whole host."]
        except ZerofitError as error:
            texts.append(str(error))
        problems += [(host.name, text) for text in (*facts.problems, *texts)]
    if problems:
        width = max(len(name) for name, _ in problems)
        raise ZerofitError("The job was not started." + "".join(f"\n  {n:<{width}}  {text}" for n, text in problems))
    return slots
