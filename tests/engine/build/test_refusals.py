import copy

import pytest

import zerofit
from tests.engine.test_engine import PLAIN_SGD
from tests.support.models import Stack
from tests.support.parity import (
    Case,
    assert_same_bits,
    sgd,
)
from tests.support.ranks import DEVICE, start


def aliased():
    model = Stack().to(DEVICE)
    model.blocks[1].up.weight.data = model.blocks[0].up.weight.data
    return model


@pytest.mark.parametrize(
    ("model", "config", "options", "message"),
    [
        (Stack, {"gradient_clipping": "auto"}, {}, 'gradient_clipping is still "auto"'),
        (Stack, {"train_batch_size": 3}, {}, r"\(3\) is not a multiple of ranks \(2\)"),
        (Stack, {}, {"optimizer": lambda _: sgd(Stack().parameters())}, "not a parameter of the model"),
        (Stack, {}, {"optimizer": "adam"}, "`optimizer` gave a str"),
        (lambda: Stack().requires_grad_(False), PLAIN_SGD, {}, "no trainable parameter"),
        (aliased, PLAIN_SGD, {}, "two parameters in the same memory"),
    ],
)
def test_refusal_leaves_the_model_as_it_was(two, model, config, options, message):
    def run(rank):
        built = Case(model).build()
        before = copy.deepcopy(built.state_dict())
        with pytest.raises(zerofit.ZerofitError, match=message):
            start(built, {**config, "zero_optimization": {"stage": 3}, "bf16": {"enabled": True}}, **options)
        assert_same_bits(built.state_dict(), before)

    two.run(run)
