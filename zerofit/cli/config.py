"""`zerofit config check` and `zerofit config schema`."""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from zerofit.cli import arguments

if TYPE_CHECKING:
    from zerofit.config import Config


def add_to(commands: Any) -> None:
    parser = commands.add_parser("config", help="check a config file, or print the schema")
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    check = actions.add_parser("check", help="print a file's resolved settings; exit 1 if it cannot be used")
    check.add_argument("file", metavar="FILE", help="a JSON or Hjson config")
    check.add_argument(
        "--world-size",
        type=arguments.count,
        metavar="N",
        help="ranks to work out the batch sizes for (default: as many as the sizes imply)",
    )
    check.set_defaults(run=_check)
    actions.add_parser("schema", help="print a JSON Schema for editors").set_defaults(run=_schema)


def _implied_ranks(config: "Config") -> int:
    from zerofit.config.batch import BATCH_KEYS

    total, micro, accumulation = (getattr(config, key) for key in BATCH_KEYS)
    shard_size = config.zero_optimization.shard_size
    fewest = shard_size if isinstance(shard_size, int) else config.expert_parallel.size
    fewest //= math.gcd(fewest, config.sequence_parallel_size)
    data_parallel = max(1, total // (micro * accumulation)) if total and micro and accumulation else fewest
    return int(data_parallel * config.ranks_per_batch)


def _settings(config: "Config", ranks: int) -> Iterator[tuple[str, str]]:
    from zerofit.config.batch import BATCH_KEYS
    from zerofit.config.section import Kind, kind_of

    sizes = config.batch_sizes(ranks)
    config.mesh_shape(ranks, ranks)
    known = not set(BATCH_KEYS) & set(config.unfilled)
    resolved = dict(zip(BATCH_KEYS, (sizes.total, sizes.micro, sizes.accumulation), strict=True)) if known else {}
    to_fill = config.keys_to_fill()
    yield "ranks", str(ranks)
    for path, section, name in config.walk():
        switched_off = getattr(section, "enabled", True) is False and "enabled" not in section.unfilled
        value = resolved.get(path, getattr(section, name))
        if path.startswith("autotuning.") and name not in section.model_fields_set:
            continue
        if name in section.unfilled:
            yield path, "auto (still to be filled in)" if path in to_fill else "auto (chosen at run time)"
        elif (
            kind_of(section.keys()[name]) is Kind.SETTING
            and value is not None
            and not (switched_off and name != "enabled" and name not in section.model_fields_set)
        ):
            yield path, json.dumps(value)


def _check(options: argparse.Namespace) -> int:
    from zerofit.config import load_config

    config = load_config(options.file)
    settings = list(_settings(config, options.world_size or _implied_ranks(config)))
    width = max(len(path) for path, _ in settings)
    for path, value in settings:
        print(f"{path:<{width}}  {value}")
    for notice in config.notices():
        print(notice, file=sys.stderr)
    return 0


def _schema(_options: argparse.Namespace) -> int:
    from zerofit.config.reference import json_schema

    print(json.dumps(json_schema(), indent=2))
    return 0
