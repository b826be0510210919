"""Sequence parallelism, in the manner of Ulysses. Each rank of a group runs the blocks on its chunk of the tokens, and
attention on all tokens for its share of the heads.

Each rank ends with the whole loss, and every move has its exact transpose in backward. So the mean of the group's
gradients is that of the loss, and ZeRO treats these ranks as it does any data-parallel ones.
"""
