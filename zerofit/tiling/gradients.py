"""The gradients of weights, from tiles that each have a graph of their own. They are added up in fp32, and reach a
weight once, so its hooks and its reduction run as they would without tiles."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from zerofit import torch_internals
from zerofit.errors import ZerofitError


def leaves_of(output: Tensor, rows: Sequence[Tensor], first_node: int) -> dict[Tensor, GradientEdge]:
    """The weights that a tile's output depends on. Its graph begins at `rows`, with the node of this number."""
    leaves, seen = {}, {get_gradient_edge(each).node for each in rows if each.requires_grad}
    ahead: list[Node | None] = [output.grad_fn]
    while ahead:
        if (node := ahead.pop()) is None or node in seen:
            continue
        seen.add(node)
        if (leaf := getattr(node, "variable", None)) is not None:
            leaves[leaf] = GradientEdge(node, 0)
        elif torch_internals.node_number(node) < first_node and not _is_cast_of_a_leaf(node):
            raise ZerofitError(
                f"A tiled function uses a tensor that was computed outside it (by {node.name()}) and needs a "
                "gradient. Compute it inside the function, or pass it as an argument with a row for each token."
            )
        ahead += [following for following, _ in node.next_functions]
    return leaves


def _is_cast_of_a_leaf(node: Node) -> bool:
    """As autocast's cache keeps from an earlier use of a weight."""
    return node.name() == "ToCopyBackward0" and hasattr(node.next_functions[0][0], "variable")


class GradientSums:
    def __init__(self) -> None:
        self.by_leaf: dict[Tensor, Tensor] = {}
        self.reached: set[Tensor] = set()
        self._first_node = torch_internals.next_node_number()

    def add_tile(self, output: Tensor, gradient: Tensor, rows: Sequence[Tensor]) -> list[Tensor | None]:
        """Runs a tile's backward. Gives the gradients of `rows`."""
        if not output.requires_grad:
            return [None] * len(rows)
        leaves = leaves_of(output, rows, self._first_node)
        edges = [*leaves.values(), *(get_gradient_edge(each) for each in rows if each.requires_grad)]
        self.reached.update(leaves)
        with (
            torch_internals.without_hooks(leaves),
            torch.autocast(output.device.type, enabled=False),
            torch.autograd.set_multithreading_enabled(False),  # a GPU's own thread would not know that it is in a tile
        ):
            found = iter(torch.autograd.grad([output], edges, [gradient], allow_unused=True))
        for leaf, part in zip(leaves, found, strict=False):
            if part is not None and leaf in self.by_leaf:
                self.by_leaf[leaf] += part
            elif part is not None:
                self.by_leaf[leaf] = part.to(torch.promote_types(part.dtype, torch.float32), copy=True)
        return [next(found) if each.requires_grad else None for each in rows]
