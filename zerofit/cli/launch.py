"""`zerofit launch`."""

import argparse
import os
import re
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zerofit.cli import arguments, deepspeed_flags
from zerofit.errors import ZerofitError

if TYPE_CHECKING:
    from zerofit.launcher.hosts import Host
    from zerofit.launcher.job import Job
    from zerofit.launcher.routes import Route

_DEEPSPEEDS_HOSTFILE = Path("/job/hostfile")
_AGREED_PORT = 29500


def adder(group: Any, actions: list[argparse.Action]) -> Any:
    def add(names: str, text: str, metavar: str | None = None, **options: Any) -> None:
        """DeepSpeed's underscored spellings work too, but are left out of the help."""
        options |= {"metavar": metavar} if metavar else {"action": "store_true"}
        action = group.add_argument(*names.split(), help=text, **options)
        actions.append(action)
        if underscored := [f"--{name[2:].replace('-', '_')}" for name in names.split() if "-" in name[2:]]:
            group.add_argument(*underscored, help=argparse.SUPPRESS, dest=action.dest, **options)

    return add


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "launch",
        help="run a training script on several processes and hosts",
        description="Run a training script on several processes and hosts. All after SCRIPT goes to the script.",
        usage="zerofit launch [options] SCRIPT [arguments ...]",
        allow_abbrev=False,
    )
    add = adder(parser.add_argument_group("tuning"), [])
    add(
        "--autotuning",
        "DeepSpeed's way to say `zerofit autotune`, without or with --run",
        "MODE",
        choices=("tune", "run"),
    )
    add_job_options(parser)
    parser.set_defaults(run=_run)


def add_job_options(parser: argparse.ArgumentParser) -> None:
    actions: list[argparse.Action] = []
    count, seconds = {"type": arguments.count}, {"type": arguments.seconds}
    add = adder(parser.add_argument_group("where"), actions)
    add("--hostfile -H", "lines of `host slots=N` (default: SLURM's hosts, or this one)", "FILE", type=Path)
    add("--include -i", "only these hosts and slots, as in h1@h2:0,2", "FILTER")
    add("--exclude -e", "all but these", "FILTER")
    add("--num-nodes", "use the first N hosts", "N", **count)
    add("--num-procs --num-gpus -n", "on each host (default: its slots, else its GPUs, else 1)", "N", **count)
    add("--dry-run", "print the ranks and the commands, and start nothing")

    add = adder(parser.add_argument_group("how the hosts are reached"), actions)
    add("--launcher", "ssh or slurm (default: slurm inside an allocation)", "KIND", type=str.lower)
    add("--launcher-args", 'more options for ssh or srun, as in --launcher-args="-F config"', "TEXT", default="")
    add("--ssh-port", "(default: as ssh's config has it)", "PORT", type=arguments.port)
    add("--no-ssh", "start only this host's workers; run the command on every host")
    add("--node-rank", "with --no-ssh, this host's place among the hosts", "N", type=arguments.index)
    add("--master-addr", "the first host's address, as the others reach it", "ADDRESS")
    add("--master-port", "(default: a free port; 29500 with --no-ssh)", "PORT", type=arguments.port, default=0)

    add = adder(parser.add_argument_group("the workers"), actions)
    add("--module -m", "SCRIPT is a module, as for `python -m`")
    add("--no-python", "SCRIPT is a program")
    add("--as-deepspeed", "make `import deepspeed` give zerofit")
    add("--pass-local-rank", "give the script --local_rank=N (the default with --as-deepspeed)")
    add("--no-local-rank", "do not")
    add("--env", "set a variable; KEY alone takes its value here", "KEY=VALUE", action="append", default=[])
    add("--config", "its sections replace those of the script's config", "FILE", type=Path)
    add("--bind-cores-to-rank", "keep each rank on its share of the cores")
    add("--log-dir", "also write each rank's output to a file here", "DIR", type=Path)

    add = adder(parser.add_argument_group("failures"), actions)
    add("--max-restarts", "start a failed job again, from its checkpoint", "N", type=arguments.index, default=0)
    add("--host-timeout", "a host that is silent this long is lost (default: 60)", "SECONDS", default=60, **seconds)
    add("--stall-timeout", "show stacks after no step or output (default: 300)", "SECONDS", default=300, **seconds)
    add("--save-timeout", "from SIGTERM to SIGKILL (default: 300)", "SECONDS", default=300, **seconds)
    deepspeed_flags.add_to(parser)
    # One list, because argparse would drop a `--` that follows a positional of its own.
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(job_actions=actions)


def job_flags(options: argparse.Namespace) -> list[str]:
    """The flags that give these options again, but for --config."""
    flags = []
    for action in options.job_actions:
        flag, value = action.option_strings[0], getattr(options, action.dest)
        if value != action.default and flag != "--config":
            values = value if isinstance(value, list) else [value]
            flags += [flag] if value is True else [f"{flag}={each}" for each in values]
    return flags


