"""Trainer's and Accelerate's sequence parallelism, and DeepSpeed's tiled functions."""

import types
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.compat.test_trainer import arguments_for, config
from tests.support.architectures import model_class, tiny_config
from tests.support.language_models import TILING, case_of, language_model, padded
from tests.support.models import Stack
from tests.support.parity import Case, Turn, assert_same_weights, train_engine, train_plain, weights_of
from tests.support.ranks import after_task
from tests.support.sampling import needs, slow
from zerofit.engine.engine import insides_of

pytestmark = pytest.mark.filterwarnings("ignore")


def samples(count):
    """Each has as many labels, so the mean of their losses is that of their tokens, but they lie in other chunks."""
    tokens = torch.randint(61, (count, 13), generator=torch.Generator().manual_seed(0), device="cpu")
    labels = [row.index_fill(0, torch.arange(6, device="cpu") + 1 + at % 7, -100) for at, row in enumerate(tokens)]
    positions = torch.arange(13, device="cpu")
    return [
        {"input_ids": row, "labels": its, "position_ids": positions} for row, its in zip(tokens, labels, strict=True)
    ]


def trained(folder, settings=None, groups=1, resume=None):
    import transformers
    from accelerate import ParallelismConfig
    from accelerate.utils import DeepSpeedSequenceParallelConfig

    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4 // groups, "max_steps": 6}
    options |= {"save_strategy": "steps", "save_steps": 5}
    if settings:
        handler = DeepSpeedSequenceParallelConfig(sp_attn_implementation="sdpa")
        options["parallelism_config"] = ParallelismConfig(sp_backend="deepspeed", sp_size=2, sp_handler=handler)
    torch.manual_seed(0)
    arguments = arguments_for(folder, settings, **options, optim="sgd", learning_rate=0.1, max_grad_norm=100)
    trainer = transformers.Trainer(language_model(), arguments, train_dataset=samples(12), eval_dataset=samples(4))
    trainer.train(resume)
    logged = [[line["loss"], line["grad_norm"]] for line in trainer.state.log_history if "loss" in line]
    evaluated = trainer.evaluate()["eval_loss"]
    trainer.save_model(folder / "final")
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.free_memory()
    return {"logged": torch.tensor(logged), "evaluated": evaluated, **load_file(folder / "final/model.safetensors")}


@needs("transformers", "5.27", "an older Trainer's loss has sp_size times the gradient")
@pytest.mark.parametrize("case", [(3, 1, TILING), *slow((1, 1, {}), (2, 2, {}), (3, 2, TILING))], ids=str)
def test_trainer_with_accelerates_sequence_parallelism_trains_and_resumes_as_one_process_does(aliased, tmp_path, case):
    stage, groups, extra = case
    actual, *_ = aliased(2 * groups).run(lambda _: trained(tmp_path / "split", config(stage) | extra, groups))
    assert_same_weights(actual, expected := trained(tmp_path / "plain"))
    in_second_epoch = str(tmp_path / "split" / "checkpoint-5")
    resumed, *_ = aliased(2 * groups).run(lambda _: trained(tmp_path, config(stage) | extra, groups, in_second_epoch))
    assert_same_weights(resumed, expected)


def initialize(case, mpu=None, **settings):
    import deepspeed

    settings = {"zero_optimization": {"stage": 3}, "gradient_clipping": 0, **settings}
    engine = deepspeed.initialize(model=case.build(), optimizer=case.optimizer, config=settings, mpu=mpu)[0]
    after_task(ExitStack()).callback(engine.destroy)
    return engine


def test_a_loop_with_chunks_on_a_model_that_makes_its_masks_outside_the_decoder(aliased):
    """The window is longer than a chunk, and shorter than the sequence."""

    def model():
        (config := tiny_config("Gemma3ForConditionalGeneration")).text_config.sliding_window = 8
        return model_class("Gemma3ForConditionalGeneration")(config)

    def batch(turn):
        return {"input_ids": (tokens := 10 + turn.tokens(50, 1, 13)), "labels": tokens}

    def run(rank):
        from deepspeed.runtime.sequence_parallel import ulysses_sp

        mpu = ulysses_sp.UlyssesSPAttentionHF.register_with_transformers("unused", "sdpa", 2, 1)
        engine, group = initialize(case, mpu), mpu.get_sequence_parallel_group()
        for chunk in ulysses_sp.UlyssesSPDataLoaderAdapter([batch(Turn(rank, 0, 0))], rank, group, 2, engine.device):
            chunk = {key: value.to(engine.device) for key, value in chunk.items()}
            engine.backward(engine(**chunk, labels=chunk["shift_labels"], num_items_in_batch=12).loss)
            engine.step()
        return weights_of(engine.module, engine.full_state_dict())

    case = Case(model, lambda model, turn: model(**batch(turn)).loss, steps=2)
    assert_same_weights(aliased(2).run(run)[0], train_plain(case, 1))


def test_tiled_functions_that_are_patched_in_as_axolotl_does(aliased):
    def patched():
        from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss, TiledMLP

        def of_tile(self, hidden, targets):
            return F.cross_entropy(self.lm_head(hidden), targets, reduction="sum")

        def mlp(self, hidden):
            return TiledMLP.apply(type(self).forward, self, hidden, 3, list(self.parameters()))

        def forward(self, labels, **inputs):
            hidden, targets = self.model(**inputs).last_hidden_state, F.pad(labels[:, 1:], (0, 1), value=-100)
            total = TiledFusedLogitsLoss.apply(of_tile, self, hidden, targets, None, 4, [self.lm_head.weight], "sum")
            return types.SimpleNamespace(loss=total / (targets != -100).sum())

        model = language_model()
        model.forward = types.MethodType(forward, model)
        for layer in model.model.layers:
            layer.mlp.forward = types.MethodType(mlp, layer.mlp)
        return model

    case = case_of(batch=padded)
    weights, _ = aliased(2).run(lambda _: train_engine(initialize(case.but(model=patched)), case))
    assert_same_weights(weights, train_plain(case, 2))


def test_cpu_checkpointing_reaches_deepspeeds_checkpoint_function(aliased, tmp_path):
    class Checkpointed(Stack):
        def __init__(self):
            import deepspeed

            super().__init__()
            for block in self.blocks:
                block.forward = lambda x, forward=block.forward: deepspeed.checkpointing.checkpoint(forward, x)

    def run(_rank):
        section = {"enabled": False, "cpu_checkpointing": True, "offload": {"device": "nvme", "nvme_path": tmp_path}}
        engine = initialize(Case(Checkpointed), activation_checkpointing=section)
        return train_engine(engine, Case()), insides_of(engine._engine).changes.offload.pages.nbytes

    (weights, offloaded), _ = aliased(2).run(run)
    assert offloaded
    assert_same_weights(weights, train_plain(Case(), 2))
