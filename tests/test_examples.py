import re

from tests.conftest import REPOSITORY


def test_pretraining_learns_a_text_file(tmp_path, zerofit_command):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog\n" * 200)
    script = REPOSITORY / "examples/pretrain_gpt.py"
    ran = zerofit_command("launch", "-n", 2, script, "--steps", 50, "--text", tmp_path / "text")
    assert ran.returncode == 0, ran.stderr
    first, last = map(float, re.search(r"Loss: (\S+) -> (\S+)", ran.stdout).groups())
    held, unsharded = map(float, re.search(r"per rank: (\S+) MiB, against (\S+)", ran.stdout).groups())
    assert last < first / 2 and held < unsharded and "tokens/s" in ran.stdout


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
