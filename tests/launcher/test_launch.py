import json
import os
import pty
import signal
import socket
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

TRAIN = """
import torch, zerofit
torch.manual_seed(0)
config = {"zero_optimization": {"stage": 3}, "optimizer": {"type": "SGD", "params": {"lr": 1}}, "gradient_clipping": 0}
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
engine = zerofit.initialize(model, config)
def step():
    engine.backward(engine(torch.full((1,), 2.0 + 2 * engine.rank)))
    engine.step()
step()
"""
SHOW_WEIGHT = 'print("weight", engine.full_state_dict()["weight"].item())'
LINGER_WITH_A_CHILD = """
import os, pathlib, signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "300"])
rank = os.environ["RANK"]
pathlib.Path(f"new{rank}").write_text(f"{os.getpid()} {child.pid}")
os.rename(f"new{rank}", f"pids{rank}")
while not pathlib.Path("pids0").exists() or not pathlib.Path("pids1").exists():
    time.sleep(0.02)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(*parts):
        (tmp_path / "train.py").write_text("\n".join(map(textwrap.dedent, parts)))
        return "train.py"

    return write


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def start_launcher(*arguments, **options):
    return subprocess.Popen([sys.executable, "-m", "zerofit", "launch", "--num-procs", "2", *arguments], **options)


def test_trains_under_launch_and_listens_on_loopback_only(script, zerofit_command):
    listening = """
    import psutil
    agent = psutil.Process().parent()
    sockets = [c for p in agent.children(recursive=True) for c in p.net_connections() if c.status == "LISTEN"]
    print("listens on", *{c.laddr.ip for c in sockets})
    step()
    """
    ran = zerofit_command("launch", "--num-procs", 2, script(TRAIN, SHOW_WEIGHT, listening))
    assert (ran.returncode, ran.stderr) == (0, "")
    assert sorted(ran.stdout.splitlines()) == [
        f"[{r}] {line}" for r in (0, 1) for line in ("listens on 127.0.0.1", "weight -3.0")
    ]


def test_same_script_runs_under_plain_python_and_torchrun(script):
    path = script(TRAIN, SHOW_WEIGHT)
    assert subprocess.check_output([sys.executable, path], text=True) == "weight -2.0\n"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}", path]
    assert subprocess.check_output(torchrun, text=True).count("-3.0") == 2


def test_arguments_and_variables_arrive_unchanged(script, zerofit_command):
    words = ["--", "--num-procs", "a b", "'\"", "$HOME $(id)", "", "two\nlines", "é"]
    path = script("import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))")
    ran = zerofit_command("launch", "-n", 2, path, *words, env={**os.environ, "ODD": "$(a) 'b'\n"})
    for rank, line in enumerate(sorted(ran.stdout.splitlines())):
        arguments, environment = json.loads(line.removeprefix(f"[{rank}] "))
        assert arguments == words and environment["ODD"] == "$(a) 'b'\n"
        assert [environment[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")] == [str(rank), str(rank), "2"]
    assert rank == 1


@pytest.mark.parametrize(
    ("fault", "code", "verdict", "seen_by_peer"),
    [
        (
            "raise ValueError('bad batch')",
            1,
            "Rank 1 exited with code 1. ValueError: bad batch",
            "Rank 1 stopped after this error: ValueError: bad batch",
        ),
        (
            "import os; os.kill(os.getpid(), 9)",
            137,
            "Rank 1 was ended by signal 9 (Killed). The likely cause is that the host ran out of memory.",
            "Rank 1 is gone",
        ),
    ],
)
def test_first_real_cause_is_reported(script, zerofit_command, fault, code, verdict, seen_by_peer):
    ran = zerofit_command("launch", "-n", 2, script(TRAIN, f"if engine.rank: {fault}", "step()"))
    assert ran.returncode == code and ran.stderr.splitlines()[-1] == f"zerofit launch: {verdict}"
    assert seen_by_peer in ran.stderr


@pytest.mark.parametrize(
    "end", ["workers finish", "a worker raises", "launcher is killed", "agent is killed", "ctrl-c"]
)
def test_no_process_outlives_the_job(script, tmp_path, end):
    last = {"workers finish": "", "a worker raises": "assert rank == '0'; time.sleep(300)"}.get(end, "time.sleep(300)")
    with start_launcher(script(LINGER_WITH_A_CHILD, last), stderr=subprocess.DEVNULL) as launcher:
        wait_until(lambda: len(list(tmp_path.glob("pids*"))) == 2)
        pids = [int(pid) for path in tmp_path.glob("pids*") for pid in path.read_text().split()]
        if last == "time.sleep(300)":
            pids += [process.pid for process in psutil.Process(launcher.pid).children(recursive=True)]
            victim = psutil.Process(launcher.pid).children()[0].pid if end == "agent is killed" else launcher.pid
            os.kill(victim, signal.SIGINT if end == "ctrl-c" else signal.SIGKILL)
        assert (launcher.wait(60) == 0) == (end == "workers finish")
    wait_until(lambda: not any(map(is_running, pids)))


def test_progress_bar_is_redrawn_in_place_on_a_terminal(script):
    path = script("""
    import os, sys
    if os.environ["RANK"] == "0":
        for done in range(3):
            sys.stdout.write(f"\\r{done} {sys.stdout.isatty()}")
    """)
    ours, theirs = pty.openpty()
    with start_launcher(path, stdout=theirs, stderr=theirs) as launcher:
        assert launcher.wait(60) == 0
    shown = b""
    while not shown.endswith(b"\n"):
        shown += os.read(ours, 1000)
    assert shown == b"\r[0] 0 True\r[0] 1 True\r[0] 2 True\r\n"
    os.close(ours), os.close(theirs)


def test_bad_command_lines_say_what_to_do(script, zerofit_command):
    assert "there is no file absent.py" in zerofit_command("launch", "absent.py").stderr
    assert "name a script" in zerofit_command("launch").stderr
    assert "not a whole number above 0" in zerofit_command("launch", "-n", 0, script("")).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ran = zerofit_command("launch", "--master-port", taken.getsockname()[1], script(""))
    assert ran.returncode == 1 and "already in use" in ran.stderr
