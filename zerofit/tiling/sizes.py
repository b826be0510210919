"""The tokens in a tile. Each tile adds to the gradient of all the weights, so a short one is slow. It is therefore
about as long as makes its widest activation as large as the weights. The device plays no part, so a plan holds
anywhere."""

_FEWEST, _STEP = 512, 128
# Logits are there four times over, three of them in fp32.
_MOST_LOGITS = 1 << 28


def _rounded(tokens: int) -> int:
    return max(_FEWEST, tokens // _STEP * _STEP)


def of_loss(features: int, vocabulary: int) -> int:
    return _rounded(min(features, _MOST_LOGITS // vocabulary))


def of_mlp(features: int, sparsity: float = 1) -> int:
    """`sparsity` is how many experts there are for each that a token uses."""
    return _rounded(int(3 * features * sparsity))
