"""A job for one of the libraries that build on transformers' Trainer. It knows nothing of zerofit.

usage: with_trainer.py KIND MATERIAL [--lora] TRAINER'S FLAGS...
"""

import sys
from pathlib import Path

import peft
import transformers
from datasets import Dataset


def even_tokens(completion_ids, **_):
    return [float(sum(token % 2 == 0 for token in row)) for row in completion_ids]


def parse(config_class, flags, **defaults):
    parser = transformers.HfArgumentParser(config_class)
    parser.set_defaults(**defaults)
    return parser.parse_args_into_dataclasses(flags)[0]


def data_sets(material, columns):
    def read(name):
        pairs = Dataset.from_json(str(material / name), keep_in_memory=True).to_list()
        return Dataset.from_list([columns(**pair, number=number) for number, pair in enumerate(pairs)])

    return {"train_dataset": read("pairs.jsonl"), "eval_dataset": read("pairs-eval.jsonl")}


def lora_for(task):
    return peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj", "up_proj"], task_type=task)


COLUMNS = {
    "SFT": lambda prompt, chosen, **_: {"prompt": prompt, "completion": chosen},
    "DPO": lambda number, **pair: pair,
    "Reward": lambda number, **pair: pair,
    "KTO": lambda prompt, chosen, number, **_: {"prompt": prompt, "completion": chosen, "label": number % 3 > 0},
    **dict.fromkeys(("GRPO", "RLOO", "Distillation"), lambda prompt, **_: {"prompt": prompt}),
}


def trl_trainer(kind, material, lora, flags):
    import trl

    defaults, options = {}, {}
    if kind in ("GRPO", "RLOO"):
        defaults, options = {"num_generations": 2, "beta": 0.1}, {"reward_funcs": even_tokens}
    if kind == "Distillation":
        options = {"teacher_model": str(material / "teacher")}
    if kind in ("GRPO", "RLOO", "Distillation"):
        defaults["max_completion_length"] = 6
    arguments = parse(getattr(trl, f"{kind}Config"), flags, **defaults)
    if lora:
        options["peft_config"] = lora_for("SEQ_CLS" if kind == "Reward" else "CAUSAL_LM")
    transformers.set_seed(0)
    trainer_class = getattr(trl, f"{kind}Trainer")
    return trainer_class(str(material / "model"), args=arguments, **data_sets(material, COLUMNS[kind]), **options)


def embeddings_trainer(material, lora, flags):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    arguments = parse(st.SentenceTransformerTrainingArguments, flags)
    model = st.SentenceTransformer(str(material / "model"), device=str(arguments.device))
    transformers.set_seed(0)
    if lora:
        model.add_adapter(lora_for("FEATURE_EXTRACTION"))
    data = data_sets(material, lambda prompt, chosen, **_: {"anchor": prompt, "positive": chosen})
    return st.SentenceTransformerTrainer(model, arguments, loss=MultipleNegativesRankingLoss(model), **data)


def peft_trainer(kind, material, flags):
    arguments = parse(transformers.TrainingArguments, flags)
    model = transformers.AutoModelForCausalLM.from_pretrained(material / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(material / "model")
    adapters = {
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
        "AdaLoRA": peft.AdaLoraConfig(
            task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_r=4, target_r=2, total_step=100
        ),
    }
    transformers.set_seed(0)
    model = peft.get_peft_model(model, adapters[kind])
    data = data_sets(material, lambda chosen, **_: dict.fromkeys(("input_ids", "labels"), tokenizer(chosen).input_ids))
    return transformers.Trainer(model, arguments, **data)


def main(kind, material, *flags):
    material, lora, flags = Path(material), "--lora" in flags, [flag for flag in flags if flag != "--lora"]
    if kind in COLUMNS:
        trainer = trl_trainer(kind, material, lora, flags)
    elif kind == "embeddings":
        trainer = embeddings_trainer(material, lora, flags)
    else:
        trainer = peft_trainer(kind, material, flags)
    trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint)
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    main(*sys.argv[1:])
