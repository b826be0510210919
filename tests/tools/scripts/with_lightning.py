"""A job for Lightning. It knows nothing of zerofit, and takes Trainer's flags, so that all tools start alike."""

import argparse
import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import lightning
import peft
import torch
import transformers
from lightning.pytorch import accelerators, callbacks, strategies


@dataclass
class Recipe:
    """An object among the hyper-parameters, which go into each checkpoint."""

    folder: str
    lora: bool
    rate: float


class LanguageModel(lightning.LightningModule):
    def __init__(self, recipe):
        super().__init__()
        self.save_hyperparameters()
        self.model, self.history = transformers.AutoModelForCausalLM.from_pretrained(recipe.folder).train(), []

    def configure_model(self):
        """At stage 3, Lightning calls it inside zero.Init."""
        if self.hparams.recipe.lora and not isinstance(self.model, peft.PeftModel):
            torch.manual_seed(0)
            self.model = peft.get_peft_model(self.model, peft.LoraConfig(r=16, target_modules=["q_proj", "up_proj"]))

    def training_step(self, tokens, index):
        loss = self.model(tokens, labels=tokens).loss
        if not index % self.trainer.accumulate_grad_batches:
            self.history.append({"step": self.global_step + 1, "loss": self.all_gather(loss.detach()).mean().item()})
        return loss

    def validation_step(self, tokens):
        self.log("eval_loss", self.model(tokens, labels=tokens).loss, sync_dist=True)

    def configure_optimizers(self):
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=self.hparams.recipe.rate, eps=1e-4)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7), "interval": "step"}]


def strategy_for(config, ranks):
    if not config:
        return "ddp"
    settings, options = json.loads(Path(config).read_text()), {}
    if not torch.cuda.is_available():  # the strategy refuses any accelerator but a GPU, and a device without an index
        strategies.deepspeed.CUDAAccelerator = accelerators.CPUAccelerator
        options["parallel_devices"] = [torch.device("cpu", index) for index in range(ranks)]
    sizes = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "sub_group_size"), 10**7)
    strategy = strategies.DeepSpeedStrategy(stage=settings["zero_optimization"]["stage"], **sizes, **options)
    strategy.config["communication"] = settings["communication"]
    strategy.config["zero_optimization"]["stage3_param_persistence_threshold"] = 320
    return strategy


def main(material, *flags):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("deepspeed", "output_dir", "resume_from_checkpoint", "eval_strategy"):
        parser.add_argument(f"--{name}")
    for name in ("max_steps", "save_steps", "per_device_train_batch_size", "gradient_accumulation_steps"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--learning_rate", type=float)
    parser.add_argument("--lora", action="store_true")
    options, ranks = parser.parse_known_args(flags)[0], 2
    size, accumulation = options.per_device_train_batch_size, options.gradient_accumulation_steps
    # An epoch ends at each save, since Lightning does not keep a loader's place.
    rows = size * accumulation * ranks * (options.save_steps or options.max_steps)
    tokens = torch.randint(2, 258, (rows, 48), generator=torch.Generator().manual_seed(0))
    train, validate = (torch.utils.data.DataLoader(part, batch_size=size) for part in (tokens, tokens[:8]))
    saving = callbacks.ModelCheckpoint(
        options.output_dir, "checkpoint-{step}", save_top_k=-1, auto_insert_metric_name=False
    )
    saving.FILE_EXTENSION = ""
    trainer = lightning.Trainer(
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=ranks,
        strategy=strategy_for(options.deepspeed, ranks),
        max_steps=options.max_steps,
        accumulate_grad_batches=accumulation,
        gradient_clip_val=0.5,
        callbacks=[saving] if options.save_steps else [],
        enable_checkpointing=bool(options.save_steps),
        enable_progress_bar=False,
        logger=False,
    )
    model, evaluates = (
        LanguageModel(Recipe(f"{material}/model", options.lora, options.learning_rate)),
        options.eval_strategy,
    )
    started = []
    model.on_train_start = lambda: started.append(time.perf_counter())
    with torch.serialization.safe_globals([Recipe]):
        trainer.fit(model, train, validate if evaluates else None, ckpt_path=options.resume_from_checkpoint)
    history = [*model.history, {"train_runtime": time.perf_counter() - started[0]}]
    if evaluates:  # with a second engine, which has no optimizer
        history.append({"step": trainer.global_step, **trainer.validate(model, validate, verbose=False)[0]})
    if trainer.is_global_zero:
        Path(options.output_dir).mkdir(exist_ok=True)
        Path(options.output_dir, "trainer_state.json").write_text(json.dumps({"log_history": history}))


if __name__ == "__main__":
    main(*sys.argv[1:])