def _refuse_contradictions(options: argparse.Namespace) -> None:
    from zerofit.comm import slurm

    tasks = int(os.environ["SLURM_STEP_NUM_TASKS"]) if slurm.is_task() else 1
    problems = {
        "pass only one of --module and --no-python.": options.module and options.no_python,
        "pass only one of --pass-local-rank and --no-local-rank.": options.pass_local_rank and options.no_local_rank,
        "--no-ssh and --node-rank go together.": options.no_ssh != (options.node_rank is not None),
        f"--launcher is {options.launcher}. Use ssh or slurm: zerofit needs no MPI.": (
            options.launcher not in (None, "ssh", "pdsh", "slurm")
        ),
        "--host-timeout must be 3 s or more.": options.host_timeout < 3,
        "with --no-ssh no launcher can restart the other hosts. Let your scheduler restart the job, and set "
        "checkpoint.auto_resume.": options.no_ssh and options.max_restarts,
        f"srun has started it {tasks} times, and each would start the whole job. Leave srun out, or add --no-ssh "
        "--node-rank $SLURM_NODEID.": tasks > 1 and not options.no_ssh,
    }
    if found := [text for text, applies in problems.items() if applies]:
        raise ZerofitError(found[0])


def _hosts_and_route(options: argparse.Namespace) -> tuple[list["Host"], "Route"]:
    from zerofit.launcher import allocation, hosts, routes

    in_slurm = options.launcher == "slurm" or (not options.launcher and "SLURM_JOB_NODELIST" in os.environ)
    if options.hostfile or (not in_slurm and _DEEPSPEEDS_HOSTFILE.is_file()):
        listed = hosts.read_hostfile(options.hostfile or _DEEPSPEEDS_HOSTFILE)
    elif options.no_ssh and options.num_nodes:
        if not options.master_addr and options.num_nodes > 1:
            raise ZerofitError("--no-ssh needs the first host's address. Add --master-addr, or --hostfile.")
        listed = [hosts.Host(f"node{node}") for node in range(options.num_nodes)]
    else:
        listed = allocation.hosts() if in_slurm else [hosts.Host("localhost")]
    chosen = hosts.select(listed, options.include, options.exclude, options.num_nodes, options.num_procs)
    if options.no_ssh and options.node_rank >= len(chosen):
        raise ZerofitError(f"--node-rank is {options.node_rank}, but the hosts are numbered 0 to {len(chosen) - 1}.")
    try:
        extra = shlex.split(options.launcher_args)
    except ValueError as error:
        raise ZerofitError(f"--launcher-args cannot be read: {error}.") from None
    if options.no_ssh or (in_slurm and len(chosen) == 1 and routes.is_this_host(chosen[0])):
        return chosen, routes.Route("local")
    if in_slurm:
        names_gpus = any(re.match("-G|--(gres|gpus(-per-[a-z]+)?)(=|$)", word) for word in extra)
        gpus = {} if names_gpus else allocation.gpu_options([host.name for host in chosen])
        return chosen, routes.Route("slurm", extra, options.host_timeout, gpus)
    port = ["-p", str(options.ssh_port)] if options.ssh_port else []
    return chosen, routes.Route("ssh", [*port, *extra], options.host_timeout)


def job_of(options: argparse.Namespace) -> "Job":
    from zerofit.compat import activation
    from zerofit.launcher import environment
    from zerofit.launcher.job import Job

    words = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not words:
        raise ZerofitError("name a script, as in `zerofit launch --num-procs 2 train.py`.")
    _refuse_contradictions(options)
    hosts, route = _hosts_and_route(options)
    variables = environment.for_all_hosts(options.env)
    if options.config:
        from zerofit.config import overriding

        variables |= overriding.variable_for(options.config)
    if options.as_deepspeed:
        variables |= activation.for_workers(variables.get("PYTHONPATH"))
    return Job(
        script=words[0],
        arguments=words[1:],
        hosts=hosts,
        kind="module" if options.module else "program" if options.no_python else "file",
        route=route,
        node_rank=options.node_rank,
        variables=variables,
        master_address=options.master_addr,
        master_port=options.master_port or (_AGREED_PORT if options.no_ssh and len(hosts) > 1 else 0),
        pass_local_rank=options.pass_local_rank or (options.as_deepspeed and not options.no_local_rank),
        bind_cores=options.bind_cores_to_rank,
        log_dir=options.log_dir,
        max_restarts=options.max_restarts,
        stall_seconds=options.stall_timeout,
        save_seconds=options.save_timeout,
    )


def run_job(job: "Job") -> int:
    from zerofit.launcher.launch import launch

    outcome = launch(job)
    if outcome.explanation:
        print(f"zerofit launch: {outcome.explanation}", file=sys.stderr)
    return outcome.code


def _run(options: argparse.Namespace) -> int:
    from zerofit.launcher.launch import dry_run

    try:
        job = job_of(options)
        if options.dry_run:
            print(dry_run(job))
            return 0
    except ZerofitError as error:
        raise ZerofitError(f"zerofit launch: {error}") from None
    return run_job(job)
