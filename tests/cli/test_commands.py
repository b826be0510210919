import json
import subprocess
import sys

import pytest

from zerofit.cli.main import main


@pytest.fixture
def check(tmp_path, capsys):
    def run(config, *flags):
        (tmp_path / "ds.json").write_text(json.dumps(config))
        code = main(["config", "check", str(tmp_path / "ds.json"), *flags])
        out, err = capsys.readouterr()
        return code, dict(line.split(None, 1) for line in out.splitlines()), err

    return run


def test_check_prints_the_resolved_settings(check):
    code, settings, _ = check({"train_batch_size": 32, "train_micro_batch_size_per_gpu": 2}, "--world-size", "4")
    assert (code, settings["gradient_accumulation_steps"], settings["gradient_clipping"]) == (0, "4", "1.0")


def test_check_accepts_auto_values_and_names_hints(check):
    code, settings, err = check({"train_batch_size": "auto", "prescale_gradients": False})
    assert code == 0 and settings["train_batch_size"].startswith("auto") and "prescale_gradients" in err


def test_check_refuses_sizes_that_fit_no_number_of_ranks(check):
    code, _, err = check(
        {"train_batch_size": 48, "train_micro_batch_size_per_gpu": 5, "gradient_accumulation_steps": 2}
    )
    assert code == 1 and "ds.json: train_batch_size (48) is not" in err


def test_missing_file_is_one_line_without_a_traceback(zerofit_command):
    ran = zerofit_command("config", "check", "absent.json")
    assert (ran.returncode, ran.stderr) == (
        1,
        "absent.json: cannot be read (No such file or directory). Check the path.\n",
    )


def test_schema_is_json(capsys):
    assert main(["config", "schema"]) == 0
    assert "zero_optimization" in json.loads(capsys.readouterr().out)["properties"]


def test_command_line_and_config_do_not_import_torch():
    code = (
        "import sys, zerofit.cli.main, zerofit.config.reference, zerofit.launcher.agent; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_doctor_reports_the_state_of_the_ops(capsys, monkeypatch):
    assert main(["doctor"]) == 0
    said = capsys.readouterr().out
    assert "ready (cpu-" in said and "ready (cuda-sm_90, built by NVRTC" in said
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main(["doctor"]) == 0
    assert "falls back to PyTorch. CXX is 'no-such-compiler'" in capsys.readouterr().out
