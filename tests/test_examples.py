import io
import itertools
import json
import re
import runpy
from contextlib import redirect_stdout

import pytest

import zerofit
from tests.conftest import REPOSITORY
from tests.tools.material import write_model


@pytest.mark.slow
def test_pretraining_learns_a_text_file(tmp_path, zerofit_command):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog\n" * 200)
    script = REPOSITORY / "examples/pretrain_gpt.py"
    ran = zerofit_command("launch", "-n", 2, script, "--steps", 50, "--text", tmp_path / "text")
    assert ran.returncode == 0, ran.stderr
    first, last = map(float, re.search(r"Loss: (\S+) -> (\S+)", ran.stdout).groups())
    held, unsharded = map(float, re.search(r"per rank: (\S+) MiB, against (\S+)", ran.stdout).groups())
    assert last < first / 2 and held < unsharded and "tokens/s" in ran.stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pretrain_gpt.py", "recipe_gpt.py", "deepspeed_loop.py"])
def test_a_resumed_example_stops_at_the_step_that_was_asked_for(tmp_path, zerofit_command, name):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog\n" * 200)
    section = {"dir": str(tmp_path / "saved"), "every_steps": 1, "keep_last": 1, "auto_resume": True}
    (tmp_path / "resume.json").write_text(json.dumps({"checkpoint": section}))
    command = ["--config", tmp_path / "resume.json", REPOSITORY / "examples" / name, "--text", tmp_path / "text"]
    if "deepspeed" in name:
        command = ["--as-deepspeed", *command, "--deepspeed_config", REPOSITORY / "examples/deepspeed_loop.json"]
    for steps in (2, 3):
        ran = zerofit_command("launch", "-n", 1, *command, "--steps", steps)
        assert ran.returncode == 0, ran.stderr
        assert (tmp_path / "saved/latest").read_text().strip() == f"global_step{steps}"


@pytest.mark.slow
def test_fine_tuning_follows_plain_pytorch_and_saves_a_model(tmp_path, zerofit_command):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 0, "def": 1, "self": 2, "(": 3}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "tiny")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    base = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=4, tie_word_embeddings=True, **sizes))
    base.save_pretrained(tmp_path / "tiny")

    script = REPOSITORY / "examples/finetune_hf.py"
    ran = zerofit_command("launch", "-n", 2, script, tmp_path / "tiny", "--compare", "--output", tmp_path / "tuned")
    assert ran.returncode == 0 and "over 10 steps" in ran.stdout, ran.stderr
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert 0 < (tuned.lm_head.weight - base.lm_head.weight).abs().max() < 1e-3


def run_recipe(ranks, name, *arguments):
    """On ranks that have torch loaded already. Gives what rank 0 printed."""

    def run(_rank):
        engines, initialize = [], zerofit.initialize
        with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as printed:
            patch.syspath_prepend(REPOSITORY / "examples")
            patch.setattr("sys.argv", [name, *map(str, arguments)])
            patch.setitem(vars(zerofit), "initialize", lambda *given: engines.append(initialize(*given)) or engines[0])
            runpy.run_path(str(REPOSITORY / "examples" / name), run_name="__main__")
        engines[0].destroy()
        return printed.getvalue()

    return ranks.run(run)[0]


def test_the_gpt_recipe_learns_with_all_its_methods(two, tmp_path):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog\n" * 200)
    flags = "--steps 20 --lr 0.02 --optimizer Muon --methods warmup average freezing selection".split()
    printed = run_recipe(two, "recipe_gpt.py", "--text", tmp_path / "text", *flags)
    assert float(re.search(r"evaluation: loss (\S+)", printed)[1]) < 4


@pytest.mark.slow
def test_the_lottery_recipe_reads_digits_with_a_quarter_of_its_weights(two, tmp_path):
    printed = run_recipe(two, "recipe_lottery.py", "--rounds", 2, "--epochs", 3, "--checkpoints", tmp_path)
    assert float(re.search(r"25.0% of the weights: accuracy (\S+)%", printed)[1]) > 80


@pytest.mark.slow
def test_the_bert_recipe_exports_a_classifier(two, tmp_path):
    from transformers import AutoModelForSequenceClassification, BertConfig, BertModel, BertTokenizer

    words = "[PAD] [UNK] [CLS] [SEP] [MASK] test logger message module loop".split()
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    (base := BertModel(BertConfig(vocab_size=len(words), **sizes))).save_pretrained(tmp_path)
    printed = run_recipe(two, "recipe_bert.py", "--model", tmp_path, "--epochs", 1, "--output", tmp_path / "out")
    tuned = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    assert "evaluation: accuracy" in printed and tuned.num_labels == 5
    assert 0 < (tuned.bert.pooler.dense.weight - base.pooler.dense.weight).abs().max() < 0.02


@pytest.mark.slow
def test_three_phases_of_trl_end_in_a_model_that_plain_transformers_loads(tmp_path, zerofit_command):
    from transformers import AutoModelForCausalLM

    write_model(tmp_path / "base")
    options = ["--model", tmp_path / "base", "--output", tmp_path, "--steps", 2]
    script = REPOSITORY / "examples/trl_post_training.py"
    ran = zerofit_command("launch", "-n", 2, "--as-deepspeed", "--no_local_rank", script, *options)
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.count(f"{tmp_path / 'grpo'}: ") == 3
    heads = [AutoModelForCausalLM.from_pretrained(tmp_path / name).lm_head.weight for name in ("base", "sft", "dpo")]
    assert not any(before.equal(after) for before, after in itertools.pairwise(heads))


@pytest.mark.slow
def test_qlora_through_trl_resumes_on_other_ranks_and_ends_in_a_merged_model(tmp_path, zerofit_command):
    from transformers import AutoModelForCausalLM

    write_model(tmp_path / "base")
    command = ["--as-deepspeed", "--no_local_rank", REPOSITORY / "examples/trl_qlora.py", "--model", tmp_path / "base"]
    for ranks, options in ((2, ["--stop-at", 2]), (3, [])):
        ran = zerofit_command("launch", "-n", ranks, *command, "--output", tmp_path / "out", "--steps", 3, *options)
        assert ran.returncode == 0, ran.stderr
    assert ran.stdout.count("'loss'") == 1 and ran.stdout.count(f"{tmp_path / 'out/merged'}: ") == 3
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out/merged")
    assert {str(weight.dtype) for weight in merged.parameters()} == {"torch.bfloat16"}
