"""Which modules are split and how: from the user's plan, or the model's own. It changes nothing."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Protocol

from torch import Tensor, nn

from zerofit.config.parallel import TensorParallelConfig
from zerofit.errors import ConfigError
from zerofit.parallel.group import TensorGroup
from zerofit.zero.plan.split import Split
from zerofit.zero.plan.units import is_managed

COLUMNS = ("colwise", "packed_colwise")
"""The styles whose output stays split, for the code of their parent module."""
_BY_OUTPUT = (*COLUMNS, "colwise_gather_output", "vocabulary")
_MAY_BE_UNEVEN = ("colwise_gather_output", "vocabulary", "embedding_rowwise", "rowwise_split_input")
_HEADS = ("num_attention_heads", "num_key_value_heads", "num_heads", "n_heads", "n_head", "heads")
WRITE_A_PLAN = 'Write tensor_parallel.plan, as in {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}.'


class LanguageModel(Protocol):
    """A part of the model that computes its own loss, and can do so on logits that are split by vocabulary."""

    module: nn.Module

    def head_for_loss(self, kwargs: dict[str, Any]) -> nn.Module | None:
        """For a call with these arguments: its head, if the logits go only into the loss."""

    def use_split_loss(self, group: TensorGroup) -> Callable[[], None]:
        """Gives what undoes it."""


class PlanSource(Protocol):
    """A library whose models bring their own plans."""

    def own_styles(self, model: nn.Module, section: TensorParallelConfig) -> dict[str, str]:
        """By the module's name. It raises if the model has none."""

    def language_models(self, model: nn.Module, split_heads: set[nn.Module]) -> Sequence[LanguageModel]: ...


@dataclass
class TensorPlan:
    styles: dict[str, str] = field(default_factory=dict)
    """By the module's name."""
    splits: dict[Tensor, Split] = field(default_factory=dict)
    language_models: Sequence[LanguageModel] = ()
    sequence_blocks: list[str] = field(default_factory=list)


def modules_matching(modules: dict[str, nn.Module], pattern: str) -> list[str]:
    return [name for name in modules if fnmatchcase(name, pattern)]


def _styles_of_user(modules: dict[str, nn.Module], plan: dict[str, Any]) -> dict[str, str]:
    styles: dict[str, str] = {}
    for pattern, style in plan.items():
        if not (names := modules_matching(modules, pattern)):
            example = next((name for name, module in modules.items() if isinstance(module, nn.Linear)), "")
            raise ConfigError(
                f'tensor_parallel.plan: "{pattern}" names no module. A pattern must match a whole name, such as '
                f'"{example}"; * stands for any text.'
            )
        styles |= dict.fromkeys(names, style)
    return styles


def _check_heads(name: str, parent: Any, size: int) -> None:
    owners = (parent, getattr(parent, "config", None)) if hasattr(parent, "head_dim") else (parent,)
    for owner in owners:
        for key in _HEADS:
            if isinstance(heads := getattr(owner, key, None), int) and heads % size:
                raise ConfigError(
                    f"tensor_parallel.size ({size}) does not divide the {heads} heads of {name or 'the model'} "
                    f"({key}). Use a size that does."
                )


def _splits_of(name: str, module: Any, style: str, size: int, index: int) -> dict[Tensor, Split]:
    if style == "replicated_with_grad_allreduce":
        return {}
    is_table = style == "embedding_rowwise"
    fits = (
        isinstance(module, nn.Embedding) and not module.max_norm
        if is_table
        else type(module).forward is nn.Linear.forward
    )
    if not fits or not is_managed(name, module.weight) or not isinstance(module.weight, nn.Parameter):
        wanted = "an nn.Embedding without max_norm" if is_table else "a plain nn.Linear"
        raise ConfigError(
            f'{name} is a {type(module).__module__}.{type(module).__name__}, and "{style}" needs {wanted}. Adapters '
            "and quantised layers cannot be split: leave them out of tensor_parallel.plan, or use stage 3 alone."
        )
    dim = 0 if is_table or style in _BY_OUTPUT else 1
    packs = 2 if style == "packed_colwise" else 1
    with_bias = [module.bias] if style in _BY_OUTPUT and module.bias is not None else []
    splits = {p: Split(tuple(p.shape), dim, size, index, packs) for p in (module.weight, *with_bias)}
    length = module.weight.shape[dim]
    if not splits[module.weight].span(size - 1) or (length % (size * packs) and style not in _MAY_BE_UNEVEN):
        raise ConfigError(
            f"tensor_parallel.size ({size}) does not divide the {length} features of {name}. Use a size that does, "
            "or leave the module out of tensor_parallel.plan."
        )
    return splits


