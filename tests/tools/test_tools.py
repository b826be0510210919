"""The real tools train, evaluate, save and resume with the losses that they have under DDP."""

import functools
import importlib
import itertools

import pytest
import torch
from safetensors.torch import load_file

from tests.tools.jobs import TOOLS, losses_in

pytestmark = pytest.mark.filterwarnings("ignore")
FOUR_STEPS = "--max_steps 4 --save_strategy steps --save_steps 2 --eval_strategy steps --eval_steps 2".split()
QUICK = [("TRL DPO", 3, False), ("Lightning", 3, False)]
ROWS = [
    pytest.param(
        *row, id="{}, stage {}{}".format(*row[:2], ", LoRA" * row[2]), marks=[] if row in QUICK else [pytest.mark.slow]
    )
    for name, tool in TOOLS.items()
    for row in itertools.product([name], (2, 3), (False, True) if tool.lora else (False,))
]


@pytest.fixture(scope="session")
def run(material, in_new_ranks, tmp_path_factory):
    @functools.cache
    def run(name, stage, lora, resume=None):
        tool, output = TOOLS[name], tmp_path_factory.mktemp("output")
        if not tool.environment.exists():
            pytest.skip(f"`make test-all` installs {tool.package}")
        flags = tool.flags(
            material, output, stage, lora, FOUR_STEPS + ["--resume_from_checkpoint", resume] * bool(resume)
        )
        if tool.is_script:
            module = f"tests.tools.scripts.{tool.program.removesuffix('.py')}"
            in_new_ranks(lambda _: importlib.import_module(module).main(*flags))
        elif stage:
            tool.run(flags, as_deepspeed=True)
        else:
            run_under_ddp(tool, flags)
        return output

    return run


def run_under_ddp(tool, flags):
    """On gloo, a rank now and then aborts as it exits. A run in which zerofit takes part gets no second try."""
    try:
        tool.run(flags, as_deepspeed=False)
    except RuntimeError as error:
        if "terminate called without an active exception" not in str(error):
            raise
        tool.run(flags, as_deepspeed=False)


def weights_in(output):
    last = output / "checkpoint-4"
    return {
        f"{file.name} {key}": value for file in last.glob("*.safetensors") for key, value in load_file(file).items()
    }


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("name", "stage", "lora"), ROWS)
def test_a_tool_does_what_it_does_under_ddp(run, name, stage, lora):
    plain, sharded = run(name, None, lora), run(name, stage, lora)
    assert next(sharded.glob("checkpoint-2/*/manifest.json"), None), "zerofit took no part"
    expected = losses_in(plain)
    assert {"loss 1", "loss 4", "eval_loss 4"} <= expected.keys()
    assert losses_in(sharded) == pytest.approx(expected, abs=1e-5, rel=1e-5)

    resumed = run(name, stage, lora, sharded / "checkpoint-2")
    # Trainer keeps the earlier losses, and Lightning saves once more where it resumes.
    assert not ("loss 1" in losses_in(resumed) and (resumed / "checkpoint-2").exists()), "it began again"
    if name == "Lightning":  # whose resumed epoch has another order
        expected = losses_in(run(name, None, lora, plain / "checkpoint-2"))
    for key in ("loss 3", "loss 4", "eval_loss 4"):
        assert losses_in(resumed)[key] == pytest.approx(expected[key], abs=1e-5, rel=1e-5)
    if name != "Lightning":
        assert weights_in(plain)
        torch.testing.assert_close(weights_in(resumed), weights_in(plain), atol=1e-5, rtol=0)
