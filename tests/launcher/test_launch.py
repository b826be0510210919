import json
import os
import pty
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.hosts import wait_until
from tests.support.sampling import slow
from zerofit.launcher.resources import share_cores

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
ODD_WORDS = ["--", "--num-procs", "a b", "'\"", "$HOME $(id)", "", "two\nlines", "é"]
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


@pytest.mark.slow
def test_same_script_runs_under_plain_python_and_torchrun(script):
    path = script(TRAIN, SHOW_WEIGHT)
    assert subprocess.check_output([sys.executable, path], text=True) == "weight -2.0\n"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}", path]
    assert subprocess.check_output(torchrun, text=True).count("-3.0") == 2


def test_arguments_and_variables_arrive_unchanged(script, zerofit_command):
    path = script("import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))")
    ran = zerofit_command("launch", "-n", 2, path, *ODD_WORDS, env={**os.environ, "ODD": "$(a) 'b'\n"})
    for rank, line in enumerate(sorted(ran.stdout.splitlines())):
        arguments, environment = json.loads(line.removeprefix(f"[{rank}] "))
        assert arguments == ODD_WORDS and environment["ODD"] == "$(a) 'b'\n"
        assert [environment[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")] == [str(rank), str(rank), "2"]
    assert rank == 1


@pytest.mark.parametrize(
    ("fault", "code", "verdict", "seen_by_peer"),
    [
        (
            "raise ValueError('bad batch')",
            1,
            "Rank 1 on localhost exited with code 1. ValueError: bad batch",
            "Rank 1 stopped after this error: ValueError: bad batch",
        ),
        pytest.param(
            "import os; os.kill(os.getpid(), 9)",
            137,
            "Rank 1 on localhost was ended by signal 9 (Killed). The likely cause is that the host ran out of memory.",
            "Rank 1 is gone",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_first_real_cause_is_reported(script, zerofit_command, tmp_path, fault, code, verdict, seen_by_peer):
    ran = zerofit_command("launch", "-n", 2, "--log-dir", "logs", script(TRAIN, f"if engine.rank: {fault}", "step()"))
    assert ran.returncode == code and ran.stderr.splitlines()[-1] == f"zerofit launch: {verdict}"
    assert seen_by_peer in (tmp_path / "logs/rank0.log").read_text() and "[0]" not in ran.stderr
    assert ("[1] [rank1]: Traceback" in ran.stderr) == (code == 1)


PIPELINE = """
import os, torch, zerofit
model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()) for _ in range(2)))
config = {"optimizer": {"type": "SGD"}, "gradient_accumulation_steps": 2, "pipeline": {"stages": 2}}
engine = zerofit.initialize(model, config)
"""


@pytest.mark.parametrize("fault", ["1 / 0", *slow("os.kill(os.getpid(), 9)")])
def test_a_failed_rank_of_a_pipeline_is_named_with_its_stage(script, launch, fault):
    train = "engine.train_batch(torch.ones(2, 2), lambda engine, x: engine(x).sum())"
    *_, err = launch("-n", 2, script(PIPELINE, f"model[1][1].register_forward_pre_hook(lambda *_: {fault})", train))
    assert err.splitlines()[-1].startswith("zerofit launch: Rank 1 (pipeline stage 1) on localhost "), err


@pytest.mark.parametrize(
    "end", ["workers finish", *slow("a worker raises"), "launcher is killed", "agent is killed", "ctrl-c"]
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
    assert "has no file absent.py" in zerofit_command("launch", "absent.py").stderr
    assert "name a script" in zerofit_command("launch").stderr
    assert "not a whole number above 0" in zerofit_command("launch", "-n", 0, script("")).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ran = zerofit_command("launch", "--master-port", taken.getsockname()[1], script(""))
    assert ran.returncode == 1 and "already in use" in ran.stderr


@pytest.mark.parametrize("devices", ["4,5,6", "GPU-a1,GPU-b2,GPU-c3"])
def test_slots_index_the_visible_devices(script, launch, monkeypatch, devices):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", devices)
    path, names = script("import os; print(os.environ['CUDA_VISIBLE_DEVICES'])"), devices.split(",")
    assert sorted(launch("-e", "localhost:1", path)[1].splitlines()) == [f"[{r}] {names[0]},{names[2]}" for r in (0, 1)]
    assert "has 3 GPUs" in launch("-n", 4, path)[2]


def test_variables_come_from_home_the_working_folder_and_flags_in_that_order(script, launch, tmp_path, monkeypatch):
    path = script("import os; print([os.environ[name] for name in 'ABCD'])")
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home/.deepspeed_env").write_text("A=home\nB=home\nC=home\n")
    (tmp_path / ".deepspeed_env").write_text('# note\r\nexport B="a = b"\r\n\r\nC=work\r\n')
    assert launch("--env", "C=x=$y", "--env", "D=", path) == (0, "['home', 'a = b', 'x=$y', '']\n", "")
    (tmp_path / ".deepspeed_env").write_text("A=1\nhunter2\n")
    assert "line 2" in (errors := launch(path)[2]) and "hunter2" not in errors


def test_a_module_or_a_program_runs_and_gets_its_local_rank_on_request(script, launch):
    script("import sys; print(sys.argv[1:])")
    assert launch("--no_local_rank", "--module", "train", "a")[1] == "['a']\n"
    assert launch("--pass-local-rank", "--module", "train", "a")[1] == "['--local_rank=0', 'a']\n"
    assert launch("--no_python", "echo", "$HOME")[1] == "$HOME\n"
    assert "has no module absent" in launch("-m", "absent")[2] and "no program" in launch("--no-python", "absent")[2]


def test_ranks_are_bound_to_their_share_of_the_cores(script, launch):
    shown = launch("-n", 2, "--bind_cores_to_rank", script("import os; print(*os.sched_getaffinity(0))"))[1]
    first, second = (set(map(int, line.split()[1:])) for line in shown.splitlines())
    assert first | second == os.sched_getaffinity(0) and (not first & second or len(share_cores(1)[0]) <= 2)


def test_cores_are_shared_by_package_with_their_siblings(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr("zerofit.launcher.resources._place_of", lambda cpu: (cpu % 2, cpu % 4))
    assert share_cores(2) == [{0, 2, 4, 6}, {1, 3, 5, 7}]
    assert share_cores(5) == [{0, 4}, {0, 4}, {2, 6}, {1, 5}, {3, 7}]


def test_restarts_run_out_and_keep_the_workers_exit_code(script, launch, tmp_path):
    path = script("import os; print(os.environ['TORCHELASTIC_RESTART_COUNT']); raise SystemExit(7)")
    code, _, errors = launch("--max-restarts", 2, "--enable_each_rank_log", "logs", path)
    assert code == 7 and "Restart 2 of 2" in errors and (tmp_path / "logs/rank0.log").read_text() == "0\n1\n2\n"


def test_a_traceback_that_the_script_survives_is_shown(script, launch):
    code, _, errors = launch(script("import traceback\ntry: 1 / 0\nexcept Exception: traceback.print_exc()"))
    assert code == 0 and "ZeroDivisionError" in errors


SAVES_SLOWLY = """
import os, signal, sys, time
def save(number, _):
    if os.environ["RANK"] == "0" and number == signal.SIGTERM:
        time.sleep(float(sys.argv[1]))
    print("saved on", signal.Signals(number).name)
    if number == signal.SIGTERM:
        sys.exit(143)
signal.signal(signal.SIGTERM, save), signal.signal(signal.SIGUSR1, save)
print("ready")
while True:
    time.sleep(0.05)
"""


@pytest.mark.parametrize(("to_agent", "needs", "gets", "saves"), [(True, 1, 60, 2), (False, 300, 1, 1)])
def test_signals_are_passed_on_with_time_to_save(script, to_agent, needs, gets, saves):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with start_launcher(
        "--save-timeout", str(gets), "--max-restarts=1", script(SAVES_SLOWLY), str(needs), **options
    ) as launcher:
        for expected, number in (("ready", signal.SIGUSR1), ("SIGUSR1", signal.SIGTERM)):
            assert all(expected in launcher.stdout.readline() for _ in range(2))
            (psutil.Process(launcher.pid).children()[0] if to_agent else launcher).send_signal(number)
        shown, errors = launcher.communicate(timeout=60)
    assert launcher.returncode == 143 and shown.count("saved on SIGTERM") == saves
    assert ("--save-timeout" in errors) == (saves == 1) and "Restart" not in errors


def test_a_stalled_job_shows_each_ranks_stack_and_goes_on(script, tmp_path):
    path = script("""
    import os, time, zerofit
    def stuck_here():
        while not os.path.exists("go"):
            time.sleep(0.05)
    stuck_here()
    """)
    with start_launcher("--stall-timeout=1", path, stderr=subprocess.PIPE, text=True) as launcher:
        lines = []
        while len({line[:3] for line in lines if "in stuck_here" in line}) < 2:
            lines.append(launcher.stderr.readline())
            assert lines[-1]
        (tmp_path / "go").touch()
    assert launcher.returncode == 0 and "No rank has made a step or printed for 1 s" in lines[0]


@pytest.mark.slow
def test_a_config_file_replaces_the_scripts_sections_and_a_step_is_a_sign_of_life(script, launch, tmp_path):
    (tmp_path / "best.json").write_text("{train_batch_size: 6, zero_optimization: {stage: 1}, bf16: {enabled: true}}")
    path = script("""
    import torch, zerofit
    from unittest import mock
    config = zerofit.Config(
        train_micro_batch_size_per_gpu=4,
        zero_optimization={"stage": 3, "offload_param": {"device": "cpu"}},
        fp16={"enabled": True},
        optimizer={"type": "SGD", "params": {"lr": 0.5}},
    )
    engine = zerofit.initialize(torch.nn.Linear(1, 1), config)
    with mock.patch("os.write") as write:
        engine.step()
    zero, rate = engine.config.zero_optimization, engine.optimizer.param_groups[0]["lr"]
    print(engine.train_batch_size(), zero.stage, engine.module.weight.dtype, rate, write.call_count)
    """)
    assert launch("--config", "best.json", path)[:2] == (0, "6 1 torch.bfloat16 0.5 1\n")


@pytest.mark.slow
def test_a_rank_that_raised_first_but_is_slow_to_exit_is_the_cause(script, launch):
    path = script("""
    import atexit, os, pathlib, time, zerofit
    if os.environ["RANK"] == "1":
        atexit.register(lambda: (pathlib.Path("raised").touch(), time.sleep(300)))
        raise ConnectionResetError("Connection reset by peer")
    while not os.path.exists("raised"):
        time.sleep(0.02)
    raise zerofit.RankError("Rank 1 is gone")
    """)
    code, _, errors = launch("-n", 2, path)
    assert code == 1 and "[1] Traceback" in errors and "Rank 1 on localhost raised" in errors and "[0]" not in errors
