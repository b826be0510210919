import json
from pathlib import Path

import pytest

from tests.autotuning.conftest import autotune, forked_launches, recorded_trials  # noqa: F401
from tests.launcher.conftest import script  # noqa: F401

SCRIPT = """
import os, torch, zerofit
zerofit.compat.install()
os.environ.update(RANK=os.environ["LOCAL_RANK"], WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
import transformers
(arguments,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2, vocab_size=9)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
data = [{"input_ids": row, "labels": row} for row in torch.randint(9, (400, 4))]
transformers.Trainer(model, arguments, train_dataset=data).train()
"""
FLAGS = """--deepspeed ds.json --output_dir out --use_cpu --save_steps 1 --per_device_train_batch_size 1
    --gradient_accumulation_steps 8""".split()


@pytest.mark.slow
def test_trials_get_trainers_flags_and_leave_no_checkpoint(script, autotune, forked_launches):  # noqa: F811
    path = script(SCRIPT)
    tuning = {"start_profile_step": 1, "end_profile_step": 4, "tuner_num_trials": 2}
    auto = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    Path("ds.json").write_text(json.dumps(auto | {"zero_optimization": {"stage": 2}, "autotuning": tuning}))
    fixes = ["--fix=micro_batch=8", "--fix=stage", "--fix=recomputation", "--fix=shared_memory"]
    code, out, err = autotune("-n", 2, "--as-deepspeed", *fixes, path, *FLAGS)
    assert code == 0, err
    assert [(each["result"], each["candidate"]["micro_batch"]) for each in recorded_trials()] == [("ok", 1), ("ok", 8)]
    assert "--as-deepspeed" in out and "--per_device_train_batch_size 8 --gradient_accumulation_steps 1" in out
    assert not list(Path().glob("out/*"))


@pytest.mark.slow
def test_trls_own_script_is_tuned_down_to_its_gradient_checkpointing(script, autotune, forked_launches):  # noqa: F811
    import trl

    from tests.tools.material import write_model

    write_model(model := Path("model"))
    Path("data").mkdir()
    Path("data/train.jsonl").write_text('{"text": "one and one are two"}\n' * 400)
    start = SCRIPT.partition("import transformers")[0]
    path = script(start, f"import runpy; runpy.run_path({trl.__path__[0]!r} + '/scripts/sft.py', run_name='__main__')")
    tuning = {"start_profile_step": 1, "end_profile_step": 4, "tuner_num_trials": 2}
    auto = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    Path("ds.json").write_text(json.dumps(auto | {"zero_optimization": {"stage": 3}, "autotuning": tuning}))
    fixes = ["--fix=micro_batch=8", "--fix=recomputation=0", "--fix=compile"]
    flags = [*FLAGS, "--model_name_or_path", model, "--dataset_name", "data", "--bf16", "False"]
    code, out, err = autotune("-n", 2, "--as-deepspeed", *fixes, path, *flags)
    assert code == 0, err
    base, winner = recorded_trials()
    assert (base["candidate"]["recomputation"], winner["result"]) == (1, "ok") and not base["findings"]["untraced"]
    assert "--per_device_train_batch_size 8" in out and "--gradient_checkpointing False" in out
    assert "Its first losses agree" in out
