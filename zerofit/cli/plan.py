"""`zerofit plan`."""

import argparse
import dataclasses
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zerofit.cli import arguments
from zerofit.errors import ZerofitError

if TYPE_CHECKING:
    from zerofit.planner.hardware import Hardware

_LONGEST = "longest"


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(arguments.count, text.split("x")))


def _length(text: str) -> int | str:
    return text if text == _LONGEST else arguments.count(text)


def add_to(commands: Any) -> None:
    summary = "say whether a model will fit, how, and how fast, with no GPU and no weights"
    parser = commands.add_parser("plan", help=summary, description=summary.capitalize() + ".", allow_abbrev=False)
    add = parser.add_argument
    add("--model", required=True, help="a Hugging Face name, folder or config.json; or module:factory")
    add("--world-size", required=True, type=arguments.count, metavar="N", help="GPUs in all")
    add(
        "--gpus-per-node", type=arguments.count, metavar="N", help="adds hybrid sharding, and the traffic between hosts"
    )
    add(
        "--tensor-size", type=arguments.count, nargs="+", default=(), metavar="N", help="tensor-parallel sizes to cover"
    )
    add(
        "--pipeline-stages", type=arguments.count, nargs="+", default=(), metavar="N", help="numbers of stages to cover"
    )
    add("--backend", choices=("nccl", "gloo"), default="nccl", help="whose pattern of traffic (default: nccl)")
    add("--device", metavar="NAME", help="as in h100-80gb, or a file of figures; it sets the memory, and adds speeds")
    add("--network", type=arguments.rate, metavar="RATE", help="from one host to the others, as in 1600Gbit")
    add("--device-memory", type=arguments.size, metavar="SIZE", help="of each GPU, as in 80GiB")
    add("--host-memory", type=arguments.size, metavar="SIZE", help="for each rank (default: enough)")
    sample = parser.add_mutually_exclusive_group(required=True).add_argument
    sample("--seq-len", type=_length, metavar="N", help=f"tokens in a sample, or {_LONGEST} for the most that fit")
    sample("--input-shape", type=_shape, metavar="SHAPE", help="of a sample that is not tokens, as in 3x224x224")
    add("--images", type=_shape, nargs="+", default=(), metavar="SIZE", help="in a sample, as in 1024x768 640x480")
    add("--config", type=Path, metavar="FILE", help="for the precision, optimizer and batch (default: bf16 and AdamW)")
    add("--quantize", choices=("nf4", "int8"), help="the base, as bitsandbytes does (default: as its config says)")
    add("--lora-rank", type=arguments.count, metavar="R", help="train LoRA adapters of this rank, and nothing else")
    add(
        "--lora-targets", nargs="+", default=(), metavar="NAME", help="as in q_proj v_proj (default: all linear layers)"
    )
    shown = parser.add_mutually_exclusive_group().add_argument
    shown("--as-configured", action="store_true", help="only the config's own stage, tiers, batch and recomputation")
    shown("--table", action="store_true", help="also print every row")
    add("--json", action="store_true", help="print JSON, in bytes")
    parser.set_defaults(run=_run)


def _check(options: argparse.Namespace) -> None:
    if not (options.device or options.device_memory):
        raise ZerofitError("Give --device, as in h100-80gb, or --device-memory, as in 80GiB.")
    if options.network and not options.device:
        raise ZerofitError("--network needs --device.")
    if options.lora_targets and not options.lora_rank:
        raise ZerofitError("--lora-targets needs --lora-rank.")
    if options.as_configured and (options.tensor_size or options.pipeline_stages):
        raise ZerofitError("--as-configured takes the tensor size and the pipeline from --config, and not from flags.")


def _gpus_per_node(options: argparse.Namespace) -> int | None:
    from zerofit.planner.hardware import USUAL_GPUS_PER_NODE

    per_node: int | None = options.gpus_per_node or (USUAL_GPUS_PER_NODE if options.device else None)
    if per_node and options.world_size > per_node and options.world_size % per_node:
        raise ZerofitError(f"--gpus-per-node {per_node} does not divide --world-size {options.world_size}.")
    return per_node


def _hardware(options: argparse.Namespace, per_node: int) -> "Hardware":
    from zerofit.planner.hardware import Hardware, find_gpu

    gpu = find_gpu(options.device)
    if options.world_size > per_node and not options.network:
        raise ZerofitError(
            f"{options.world_size} GPUs are {options.world_size // per_node} hosts of {per_node}. Give the link "
            "between them, as in --network 1600Gbit, or another --gpus-per-node."
        )
    return Hardware(gpu, min(per_node, options.world_size), options.network or math.inf)


def _without_demands(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if name != "demands"}


def _run(options: argparse.Namespace) -> int:
    from zerofit.config import load_config
    from zerofit.planner import advice, rows, table, text

    _check(options)
    per_node = _gpus_per_node(options)
    hardware = _hardware(options, per_node) if per_node and options.device else None
    scenario = rows.Scenario(
        model=options.model,
        ranks=options.world_size,
        device_memory=options.device_memory or int(hardware.gpu.memory_gib * 2**30 if hardware else 0),
        host_memory=options.host_memory,
        sample_shape=options.input_shape or (1 if options.seq_len == _LONGEST else options.seq_len,),
        takes_tokens=not options.input_shape,
        config=load_config(options.config or table.USUAL_SETTINGS),
        ranks_per_host=per_node and min(per_node, options.world_size),
        tensor_sizes=tuple(dict.fromkeys(options.tensor_size)),
        over_gloo=options.backend == "gloo",
        quantisation=options.quantize,
        lora_rank=options.lora_rank,
        lora_targets=tuple(options.lora_targets),
        pipeline_sizes=tuple(dict.fromkeys(options.pipeline_stages)),
        hardware=hardware,
        as_configured=options.as_configured,
        images=tuple(options.images),
    )
    planner = table.Planner(scenario)
    if options.seq_len == _LONGEST:
        planner.scenario = dataclasses.replace(planner.scenario, sample_shape=(advice.longest_sequence(planner),))
    planned, length = planner.table(), planner.scenario.sample_shape[0] if options.seq_len else None
    if options.json:
        print(json.dumps(dataclasses.asdict(planned, dict_factory=_without_demands) | {"seq_len": length}, indent=1))
    else:
        if options.seq_len == _LONGEST:
            print(f"The longest sequence that fits has about {length:,} tokens.\n")
        print("\n".join(text.lines_of(planner, planned, with_table=options.table)))
    return 0 if any(row.fits for row in planned.rows) else 1
