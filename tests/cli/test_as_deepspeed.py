"""`zerofit as-deepspeed COMMAND...`."""

import os
import signal
import socket
import subprocess
import sys
import venv

import pytest

from zerofit.compat import surface

VERSION = "import deepspeed; print(deepspeed.__version__)"
UNUSED = "no process on this host called deepspeed.initialize"
TRAINING = """
import deepspeed, torch
engine = deepspeed.initialize(model=torch.nn.Linear(2, 2), config={"optimizer": {"type": "SGD"}})[0]
print("ranks:", engine.world_size)
"""


def test_the_layer_reaches_the_commands_own_children(zerofit_command):
    code = f"{VERSION}; import subprocess, sys; subprocess.run(['sh', '-c', sys.argv[1]])"
    ran = zerofit_command("as-deepspeed", sys.executable, "-c", code, f"{sys.executable} -c '{VERSION}'")
    assert (ran.returncode, ran.stdout.split()) == (0, [surface.VERSION] * 2)
    assert ran.stderr.count("gives zerofit") == 1 and UNUSED in ran.stderr


def test_arguments_stay_as_they_are_and_the_exit_status_is_the_commands(zerofit_command):
    words = ["--help", "-n", "a b", "$HOME;", "--"]
    ran = zerofit_command("as-deepspeed", "--", "sh", "-c", 'printf "%s\\n" "$@"; exit 7', "sh", *words)
    assert (ran.returncode, ran.stdout.splitlines()) == (7, words)


@pytest.mark.parametrize(
    ("command", "words"), [([], "name a command"), (["no-such-tool"], "Check its name"), (["x.py"], "Put `python`")]
)
def test_a_command_that_cannot_run_is_named(zerofit_command, command, words):
    ran = zerofit_command("as-deepspeed", *command)
    assert ran.returncode == 1 and words in ran.stderr and ran.stderr.count("\n") == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_command_which_may_take_its_time(number):
    script = "trap 'echo saved; exit 3' TERM INT; echo ready; for _ in $(seq 1200); do sleep 0.05; done"
    # A test run in the background inherits SIGINT as ignored, and a shell cannot trap such a signal.
    command = ["env", "--default-signal=INT", sys.executable, "-m", "zerofit", "as-deepspeed", "sh", "-c", script]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, start_new_session=True
    ) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        assert (process.stdout.read(), process.wait()) == ("saved\n", 3)


def test_a_python_without_zerofit_runs_but_does_not_get_deepspeed_itself(zerofit_command, tmp_path):
    venv.create(tmp_path / "other")
    (tmp_path / "deepspeed.py").write_text("__version__ = 'its own'")
    code = f"import sys; sys.path[:1] = [{str(tmp_path)!r}]; print('runs'); {VERSION}"
    ran = zerofit_command("as-deepspeed", tmp_path / "other/bin/python", "-c", code, cwd=tmp_path)
    assert (ran.returncode, ran.stdout) == (1, "runs\n") and "has no zerofit. Install it there" in ran.stderr


@pytest.mark.parametrize(
    "launcher",
    [
        "deepspeed --num_gpus 2 --master_port {port}",
        pytest.param("torchrun --nproc-per-node 2 --master-port {port}", marks=pytest.mark.slow),
        pytest.param(
            "accelerate launch --use_deepspeed --num_processes 2 --main_process_port {port}", marks=pytest.mark.slow
        ),
    ],
)
def test_other_launchers_start_a_job_on_it(zerofit_command, tmp_path, launcher):
    (tmp_path / "train.py").write_text(TRAINING)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        words = launcher.format(port=unused.getsockname()[1]).split()
    environment = os.environ | {"PATH": f"{sys.prefix}/bin{os.pathsep}{os.environ['PATH']}"}
    ran = zerofit_command("as-deepspeed", *words, tmp_path / "train.py", env=environment)
    assert (ran.returncode, ran.stdout.count("ranks:")) == (0, 2), ran.stderr
    assert UNUSED not in ran.stderr
