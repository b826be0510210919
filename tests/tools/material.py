"""A small "pretrained" model, data sets and DeepSpeed configs, as files that every tool reads."""

import json
import random

import torch

CHAT = (
    "{% for message in messages %}{{ message['role'] + ': ' + message['content'] + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_model(folder, width=32, layers=2, seed=0):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    vocabulary = ["<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    letters = Tokenizer(models.BPE({token: number for number, token in enumerate(vocabulary)}, []))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    names = {"pad_token": "<pad>", "eos_token": "</s>", "model_input_names": ["input_ids", "attention_mask"]}
    PreTrainedTokenizerFast(tokenizer_object=letters, chat_template=CHAT, **names).save_pretrained(folder)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    tokens = {"vocab_size": len(vocabulary), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    torch.manual_seed(seed)
    LlamaForCausalLM(LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes, **tokens)).save_pretrained(
        folder
    )


def write_data(folder, rows=64):
    """Texts of one length, so that a mean over tokens does not depend on how a tool weights its ranks."""
    draw = random.Random(0)

    def text():
        return " " + "".join(draw.choices("abcdefgh ", k=22)) + "."

    pairs = [{"prompt": text(), "chosen": text(), "rejected": text()} for _ in range(rows)]
    chats = [
        {
            "messages": [{"role": "user", "content": each["prompt"]}, {"role": "assistant", "content": each["chosen"]}],
            "rejected_response": each["rejected"],
        }
        for each in pairs
    ]
    plain_chats = [{"messages": each["messages"]} for each in chats]
    for name, lines in {"pairs": pairs, "swift-dpo": chats, "swift-sft": plain_chats}.items():
        for part, kept in {"": lines, "-eval": lines[:8]}.items():
            (folder / f"{name}{part}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in kept))
    columns = {"sft": {"response": "chosen"}, "dpo": {"chosen": "chosen", "rejected": "rejected"}}
    described = {
        kind + part: {
            "file_name": f"pairs{part}.jsonl",
            "ranking": kind == "dpo",
            "columns": {"prompt": "prompt"} | its,
        }
        for kind, its in columns.items()
        for part in ("", "-eval")
    }
    (folder / "dataset_info.json").write_text(json.dumps(described))  # for LLaMA-Factory


def write_config(path, stage):
    """Much as the tools ship them. Weights are really gathered and released, as on a GPU."""
    batch = "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping"
    zero = {"stage": stage, "reduce_bucket_size": "auto", "sub_group_size": 10**7, "allgather_bucket_size": 10**7}
    if stage == 3:
        zero |= {"stage3_prefetch_bucket_size": "auto", "stage3_param_persistence_threshold": "auto"}
        zero |= {"stage3_gather_16bit_weights_on_model_save": True}
    settings = dict.fromkeys(batch.split(), "auto") | {"bf16": {"enabled": "auto"}, "zero_optimization": zero}
    path.write_text(json.dumps(settings | {"communication": {"shared_memory": False}}))
    return path


def write_all(folder, width=32, layers=2):
    write_model(folder / "model", width, layers)
    write_model(folder / "teacher", width, layers, seed=1)
    write_data(folder)
    for stage in (2, 3):
        write_config(folder / f"stage{stage}.json", stage)
    return folder