def _check_ties(modules: dict[str, nn.Module], by_module: dict[str, dict[Tensor, Split]], plan: TensorPlan) -> None:
    for name, module in modules.items():
        for parameter in module.parameters(recurse=False):
            if by_module.get(name, {}).get(parameter) != plan.splits.get(parameter):
                other = next(other for other, splits in by_module.items() if parameter in splits and other != name)
                raise ConfigError(
                    f"{name} and {other} share a weight, but are not split alike. For an embedding and its head, "
                    'use "embedding_rowwise" and "vocabulary".'
                )


def _are_near(first: str, second: str) -> bool:
    """Siblings, or cousins, as in attention.self.query and attention.output.dense."""
    paths = first.split("."), second.split(".")
    shared = max(max(map(len, paths)) - 2, 0)
    return abs(len(paths[0]) - len(paths[1])) <= 1 and paths[0][:shared] == paths[1][:shared]


def _check_pairs(styles: dict[str, str]) -> None:
    columns, rows = ([name for name, style in styles.items() if style in kind] for kind in (COLUMNS, ("rowwise",)))
    cases = (columns, rows, "rowwise", "colwise_gather_output"), (rows, columns, "colwise", "rowwise_split_input")
    for names, partners, missing, alone in cases:
        if name := next((name for name in names if not any(_are_near(name, other) for other in partners)), None):
            raise ConfigError(
                f'tensor_parallel.plan: {name} is "{styles[name]}", but no layer beside it is "{missing}". Add that '
                f'layer, or use "{alone}".'
            )


def is_inside(name: str, parents: Iterable[str]) -> bool:
    return any(name != parent and name.startswith(f"{parent}." if parent else "") for parent in parents)


def _sequence_blocks(modules: dict[str, nn.Module], styles: dict[str, str]) -> list[str]:
    columns = [name for name, style in styles.items() if style in COLUMNS]
    lists = [name for name, module in modules.items() if isinstance(module, nn.ModuleList | nn.Sequential)]
    holding = [name for name in lists if any(is_inside(column, [name]) for column in columns)]
    outermost = [name for name in holding if not is_inside(name, holding)]
    blocks = [f"{name}.{key}".lstrip(".") for name in outermost for key, _ in modules[name].named_children()]
    inner = {name: module for block in blocks for name, module in modules[block].named_modules(prefix=block)}
    if not blocks or {styles.get(name) for name in inner} & set(_MAY_BE_UNEVEN):
        raise ConfigError('sequence_parallel needs a list of blocks with "colwise" and "rowwise" layers. Turn it off.')
    sublayers = {column.rpartition(".")[0] for column in columns} - set(blocks)
    for name, module in inner.items():
        is_known = name in styles or name in sublayers or "norm" in type(module).__name__.lower()
        if list(module.parameters(recurse=False)) and not is_known and not is_inside(name, sublayers):
            raise ConfigError(
                f"With sequence_parallel, {name} would see only a part of the sequence, which is safe for norms "
                "alone. Add it to tensor_parallel.plan, or turn sequence_parallel off."
            )
    return blocks


def make_tensor_plan(model: nn.Module, section: TensorParallelConfig, index: int, library: PlanSource) -> TensorPlan:
    if section.size == 1:
        return TensorPlan()
    modules = dict(model.named_modules())
    if section.plan is not None and not section.plan:
        raise ConfigError(f"tensor_parallel.plan names no module. {WRITE_A_PLAN}")
    plan = TensorPlan(_styles_of_user(modules, section.plan) if section.plan else library.own_styles(model, section))
    for parent in dict.fromkeys(name.rpartition(".")[0] for name, style in plan.styles.items() if style in COLUMNS):
        _check_heads(parent, modules[parent], section.size)
    by_module = {
        name: _splits_of(name, modules[name], style, section.size, index) for name, style in plan.styles.items()
    }
    plan.splits = {parameter: split for splits in by_module.values() for parameter, split in splits.items()}
    _check_ties(modules, by_module, plan)
    if section.plan:
        _check_pairs(plan.styles)
    heads = {modules[name] for name, style in plan.styles.items() if style in ("colwise_gather_output", "vocabulary")}
    if section.vocab_parallel_lm_head:
        plan.language_models = library.language_models(model, heads)
    if section.sequence_parallel:
        plan.sequence_blocks = _sequence_blocks(modules, plan.styles)
    return plan
