import pytest
import torch
from torch import nn

from tests.support.parity import Case, start_case
from tests.support.transports import BOTH_KINDS

LAYERS = {
    "plain": (lambda: nn.Conv2d(4, 4, 3), torch.channels_last),
    "kernel of size 1": (lambda: nn.Conv2d(4, 4, 1), torch.channels_last),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, groups=4), torch.channels_last),
    "transposed": (lambda: nn.ConvTranspose2d(4, 4, 3), torch.channels_last),
    "3-D": (lambda: nn.Conv3d(4, 4, 3), torch.channels_last_3d),
    "row-major": (lambda: nn.Conv2d(4, 4, 1), torch.contiguous_format),
}


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("name", LAYERS)
def test_convolution_gives_the_memory_format_that_its_weight_had(two, name, stage):
    layer, memory_format = LAYERS[name]
    case = Case(lambda: nn.Sequential(layer()).to(memory_format=memory_format))

    def run(rank):
        plain, engine = case.build(), start_case(case, stage, rank, BOTH_KINDS[0])
        images = torch.randn(2, 4, *[5] * (plain[0].weight.dim() - 2))
        assert plain(images).is_contiguous(memory_format=memory_format)
        torch.testing.assert_close(engine(images), plain(images), check_stride=True)
        torch.testing.assert_close(engine(images[0]), plain(images[0]))

    two.run(run)
