"""Unmodified Trainer and Accelerate. The oracle is a Trainer in one process, without a DeepSpeed config."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file

from tests.integrations.test_transformers import llama
from tests.support.parity import assert_same_weights
from tests.support.ranks import DEVICE, after_task
from tests.support.sampling import slow

pytestmark = pytest.mark.filterwarnings("ignore")
GLOBAL_BATCH = 12
AUTO = dict.fromkeys(
    ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
) | {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
HOST = {"device": "cpu"}


def config(stage, **zero):
    sizes = dict.fromkeys(("reduce_bucket_size", "stage3_prefetch_bucket_size"), "auto")
    sizes["stage3_param_persistence_threshold"] = 20
    return AUTO | {
        "zero_optimization": {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True} | sizes | zero
    }


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    torch.manual_seed(0)
    llama(tie_word_embeddings=True).save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


def samples(count, seed):
    tokens = torch.randint(23, (count, 6), generator=torch.Generator().manual_seed(seed), device="cpu")
    return [{"input_ids": row, "labels": row} for row in tokens]


def arguments_for(folder, settings=None, ranks=1, **options):
    import transformers

    if torch.get_default_device().type == "cuda":  # Accelerate would shuffle there, and so unlike for the oracle
        after_task(torch.device("cpu"))
    arguments = {
        "per_device_train_batch_size": GLOBAL_BATCH // 2 // ranks,
        "gradient_accumulation_steps": 2,
        "per_device_eval_batch_size": 2,
        "max_steps": 4,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,
        "weight_decay": 0.1,
        "max_grad_norm": 0.3,
        "warmup_steps": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": DEVICE == "cpu",
    }
    return transformers.TrainingArguments(folder, deepspeed=copy.deepcopy(settings), **arguments | options)


def trainer_for(base, folder, *settings, lora=False, **options):
    import transformers

    arguments = arguments_for(folder, *settings, **options)
    model = base if isinstance(base, torch.nn.Module) else transformers.AutoModelForCausalLM.from_pretrained(base)
    if lora:
        import peft

        adapter = peft.LoraConfig(r=3, init_lora_weights=False, task_type="CAUSAL_LM", modules_to_save=["norm"])
        model = peft.get_peft_model(model, adapter)
        for index, (name, parameter) in enumerate(model.named_parameters()):
            if "lora_" in name:
                drawn = torch.empty(parameter.shape).normal_(std=0.1, generator=torch.Generator().manual_seed(index))
                parameter.detach().copy_(drawn)
    return transformers.Trainer(model, arguments, train_dataset=samples(60, 0), eval_dataset=samples(8, 1))


def run(base, folder, *arguments, resume=None, predicts=True, **options):
    """Gives the logged figures, and the weights as they were saved."""
    trainer = trainer_for(base, folder, *arguments, **options)
    trainer.train(resume)
    logged = [
        [line["loss"], line["grad_norm"], line["learning_rate"]] for line in trainer.state.log_history if "loss" in line
    ]
    predicted = predicts and torch.from_numpy(trainer.predict(samples(7, 1)).predictions)
    trainer.save_model(folder / "final")
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.free_memory()
    return {
        "logged": torch.tensor(logged),
        "predicted": predicted,
        **load_file(next(folder.glob("final/*.safetensors"))),
    }


CASES = {
    "stage 1": (config(1), {}),
    "stage 2, offload": (config(2, offload_optimizer=HOST), {}),
    "stage 3": (config(3), {}),
    "stage 3, offload, checkpointing": (
        config(3, offload_optimizer=HOST, offload_param=HOST),
        {"gradient_checkpointing": True},
    ),
    "stage 2, LoRA": (config(2), {"lora": True}),
    "stage 3, LoRA, reentrant checkpointing": (
        config(3),
        {"lora": True, "gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    ),
}
QUICK_CASES = ["stage 2, offload", "stage 3, LoRA, reentrant checkpointing"]


@pytest.mark.parametrize("case", [*QUICK_CASES, *slow(*(case for case in CASES if case not in QUICK_CASES))])
def test_trainer_trains_and_resumes_on_another_world_size_as_one_process_does(aliased, base, tmp_path, case):
    settings, options = CASES[case]
    expected = run(base, tmp_path / "plain", **options)
    saving = {"save_strategy": "steps", "save_steps": 2}
    whole, *_ = aliased(2).run(lambda _: run(base, tmp_path / "two", settings, 2, **options, **saving))
    assert_same_weights(whole, expected)
    halfway = str(tmp_path / "two" / "checkpoint-2")
    resumed, *_ = aliased(3).run(lambda _: run(base, tmp_path / "three", settings, 3, **options, resume=halfway))
    assert_same_weights(resumed, expected)


@pytest.mark.parametrize("case", ["stage 3", "stage 1", "stage 3, LoRA, reentrant checkpointing"])
@pytest.mark.slow
def test_trainer_loads_the_best_model_at_the_end(aliased, base, tmp_path, case):
    settings, options = CASES[case]
    options = options | {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "save_total_limit": 1}

    def best(_rank, greater):
        run(base, tmp_path / str(greater), settings, 2, **options, greater_is_better=greater)

    ends = []
    for greater in (False, True):  # one of the two is not the last step
        aliased(2).run(lambda rank, greater=greater: best(rank, greater))
        (kept,) = (tmp_path / str(greater)).glob("checkpoint-*")
        final, saved = (load_file(next(folder.glob("*.safetensors"))) for folder in (kept.parent / "final", kept))
        assert_same_weights(final, saved)
        ends.append(kept.name)
    assert ends[0] != ends[1]


def test_trainer_fills_in_the_configs_optimizer_and_schedule(aliased, base, tmp_path):
    schedule = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
    settings = config(3) | {
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
    }

    def train(_rank):
        trainer = trainer_for(base, tmp_path, settings, 2, warmup_steps=2, bf16=True)
        trainer.train()
        group = trainer.optimizer.param_groups[0]
        rates = [line["learning_rate"] for line in trainer.state.log_history if "loss" in line]
        return rates, group["eps"], group["weight_decay"], {p.dtype for p in trainer.model.parameters()}

    # Trainer logs the rate of the next update here, since the engine has stepped the schedule.
    assert aliased(2).run(train)[0] == ([0, 0.01, 0.01, 0.005], 1e-4, 0.1, {torch.bfloat16})


def test_trainer_evaluates_at_stage_3_without_training_and_a_second_one_goes_on_with_the_model(aliased, base, tmp_path):
    def evaluate_then_train(folder, *arguments):
        first = trainer_for(base, folder, *arguments)
        loss = first.evaluate()["eval_loss"]
        second = trainer_for(first.model, folder, *arguments)
        return torch.tensor([loss, second.train().training_loss])

    actual = aliased(2).run(lambda _: evaluate_then_train(tmp_path, config(3), 2))[0]
    assert_same_weights(actual, evaluate_then_train(tmp_path / "plain"))


def test_without_the_gather_the_checkpoint_and_its_script_give_the_weights(aliased, base, tmp_path, monkeypatch):
    import runpy

    def train(_rank):
        trainer = trainer_for(base, tmp_path, config(3, stage3_gather_16bit_weights_on_model_save=False), 2)
        trainer.train()
        trainer.save_model()

    aliased(2).run(train)
    assert not list(tmp_path.glob("*.safetensors"))
    monkeypatch.setattr("sys.argv", ["zero_to_fp32.py", str(tmp_path), str(tmp_path / "out")])
    runpy.run_path(str(tmp_path / "zero_to_fp32.py"))
    expected, actual = run(base, tmp_path / "plain"), torch.load(tmp_path / "out" / "pytorch_model.bin")
    names = [name for name in expected if name.startswith("model.")]
    assert_same_weights({name: actual[name] for name in names}, {name: expected[name] for name in names})


def test_a_stage_that_the_launcher_overrides_still_saves_the_model(aliased, base, tmp_path):
    def train(_rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("_ZEROFIT_CONFIG", json.dumps(["best.json", {"zero_optimization": {"stage": 3}}]))
            return run(base, tmp_path / "two", AUTO | {"zero_optimization": {"stage": 1}}, 2)

    assert_same_weights(aliased(2).run(train)[0], run(base, tmp_path / "plain"))


def accelerate_loop(base, folder, ranks, stage=None, steps=range(4)):
    import accelerate
    import transformers
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.PartialState(cpu=DEVICE == "cpu")
    plugin = stage and accelerate.DeepSpeedPlugin(
        zero_stage=stage, gradient_clipping=0.3, gradient_accumulation_steps=2, zero3_save_16bit_model=True
    )
    accelerator = accelerate.Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loader = torch.utils.data.DataLoader(samples(48, 0), GLOBAL_BATCH // 2 // ranks)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if steps.start:
        accelerator.load_state(folder)
    for batch in list(loader)[2 * steps.start : 2 * steps.stop]:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state(folder)
    state = accelerator.get_state_dict(model)
    accelerator.free_memory()
    return state and {name: value.cpu() for name, value in state.items()}


@pytest.mark.parametrize("stage", [*slow(1, 2), 3])
def test_accelerate_trains_and_resumes_on_another_world_size(aliased, base, tmp_path, stage):
    expected = accelerate_loop(base, tmp_path / "plain", 1)
    aliased(3).run(lambda _: accelerate_loop(base, tmp_path / "run", 3, stage, range(2)))
    actual = aliased(2).run(lambda _: accelerate_loop(base, tmp_path / "run", 2, stage, range(2, 4)))[0]
    assert_same_weights(actual, expected)


def test_trainer_with_autotp_size_trains_and_saves_as_one_process_does(aliased, base, tmp_path):
    settings, saving = config(2) | {"tensor_parallel": {"autotp_size": 2}}, {"save_strategy": "steps", "save_steps": 2}
    actual, *_ = aliased(2).run(lambda _: run(base, tmp_path / "split", settings, 1, predicts=False, **saving))
    assert_same_weights(actual, run(base, tmp_path / "plain", predicts=False))


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_trainer_evaluates_and_then_trains(aliased, base, tmp_path, lora):
    def job(name, *settings):
        trainer = trainer_for(base, tmp_path / name, *settings, lora=lora)
        losses = [trainer.evaluate()["eval_loss"], trainer.train().training_loss, trainer.evaluate()["eval_loss"]]
        trainer.optimizer = None  # which under DeepSpeed each train() begins anew
        losses.append(trainer.train().training_loss)
        trainer.accelerator.free_memory()
        return losses

    expected = aliased(1).run(lambda _: job("plain"))[0]
    assert aliased(2).run(lambda _: job("sharded", config(3), 2))[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_a_hyperparameter_search_gives_each_trial_its_own_engine(aliased, base, tmp_path, stage):
    def job(name, *settings):
        import optuna
        import transformers

        losses = []
        trainer = transformers.Trainer(
            model_init=lambda: transformers.AutoModelForCausalLM.from_pretrained(base),
            args=arguments_for(tmp_path / name, *settings),
            train_dataset=samples(60, 0),
            eval_dataset=samples(8, 1),
        )
        trainer.hyperparameter_search(
            lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-3, 2e-2)},
            lambda metrics: losses.append(metrics["eval_loss"]) or losses[-1],
            n_trials=3,
            backend="optuna",
            sampler=optuna.samplers.RandomSampler(seed=0),
        )
        trainer.accelerator.free_memory()
        return losses

    expected = aliased(1).run(lambda _: job("plain"))[0]
    assert len(set(expected)) == 3
    assert aliased(2).run(lambda _: job("sharded", config(stage), 2))[0] == pytest.approx(expected, rel=1e-5)
