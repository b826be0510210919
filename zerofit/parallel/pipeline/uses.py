"""Where a model uses the weights that lie outside its blocks, read from the source of each `forward`.

They must be placed before any batch is known. A wrong guess is never silent: the stage that lacks a weight names it.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn


class Use(NamedTuple):
    thing: nn.Module | Tensor
    block: int
    """The number of the block whose stage runs it. What lies between two blocks runs with the second."""


def in_order_of_use(model: nn.Module, blocks: Collection[nn.Module]) -> list[nn.Module]:
    def visit(module: nn.Module) -> Iterator[nn.Module]:
        if module in blocks:
            yield module
        elif any(each in blocks for each in module.modules()):
            named = [each for each in _used_by(module) if isinstance(each, nn.Module)]
            yield from (block for child in dict.fromkeys([*named, *module.children()]) for block in visit(child))

    return list(dict.fromkeys(visit(model)))


def uses_of(model: nn.Module, blocks: Sequence[nn.Module]) -> list[Use]:
    """Of the blocks too. What no `forward` names is left out."""
    numbers = {block: number for number, block in enumerate(blocks)}

    def blocks_in(thing: nn.Module | Tensor) -> set[int]:
        return set() if isinstance(thing, Tensor) else {numbers[each] for each in thing.modules() if each in numbers}

    def visit(module: Any) -> Iterator[Use]:
        used = _used_by(module)
        inner = list(map(blocks_in, used))
        for at, thing in enumerate(used):
            if any(inner) and not inner[at]:
                before, after = set().union(*inner[:at]), set().union(*inner[at:])
                following = min(max(before) + 1, len(blocks) - 1) if before else min(after)
                yield from (Use(thing, number) for number in {following} | (before & after))
        for child in dict.fromkeys(used if any(inner) else module.children()):
            if blocks_in(child) and child not in numbers:
                yield from visit(child)

    found = {(id(use.thing), use.block): use for use in (*visit(model), *map(Use, blocks, range(len(blocks))))}
    return list(found.values())


def _used_by(module: nn.Module) -> list[nn.Module | Tensor]:
    forward = type(module).forward
    is_list = isinstance(module, nn.Sequential | nn.ModuleList) and forward in (
        nn.Module.forward,
        nn.Sequential.forward,
    )
    return list(module.children() if is_list else _named_in(module, forward, ()))


def _named_in(module: nn.Module, method: Any, callers: tuple[Any, ...]) -> Iterator[nn.Module | Tensor]:
    """The modules and tensors that a method reaches through `self`, in the order in which it comes to them."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(method))).body
    except (OSError, TypeError, SyntaxError):  # typed at a prompt, say
        return
    if method in callers or not isinstance(definition, ast.FunctionDef):
        return

    def follow(inner: Callable[..., Any]) -> Iterator[nn.Module | Tensor]:
        return _named_in(module, inner, (*callers, method))

    for path, is_called in (each for statement in definition.body for each in _paths_in(statement)):
        found, rest = _look_up(module, path)
        if found is not module and (not rest or (is_called and (isinstance(found, Tensor) or rest == ["forward"]))):
            yield found
        elif found is module and is_called and len(rest) == 1:
            yield from follow(getattr(type(module), rest[0], None))  # type: ignore[arg-type]
        elif isinstance(found, Tensor) and rest[0] in ("T", "mT", "data"):
            yield found


def _look_up(module: nn.Module, path: list[str]) -> tuple[Any, list[str]]:
    """The last module or tensor on the path, and what follows it."""
    found: Any = module
    while path and isinstance(found, nn.Module):
        own = (*found.named_children(), *found.named_parameters(recurse=False), *found.named_buffers(recurse=False))
        if path[0] not in (members := dict(own)):
            break
        found, path = members[path[0]], path[1:]
    return found, path


def _paths_in(node: ast.AST, *, is_called: bool = False) -> Iterator[tuple[list[str], bool]]:
    """Each `self.a.b`, and whether it is called."""
    owner, dot, path = ast.unparse(node).partition(".") if isinstance(node, ast.Attribute) else ("", "", "")
    if owner == "self" and dot and all(map(str.isidentifier, path.split("."))):
        yield path.split("."), is_called
    elif isinstance(node, ast.Call):
        if ast.unparse(node.func) != "len":
            yield from (each for argument in (*node.args, *node.keywords) for each in _paths_in(argument))
            yield from _paths_in(node.func, is_called=True)
    else:
        paths = [each for child in ast.iter_child_nodes(node) for each in _paths_in(child)]
        # What a loop's body names comes both before and after the blocks.
        yield from paths * (2 if isinstance(node, ast.For | ast.While) else 1)
