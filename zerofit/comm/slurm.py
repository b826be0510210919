"""A process that `srun` has started: its place in the job, under torchrun's names. Nothing here loads torch."""

import os

import psutil


def is_task() -> bool:
    """Only srun sets this variable. A batch script's own process has SLURM_NTASKS too, but is alone."""
    return "SLURM_STEP_NUM_TASKS" in os.environ and not _was_typed_into_a_shell()


def _was_typed_into_a_shell() -> bool:
    """Under `srun --pty bash` the shell is task 0, and the step's other tasks do not run its commands."""
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    # A further srun inherits that variable, but its tasks have no terminal. And `srun --pty python` has one, but
    # only an interactive shell gives its commands a process group of their own.
    try:
        task = psutil.Process(int(os.environ.get("SLURM_TASK_PID", "")))
        return task.terminal() is not None and os.getpgid(task.pid) != os.getpgrp()
    except psutil.Error:  # a container hides the task
        return os.isatty(0)
    except ValueError:
        return True


def place() -> dict[str, str]:
    """Empty if this is no task, or if another launcher inside the task has given this process a different place."""
    env = os.environ
    if not is_task():
        return {}
    found = {"RANK": env["SLURM_PROCID"], "WORLD_SIZE": env["SLURM_STEP_NUM_TASKS"]}
    if "RANK" in env and "WORLD_SIZE" in env and any(env[name] != value for name, value in found.items()):
        return {}
    if "SLURM_LOCALID" in env:
        found["LOCAL_RANK"] = env["SLURM_LOCALID"]
    if env.get("SLURM_STEP_NUM_NODES") == "1":
        found["LOCAL_WORLD_SIZE"] = found["WORLD_SIZE"]
    elif tasks_on_this_node := env.get("SLURM_GTIDS"):
        found["LOCAL_WORLD_SIZE"] = str(len(tasks_on_this_node.split(",")))
    return found


def export_place() -> None:
    """For the script, and for libraries such as Accelerate, which know only torchrun's variables."""
    if found := place():
        os.environ.update(RANK=found["RANK"], WORLD_SIZE=found["WORLD_SIZE"])
        for name, value in found.items():
            os.environ.setdefault(name, value)
        export_rendezvous_address()


def export_rendezvous_address() -> None:
    env = os.environ
    if "SLURM_STEP_NODELIST" in env:
        env.setdefault("MASTER_ADDR", _first_host(env["SLURM_STEP_NODELIST"]))
        job_step = int(env.get("SLURM_JOB_ID", 0)) * 16 + int(env.get("SLURM_STEP_ID", 0))
        env.setdefault("MASTER_PORT", str(15000 + job_step % 15000))


def _first_host(hosts: str) -> str:
    """The first name in a list such as `gpu[03-06,09],cpu1`."""
    name, inside, skipping = "", False, False
    for character in hosts:
        if character in "[]":
            inside, skipping = character == "[", False
        elif inside and character in ",-":
            skipping = True
        elif character == ",":
            break
        elif not skipping:
            name += character
    return name
