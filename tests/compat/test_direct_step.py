"""A loop that calls `optimizer.step()` and steps its scheduler, as it would in plain PyTorch."""

import warnings

import pytest
import torch

from tests.compat.test_classic import initialize
from tests.support.parity import Case, Turn, adamw, assert_same_weights, squares, weights_of
from zerofit import ZerofitError

CONFIG = {"gradient_clipping": 0}


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def loop(model, optimizer, scheduler, ranks):
    for step in range(3):

        def closure(step=step):
            for turn in (Turn(step, micro, rank) for micro in range(2) for rank in ranks):
                (squares(model, turn) / len(ranks)).backward()
            return step

        assert optimizer.step(closure) == step
        optimizer.zero_grad()
        scheduler.step()


@pytest.mark.parametrize(("stage", "scheduler_comes_first"), [(0, True), (1, False), (2, False), (3, True)])
def test_it_updates_the_weights_and_leaves_the_scheduler_to_the_script(aliased, stage, scheduler_comes_first):
    def run(rank):
        model = Case().build()
        optimizer = adamw(model.parameters())
        scheduler = halving(optimizer) if scheduler_comes_first else None
        for _ in range(2):  # the second engine takes the optimizer over
            engine, *_ = initialize(model, CONFIG, stage, optimizer=optimizer, lr_scheduler=scheduler)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*optimizer.step")
            loop(engine, optimizer, scheduler or halving(optimizer), [rank])
        assert (engine.global_steps, engine.lr_scheduler) == (3, scheduler)
        return weights_of(model, engine.full_state_dict())

    plain = Case().build()
    loop(plain, optimizer := adamw(plain.parameters()), halving(optimizer), [0, 1])
    assert_same_weights(aliased(2).run(run)[0], weights_of(plain, plain.state_dict()))


def test_it_is_refused_while_the_engine_accumulates(aliased):
    def run(rank):
        model = Case().build()
        config = CONFIG | {"gradient_accumulation_steps": 2}
        engine, optimizer, *_ = initialize(model, config, 2, optimizer=adamw(model.parameters()))
        engine.backward(squares(engine, Turn(0, 0, rank)))
        with pytest.raises(ZerofitError, match="leave gradient_accumulation_steps at 1"):
            optimizer.step()
        engine.destroy()
        assert "step" not in vars(optimizer)

    aliased(2).run(run)
