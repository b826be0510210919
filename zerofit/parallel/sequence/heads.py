"""The swap around attention, between "my tokens, all heads" and "all tokens, my heads"."""

import itertools

import torch
from torch import Tensor

from zerofit.parallel.sequence.split import Split, shares


class Heads:
    """Which heads each rank of a group attends with. With 6 query heads, 2 key-value heads and 3 ranks:

    rank              0      1      2
    query heads       0 1    2 3    4 5
    key-value heads   0      0 1    1
    """

    def __init__(self, split: Split, queries: int, keys: int) -> None:
        self._split, per_key = split, queries // keys
        self._query_counts = shares(queries, split.group.size)
        spans = [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(self._query_counts)])]
        self._keys = [_key_heads(span, per_key) for span in spans]
        self.mine = spans[split.group.index]
        self.queries_per_key = len(self.mine) // len(self._keys[split.group.index])

    def queries(self, chunk: Tensor) -> Tensor:
        """From (batch, heads, my tokens, features) to (batch, my heads, tokens, features)."""
        return self._to_all_tokens(list(chunk.split(self._query_counts, 1)))

    def keys(self, chunk: Tensor) -> Tensor:
        """The same for keys or values. Autograd adds up the gradients of a head that several ranks get."""
        heads = chunk.split(1, 1)
        return self._to_all_tokens([torch.cat([heads[head] for head in its], 1) for its in self._keys])

    def _to_all_tokens(self, parts: list[Tensor]) -> Tensor:
        # With the tokens outermost, what arrives from the ranks is the whole sequence as it lies.
        split, (batch, heads, _, features) = self._split, parts[self._split.group.index].shape
        sent = torch.cat([part.permute(2, 0, 1, 3).reshape(-1) for part in parts])
        sizes = [length * batch * heads * features for length in split.lengths]
        received = split.group.all_to_all(sent, [part.numel() for part in parts], sizes)
        return received.view(split.length, batch, heads, features).permute(1, 2, 0, 3)

    def output(self, attended: Tensor) -> Tensor:
        """From (batch, tokens, my heads, features) to (batch, my tokens, heads, features)."""
        split, (batch, _, heads, features) = self._split, attended.shape
        sent_sizes = [length * batch * heads * features for length in split.lengths]
        sizes = [split.own * batch * count * features for count in self._query_counts]
        parts = split.group.all_to_all(attended.transpose(0, 1), sent_sizes, sizes).split(sizes)
        return torch.cat([part.view(split.own, batch, -1, features).transpose(0, 1) for part in parts], 2)


def _key_heads(queries: range, per_key: int) -> list[int]:
    """Each once, if they then serve equally many of these queries, as attention's kernels need."""
    of_each = [query // per_key for query in queries]
    distinct = list(dict.fromkeys(of_each))
    return distinct if len({of_each.count(head) for head in distinct}) == 1 else of_each
