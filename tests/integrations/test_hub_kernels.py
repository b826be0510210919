"""Models from `from_pretrained`, whose `train()` and `eval()` choose each norm's `forward` anew."""

import functools
from types import MethodType
from unittest import mock

import pytest
import torch

from tests.support.language_models import TILING, case_of, language_model, padded
from tests.support.parity import Turn, assert_matches, start_case
from tests.support.ranks import after_task
from tests.support.transports import LATE

CONFIGS = {"tiled": TILING, "split": {"sequence_parallel_size": 2}, "both": TILING | {"sequence_parallel_size": 2}}


def pretrained(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder).train()


def switch(model, _step=None):
    model.eval().train()


def tokens_of_norms(engine):
    """How many each call of a norm's own code gets."""
    seen, rsqrt = [], torch.rsqrt
    with mock.patch("torch.rsqrt", lambda squares: seen.append(squares.numel()) or rsqrt(squares)):
        engine.backward(engine(**padded(Turn(0, 0, 0))).loss)
    return seen


@pytest.fixture
def case(tmp_path):
    language_model().save_pretrained(tmp_path)
    return case_of().but(model=functools.partial(pretrained, tmp_path))


@pytest.mark.parametrize("config", CONFIGS)
def test_norms_stay_tiled_or_split_after_an_evaluation(two, case, config):
    case = case.but(config=CONFIGS[config], before_step=switch)

    def run(rank):
        tokens_of_norms(engine := start_case(case, 3, rank, LATE))  # the first pass also tries the tiles
        before = tokens_of_norms(engine)
        switch(engine)
        return before, tokens_of_norms(engine)

    for before, after in two.run(run):
        assert after == before and max(after) < 2 * 17
    assert_matches(two, case, 3, LATE)


def test_eval_batch_ends_with_a_switch_back_to_the_kernels_for_training(one, case):
    def run(rank):
        engine = start_case(case, 3, rank, LATE)
        kind = type(engine.module)
        with mock.patch.object(kind, "train", autospec=True, side_effect=kind.train) as train:
            engine.eval_batch(torch.ones(1, 4, dtype=torch.long), lambda model, ids: model(ids, labels=ids).loss)
        return [call.args[1] for call in train.mock_calls]

    assert one.run(run) == [[False, True]]


def test_a_kernel_that_is_chosen_later_runs_on_tiles_and_outlasts_the_engine(one, case):
    def run(rank):
        model, seen = case.build(), []

        def kernel(norm, hidden):
            seen.append(hidden.shape[:-1].numel())
            return type(norm).forward(norm, hidden)

        def set_use_kernels(model, *_):
            model.model.norm.forward = MethodType(kernel, model.model.norm)

        after_task(mock.patch.object(type(model), "set_use_kernels", set_use_kernels))
        after_task(mock.patch.object(type(model.model.norm), "kernel_layer_name", "RMSNorm", create=True))
        engine = start_case(case.but(model=lambda: model, config=TILING), 3, rank, LATE)
        model.set_use_kernels(True)
        tokens_of_norms(engine)
        engine.destroy()
        return max(seen), model.model.norm.forward.__func__ is kernel, "train" in vars(model)

    assert one.run(run) == [(8, True, False)]
