"""Quantised and FP8 weights, 8-bit optimizers and quantised traffic in a pipeline."""

import functools

import pytest
import torch

from tests.low_precision.kit import FORMS, NF4, base_model, case_of, quiet, trained_of
from tests.low_precision.test_loading import adapted, on_meta, published
from tests.support.parity import Case, assert_same_weights, start_case, train_engine, train_sharded
from tests.support.pipelines import staged, unstaged
from tests.support.ranks import start
from tests.support.sampling import slow
from tests.support.transports import LATE

pytestmark = quiet


def steps_of(engine, case, steps):
    train_engine(engine, case, steps)
    return {name: engine.full_tensor(name).cpu() for name in trained_of(engine.module)}


@pytest.mark.parametrize("stage", [*slow(1), 3])
@pytest.mark.parametrize("form", [NF4, *slow(*FORMS[1:])])
def test_qlora_resumes_and_gives_what_it_gives_without_a_pipeline(four, two, tmp_path, form, stage):
    def run(case, rank):
        steps_of(engine := start_case(case, stage, 0, LATE), case, [0])
        engine.save_checkpoint(folder := tmp_path / str(engine.world_size))
        engine.destroy()
        (engine := start_case(case, stage, 0, LATE)).load_checkpoint(folder)
        return steps_of(engine, case, [1]), {name: each.cpu() for name, each in engine.full_weights()}

    case = staged(case_of(form), 2, "zero_bubble")
    assert_same_weights(four.run(functools.partial(run, case))[-1], two.run(functools.partial(run, unstaged(case)))[0])


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_base_is_quantised_as_it_is_read(two, one, tmp_path, is_packed, stage):
    folder, form = published(tmp_path, NF4, is_packed=is_packed)

    def run(case, _rank):
        settings = case.config | {"zero_optimization": {"stage": stage}, "gradient_accumulation_steps": 3}
        return steps_of(
            start(adapted(on_meta(folder, form)), settings, optimizer=case.optimizer, weights=folder), case, [0]
        )

    case = staged(case_of(NF4))
    assert_same_weights(two.run(functools.partial(run, case))[0], one.run(functools.partial(run, unstaged(case)))[0])


def adam_in_8_bits(parameters):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(parameters, lr=1e-3, eps=1e-4)


SETTINGS = {
    "fp8": {"config": {"fp8": {"enabled": True, "emulate": True}}},
    "8-bit AdamW": {"optimizer": adam_in_8_bits},
    "quantised traffic": {
        "config": {"zero_optimization": {"zero_quantized_weights": True, "zero_quantized_gradients": True}}
    },
}


@pytest.mark.parametrize("name", slow(*SETTINGS))
def test_a_lossy_setting_gives_what_it_gives_without_a_pipeline(four, two, name):
    def loss(model, turn):
        return model(tokens := turn.tokens(61, 2, 16), labels=tokens).loss

    case = staged(Case(base_model, loss, steps=1, **SETTINGS[name]))
    # The root's weights lie in other flats, and so in other blocks of the quantisation.
    tolerance = {"rtol": 0, "atol": 2e-3 if name == "quantised traffic" else 2e-6}
    torch.testing.assert_close(
        train_sharded(four, case, 3, LATE), train_sharded(two, unstaged(case), 3, LATE), **tolerance
    )
