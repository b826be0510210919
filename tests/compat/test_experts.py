"""An unmodified Trainer on a mixture, with DeepSpeed's own section for expert parallelism."""

import pytest
import torch

from tests.compat.test_trainer import config, run, trainer_for
from tests.support.language_models import language_model
from tests.support.mixtures import mixture_case
from tests.support.parity import assert_same_bits, assert_same_weights
from tests.support.sampling import slow

pytestmark = pytest.mark.filterwarnings("ignore")


def with_experts(stage, size):
    return config(stage) | {"expert_parallel": {"enabled": True, "autoep_size": size}}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Without its auxiliary loss, which depends on how a batch is divided."""
    torch.manual_seed(0)
    model = language_model("mixtral", output_router_logits=False, initializer_range=0.02)
    model.save_pretrained(folder := tmp_path_factory.mktemp("mixture"))
    return folder


@pytest.mark.parametrize(("level", "checkpointing"), [(2, False), pytest.param(3, True, marks=pytest.mark.slow)])
def test_trainer_trains_saves_and_resumes_at_another_size_as_one_process_does(
    aliased, mixture, tmp_path, level, checkpointing
):
    options = {"gradient_checkpointing": checkpointing}
    expected, saving = run(mixture, tmp_path / "plain", **options), {"save_strategy": "steps", "save_steps": 2}
    whole, *_ = aliased(2).run(lambda _: run(mixture, tmp_path / "two", with_experts(level, 2), 2, **options, **saving))
    assert_same_weights(whole, expected)
    halfway = str(tmp_path / "two" / "checkpoint-2")
    resumed, *_ = aliased(3).run(
        lambda _: run(mixture, tmp_path / "three", config(level), 3, **options, resume=halfway)
    )
    assert_same_weights(resumed, expected)


@pytest.mark.parametrize("level", [3, *slow(1)])
def test_a_second_trainer_goes_on_with_the_model(aliased, mixture, tmp_path, level):
    def twice(folder, *arguments):
        first = trainer_for(mixture, folder, *arguments)
        loss = first.evaluate()["eval_loss"] if level == 3 else first.train().training_loss
        return torch.tensor([loss, trainer_for(first.model, folder, *arguments).train().training_loss])

    actual = aliased(2).run(lambda _: twice(tmp_path, with_experts(level, 2), 2))[0]
    assert_same_weights(actual, twice(tmp_path))


def started(level):
    import deepspeed

    case, settings = mixture_case(2), {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "SGD"}}
    model, settings["zero_optimization"] = case.build(), {"stage": level}
    return deepspeed.initialize(model=model, config=case.config | settings)[0], model, case.build().state_dict()


def test_gathered_parameters_have_all_experts_inside_each_other_and_after_the_engine(aliased):
    def run(rank):
        import deepspeed
        from deepspeed.utils import safe_get_local_fp32_param, safe_set_local_fp32_param

        (engine, model, expected), name = started(3), "blocks.0.experts.up"
        stack = model.get_parameter(name)
        assert stack.ds_shape == expected[name].shape
        safe_set_local_fp32_param(stack, 2 * safe_get_local_fp32_param(stack))
        with deepspeed.zero.GatheredParameters(model.parameters()), deepspeed.zero.GatheredParameters(stack, 1):
            stack.data.add_(rank)
        expected[name].mul_(2).add_(1)
        engine.destroy()
        for _ in range(2):
            with deepspeed.zero.GatheredParameters(model.parameters()):
                assert_same_bits(dict(model.state_dict()), dict(expected))

    aliased(2).run(run)


@pytest.mark.parametrize("level", [2, 3])
def test_a_model_gets_all_its_experts_back_from_a_checkpoint(aliased, tmp_path, level):
    def run(_rank):
        from deepspeed.utils.zero_to_fp32 import load_state_dict_from_zero_checkpoint

        engine, model, expected = started(level)
        engine.save_checkpoint(tmp_path)
        loaded = load_state_dict_from_zero_checkpoint(model, tmp_path).state_dict()
        assert_same_bits(dict(loaded), {name: value.cpu() for name, value in expected.items()})

    aliased(2).run(run)
