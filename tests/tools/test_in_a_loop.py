"""Libraries that a script calls from its own loop. The oracle is the same loop in one plain process."""

import pytest
import torch

from tests.compat.test_classic import initialize
from tests.integrations.test_transformers import llama
from tests.support.parity import (
    Case,
    Turn,
    assert_same_weights,
    squares,
    start_case,
    train_engine,
    train_plain,
    weights_of,
)
from tests.support.ranks import DEVICE
from tests.tools.jobs import TOOLS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("stage", [2, 3])
def test_adalora_keeps_the_same_ranks(in_new_ranks, stage):
    def train(ranks, sharded):
        import peft

        torch.manual_seed(0)
        adapter = peft.AdaLoraConfig(target_modules=["q_proj", "v_proj"], init_r=4, target_r=2, total_step=6, tfinal=1)
        model = peft.get_peft_model(llama().to(DEVICE), adapter)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01, eps=1e-4)
        if sharded:
            config = {"gradient_clipping": 0, "zero_optimization": {"stage3_param_persistence_threshold": 100}}
            engine, *_ = initialize(model, config, stage, optimizer=optimizer)
        for step in range(6):
            for tokens in (Turn(step, 0, rank).tokens(23, 2, 6) for rank in ranks):
                (model(input_ids=tokens, labels=tokens).loss / len(ranks)).backward()
            model.base_model.update_and_allocate(step)
            if sharded:
                engine.step()
            else:
                optimizer.step()
                optimizer.zero_grad()
        weights = {name: value.detach().cpu() for name, value in model.named_parameters() if "lora_" in name}
        return model.peft_config["default"].rank_pattern, weights

    (expected, plain), (kept, weights) = in_new_ranks(lambda rank: (train([0, 1], False), train([rank], True)))[1]
    assert kept == expected and not all(map(all, kept.values()))
    torch.testing.assert_close(weights, plain, rtol=0, atol=2e-5)


@pytest.mark.parametrize("stage", [2, 3])
def test_galore_saves_and_resumes(two, stage, tmp_path):
    def galore(parameters):
        from galore_torch import GaLoreAdamW

        projected = {"rank": 2, "update_proj_gap": 50, "scale": 1.0, "proj_type": "std"}
        matrices, rest = ([p for p in parameters if (p.dim() == 2) == wanted] for wanted in (True, False))
        return GaLoreAdamW([{"params": matrices, **projected}, {"params": rest}], lr=0.01, eps=1e-3)

    case = Case(optimizer=galore, steps=4)

    def run(rank):
        first, second = (start_case(case, stage, rank, "late") for _ in range(2))
        train_engine(first, case, range(2))
        first.save_checkpoint(tmp_path)
        second.load_checkpoint(tmp_path)
        assert second.optimizer.state_dict()["state"][0]["projector"].rank == 2
        return train_engine(second, case, range(2, 4))

    assert_same_weights(two.run(run)[0], train_plain(case, 2))


@pytest.mark.parametrize("stage", [2, 3])
def test_fabric_trains_saves_and_resumes(in_new_ranks, stage, tmp_path):
    case = Case(steps=4)

    def run(rank):
        from lightning import fabric as lightning

        options = {}
        if DEVICE == "cpu":  # the strategy refuses any accelerator but a GPU, and a device without an index
            lightning.strategies.deepspeed.CUDAAccelerator = lightning.accelerators.CPUAccelerator
            options["parallel_devices"] = [torch.device("cpu", index) for index in range(2)]
        strategy = lightning.strategies.DeepSpeedStrategy(stage=stage, **options)
        strategy.config["gradient_clipping"] = 0
        strategy.config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
        fabric = lightning.Fabric(accelerator=DEVICE, devices=2, strategy=strategy)
        fabric.launch()
        for seed, steps in enumerate((range(2), range(2, 4))):
            with fabric.init_module():
                module = case.build(seed)
            model, optimizer = fabric.setup(module, case.optimizer(module.parameters()))
            state = {"model": model, "optimizer": optimizer, "step": 0}
            if seed:
                fabric.load(tmp_path, state)
            for step in range(state["step"], steps.stop):
                fabric.backward(squares(model, Turn(step, 0, rank)), model=model)
                optimizer.step()
                optimizer.zero_grad()
            fabric.save(tmp_path, state | {"step": steps.stop})
        return weights_of(module, strategy.model.full_state_dict())

    assert_same_weights(in_new_ranks(run)[0], train_plain(case, 2))


def test_lightnings_converter_gives_the_checkpoint_that_ddp_writes(in_new_ranks, material, tmp_path):
    def fit(stage):
        from tests.tools.scripts import with_lightning

        steps = ["--max_steps", 2, "--save_steps", 2]
        with_lightning.main(*TOOLS["Lightning"].flags(material, tmp_path / str(stage), stage, False, steps))

    def convert(rank):
        from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict

        from tests.tools.scripts.with_lightning import Recipe

        with torch.serialization.safe_globals([Recipe]):
            convert_zero_checkpoint_to_fp32_state_dict(tmp_path / "3/checkpoint-2", tmp_path / f"{rank}.ckpt")
            ours, plain = (torch.load(tmp_path / name) for name in (f"{rank}.ckpt", "None/checkpoint-2"))
        assert_same_weights(ours["state_dict"], plain["state_dict"])
        assert (ours["global_step"], ours["hyper_parameters"]) == (2, plain["hyper_parameters"])

    for function in (lambda _: fit(None), lambda _: fit(3), convert):
        in_new_ranks(function)
