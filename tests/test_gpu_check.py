"""A GPU is at hand too seldom to find out there that the check is broken, so it is rehearsed here."""

import importlib.util
import os
import re
import subprocess
import sys

import pytest

from tests.conftest import REPOSITORY


@pytest.fixture
def rehearse(tmp_path):
    """With no plug-in for pytest, and no index for pip. Gives the exit code and the report."""

    def run(*arguments):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PIP_NO_INDEX": "1"}
        command = [sys.executable, REPOSITORY / "benchmarks/gpu_check.py", *arguments, "--rehearse", "--out", tmp_path]
        ran = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        report = (tmp_path / "report.md").read_text()
        assert "It took" in report, ran.stderr
        return ran.returncode, report

    return run


def rows_of(report):
    return re.findall(r"^\| ([A-Za-z][^|]*) \| \d", report, re.MULTILINE)


@pytest.mark.slow
def test_tests_run_the_demo_and_count_the_suite(rehearse):
    code, report = rehearse("tests", "--only", "demo", "suite")
    assert code == 0 and "tokens/s" in report and "Ranks talked over gloo" in report, report
    assert re.search(r"^\| [1-9]\d+ \| 0 \| \d+ \| 0 \|", report, re.MULTILINE), report


def test_race_has_a_row_for_each_library_that_is_installed(rehearse):
    code, report = rehearse("race", "--only", "kernels", "FSDP2", "DeepSpeed stage 3", "*bf16 moments")
    assert code == 0, report
    assert {"AdamW, with the bf16 copy", "FSDP2", "zerofit stage 3, bf16 moments"} < set(rows_of(report))
    is_installed = bool(importlib.util.find_spec("deepspeed"))
    assert ("| DeepSpeed stage 3 |" if is_installed else "DeepSpeed stage 3: deepspeed is not installed") in report


@pytest.mark.slow
def test_offload_has_a_row_for_each_contestant(rehearse):
    code, report = rehearse("offload")
    assert code == 0, report
    assert rows_of(report) == ["FSDP2, CPU offload", "zerofit, all on the host", "zerofit, optimizer on disk"]


@pytest.mark.slow
def test_quantised_has_rows_for_qlora_and_fp8(rehearse):
    code, report = rehearse("quantised")
    assert code == 0 and [row.partition(",")[0] for row in rows_of(report)] == [*["QLoRA"] * 3, "FP8", "FP8", "bf16"], (
        report
    )


@pytest.mark.slow
def test_long_finds_longer_sequences_with_each_setting(rehearse):
    code, report = rehearse("long")
    lengths = [int(each.replace(",", "")) for each in re.findall(r"^\| [a-z, ]+ \| ([\d,]+) \|", report, re.MULTILINE)]
    assert code == 0 and len(lengths) == 3 and lengths[0] < lengths[1] <= lengths[2], report


@pytest.mark.slow
def test_a_part_carries_on_past_a_failure(rehearse, monkeypatch):
    monkeypatch.setenv("ZEROFIT_OPS", "0")
    code, report = rehearse("offload")
    assert code == 1 and rows_of(report) == ["FSDP2, CPU offload"]
    assert report.count("the kernels did not build") == 2


@pytest.mark.slow
def test_what_a_deadline_cuts_off_is_listed(rehearse):
    assert rehearse("offload", "--minutes", "0")[1].count("no time was left") == 3


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("part", "heading"), [("tests", "The autotuner"), ("race", "Each block compiled")])
def test_the_whole_part_passes(rehearse, part, heading):
    code, report = rehearse(part)
    assert code == 0 and f"## {heading}" in report and "no time was left" not in report, report
