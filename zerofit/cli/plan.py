"""`zerofit plan`."""

import argparse
import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zerofit.cli import arguments
from zerofit.errors import ZerofitError, size_text

if TYPE_CHECKING:
    from zerofit.planner.rows import Row, Scenario
    from zerofit.planner.table import PlanTable

_HEADER = (
    "micro-|||master,||activa-|device|recom-|on|on|sent to|to other|to and from|".split("|"),
    "batch|weights|grads|optim.|pool|tions*|total*|puted*|host|disk|ranks|hosts|host, disk|fits".split("|"),
)
_COLUMNS = ("weights,replicated", "gradients", "master,optimizer", "pool,whole tensors,dequantised", "activations")
_FOOTNOTE = """\
GiB for each rank. The last four figures are the traffic of one optimizer step.
* Estimated: activations are traced on fake tensors, and the totals include {runtime} for CUDA and NCCL, and the
  allocator's slack. "recomputed" is the total with every block recomputed. Activations that are offloaded, or sent in
  a tensor-, sequence- or expert-parallel group, are traced too. All else is the engine's own plan."""


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(arguments.count, text.split("x")))


def add_to(commands: Any) -> None:
    summary = "say whether a model will fit and how, with no GPU and no weights"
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
    add("--device-memory", required=True, type=arguments.size, metavar="SIZE", help="of each GPU, as in 80GiB")
    add("--host-memory", type=arguments.size, metavar="SIZE", help="for each rank (default: enough)")
    sample = parser.add_mutually_exclusive_group(required=True).add_argument
    sample("--seq-len", type=arguments.count, metavar="N", help="tokens in a sample")
    sample("--input-shape", type=_shape, metavar="SHAPE", help="of a sample that is not tokens, as in 3x224x224")
    add("--config", type=Path, metavar="FILE", help="for the precision, optimizer and batch (default: bf16 and AdamW)")
    add("--quantize", choices=("nf4", "int8"), help="the base, as bitsandbytes does (default: as its config says)")
    add("--lora-rank", type=arguments.count, metavar="R", help="train LoRA adapters of this rank, and nothing else")
    add(
        "--lora-targets", nargs="+", default=(), metavar="NAME", help="as in q_proj v_proj (default: all linear layers)"
    )
    add("--json", action="store_true", help="print JSON, in bytes")
    parser.set_defaults(run=_run)


def _gib(*counts: int) -> str:
    return f"{sum(counts) / 2**30:,.{1 if sum(counts) >= 10 * 2**30 else 2}f}" if sum(counts) else "-"


def _cells(plain: "Row", recomputed: "Row") -> tuple[str, ...]:
    def of(*kinds: str) -> str:
        return _gib(*(plain.device.get(kind, 0) for kind in kinds))

    traffic = recomputed.traffic_per_step
    return (
        f"{plain.micro_batch} x {plain.accumulation}" + f", {plain.idle_share:.0%} idle" * (plain.pipeline_stages > 1),
        *(of(*kinds.split(",")) for kinds in _COLUMNS),
        *(_gib(*tier.values()) for tier in (plain.device, recomputed.device, recomputed.host, recomputed.disk)),
        _gib(traffic["network"], plain.sent_in_tensor_group, plain.sent_between_stages),
        "?" if plain.sent_to_other_hosts is None else _gib(plain.sent_to_other_hosts),
        f"{_gib(traffic['host'])}, {_gib(traffic['disk'])}",
        "yes" if plain.fits else "if recomputed" if recomputed.fits else "no",
    )


def _lines(scenario: "Scenario", planned: "PlanTable") -> Iterator[str]:
    from zerofit.planner.rows import RUNTIME_BYTES

    pairs = list(zip(planned.rows[::2], planned.rows[1::2], strict=True))
    widths = [max(map(len, column)) for column in zip(*_HEADER, *(_cells(*pair) for pair in pairs), strict=True)]

    def line(cells: Sequence[str]) -> str:
        return "  " + "  ".join([*map(str.rjust, cells[:-1], widths), cells[-1]]).rstrip()

    yield (
        f"{scenario.model}: {planned.parameters:,} parameters, {planned.trainable_parameters:,} trainable, "
        f"on {scenario.ranks:,} x {size_text(scenario.device_memory)}\n"
    )
    yield from map(line, _HEADER)
    for title, group in itertools.groupby(pairs, lambda pair: pair[0].describe(pair[0].candidate.sharding)):
        yield title
        yield from (line(_cells(*pair)) for pair in group)
    yield "\n" + _FOOTNOTE.format(runtime=size_text(RUNTIME_BYTES))
    if any(row.pipeline_stages > 1 for row in planned.rows):
        yield "In a pipeline, the memory is that of the fullest stage, and the traffic is the mean over the stages."
    yield from planned.notes
    if row := planned.recommended:
        size = size_text(sum(row.device.values()))
        yield f"\nIt fits. Start with {row.describe(row.candidate)}: about {size} on each GPU."
    elif not any(row.fits for row in planned.rows):
        least = min(sum(row.device.values()) for row in planned.rows)
        yield f"\nNothing fits. The most frugal row takes about {size_text(least)} on each GPU."


def _run(options: argparse.Namespace) -> int:
    from zerofit.config import load_config
    from zerofit.planner import rows, table

    if (
        options.gpus_per_node
        and options.world_size > options.gpus_per_node
        and options.world_size % options.gpus_per_node
    ):
        raise ZerofitError(
            f"--gpus-per-node {options.gpus_per_node} does not divide --world-size {options.world_size}."
        )
    if options.lora_targets and not options.lora_rank:
        raise ZerofitError("--lora-targets needs --lora-rank.")
    scenario = rows.Scenario(
        model=options.model,
        ranks=options.world_size,
        device_memory=options.device_memory,
        host_memory=options.host_memory,
        sample_shape=options.input_shape or (options.seq_len,),
        takes_tokens=not options.input_shape,
        config=load_config(options.config or table.USUAL_SETTINGS),
        ranks_per_host=options.gpus_per_node and min(options.gpus_per_node, options.world_size),
        tensor_sizes=tuple(dict.fromkeys(options.tensor_size)),
        over_gloo=options.backend == "gloo",
        quantisation=options.quantize,
        lora_rank=options.lora_rank,
        lora_targets=tuple(options.lora_targets),
        pipeline_sizes=tuple(dict.fromkeys(options.pipeline_stages)),
    )
    planned = table.make_table(scenario)
    print(json.dumps(dataclasses.asdict(planned), indent=1) if options.json else "\n".join(_lines(scenario, planned)))
    return 0 if any(row.fits for row in planned.rows) else 1
