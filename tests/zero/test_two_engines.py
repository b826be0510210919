"""One loss that runs through two engines."""

import pytest
import torch
import torch.nn.functional as F

import zerofit
from tests.support.models import WIDTH
from tests.support.parity import (
    Case,
    Turn,
    assert_matches,
    assert_same_weights,
    every_stage,
    sgd,
    weights_of,
)
from tests.support.ranks import start
from tests.support.transports import use_transport


def adversarial(generator, critic, turn, backward, step):
    fake = generator(turn.floats(4, WIDTH)).repeat(1, 3)[:, :WIDTH]
    if step == "generator":
        backward(generator, critic(fake).mean())
    else:
        backward(critic, critic(turn.floats(4, WIDTH, salt="real")).square().mean() - critic(fake.detach()).mean())


@every_stage
@pytest.mark.parametrize("critic_stage", [1, 3])
@pytest.mark.parametrize("drop_by", ["engine", "module", "optimizer", "nothing"])
def test_two_engines_match_two_plain_optimizers(two, transport, stage, critic_stage, drop_by):
    models = [Case().build(seed) for seed in (0, 1)]
    optimizers = [sgd(model.parameters()) for model in models]
    for step in range(2):
        for name, optimizer in zip(("generator", "critic"), optimizers, strict=True):
            if drop_by != "nothing":
                optimizer.zero_grad()
            for rank in range(2):
                adversarial(*models, Turn(step, 0, rank), lambda _, loss: (loss / 2).backward(), name)
            optimizer.step()
            optimizer.zero_grad()

    def run(rank):
        config = {"gradient_clipping": 0, "communication": use_transport(transport)}
        engines = [
            start(Case().build(seed), {**config, "zero_optimization": {"stage": its}}, optimizer=sgd)
            for seed, its in enumerate((stage, critic_stage))
        ]
        for step in range(2):
            for name, engine in zip(("generator", "critic"), engines, strict=True):
                if drop_by != "nothing":
                    getattr(engine, drop_by, engine).zero_grad()
                adversarial(*engines, Turn(step, 0, rank), zerofit.Engine.backward, name)
                engine.step()
        return [weights_of(engine.module, engine.full_state_dict()) for engine in engines]

    for weights in two.run(run):
        assert_same_weights(weights, [weights_of(model, model.state_dict()) for model in models])


@every_stage
def test_frozen_reference_engine_matches(two, transport, stage):
    references = {}

    def loss(model, turn):
        if not references:
            plain, config = (
                Case().build(seed=7),
                {"zero_optimization": {"stage": 3}, "communication": use_transport(transport)}
                if isinstance(model, zerofit.Engine)
                else None,
            )
            references["it"] = start(plain, config) if config else plain
        x = turn.floats(4, WIDTH)
        with torch.no_grad():
            reference = references["it"](x)
        logits = model(x)
        judged = (
            references.pop("it")
            if turn.step == 2 and (turn.rank or isinstance(model, zerofit.Engine))
            else references["it"]
        )
        return -F.logsigmoid(logits - reference).mean() + judged(logits.repeat(1, 3)[:, :WIDTH]).mean()

    assert_matches(two, Case(loss=loss), stage, transport)
