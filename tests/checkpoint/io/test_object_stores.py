"""Everything that writes works where folders, or even files, cannot be renamed."""

import os
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint.export.test_export import TIED, command
from tests.checkpoint.test_resuming import EVERYTHING
from tests.support.file_systems import FILE_SYSTEMS
from tests.support.parity import assert_same_bits, train_engine
from tests.support.ranks import after_task
from tests.support.saved_runs import SCHEDULE, SMALL, started, state_of, trained
from zerofit.compat.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict


@pytest.mark.parametrize(("file_system", "background"), [("gcsfuse", False), ("Mountpoint", True)])
def test_a_run_saves_prunes_and_resumes(two, tmp_path, file_system, background):
    section = {"dir": str(tmp_path), "every_steps": 1, "keep_last": 2, "background": background}

    def attempt(rank, restarts):
        after_task(FILE_SYSTEMS[file_system]())
        after_task(mock.patch.dict(os.environ, TORCHELASTIC_RUN_ID="run", TORCHELASTIC_RESTART_COUNT=str(restarts)))
        engine = trained(rank, SMALL.but(config=SCHEDULE | {"checkpoint": section}))
        engine.save_checkpoint(tmp_path)  # the same tag again
        return state_of(engine)

    def never_stopped(rank):
        train_engine(engine := trained(rank), SMALL)
        return state_of(engine)

    two.run(partial(attempt, restarts=0))
    resumed = two.run(partial(attempt, restarts=1))
    assert_same_bits(resumed, two.run(never_stopped))
    assert {path.name for path in tmp_path.iterdir()} == {".zerofit-run", "latest", "global_step3", "global_step4"}
    assert len(list(tmp_path.glob("*/*"))) == 2 * 3 and (tmp_path / "latest").read_text() == "global_step4"


@pytest.mark.parametrize("case", [TIED, EVERYTHING], ids=["tied weights", "many types"])
def test_exports_and_the_commands_work_with_no_rename_and_no_seek(two, tmp_path, case):
    def run(rank):
        after_task(FILE_SYSTEMS["Mountpoint"]())
        (engine := started(rank, case)).export(tmp_path / "live")
        train_engine(engine, case)
        engine.save_checkpoint(tmp_path / "run")
        engine.export(tmp_path / "live")
        return {name: value for name, value in engine.full_state_dict().items() if isinstance(value, torch.Tensor)}

    weights = two.run(run)[0]
    with FILE_SYSTEMS["Mountpoint"]():
        assert command("verify", tmp_path / "run") == command("inspect", tmp_path / "run") == 0
        assert command("export", tmp_path / "run", tmp_path / "offline") == 0
        convert_zero_checkpoint_to_fp32_state_dict(tmp_path / "run", tmp_path / "fp32")
    for name in ("live", "offline"):
        exported = load_file(tmp_path / name / "model.safetensors")
        assert_same_bits({key: exported[key] for key in weights}, weights)
    assert weights.keys() <= torch.load(tmp_path / "fp32/pytorch_model.bin").keys()
    assert not list(tmp_path.rglob(".*"))
