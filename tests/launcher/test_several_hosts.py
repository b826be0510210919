"""Jobs over real ssh, between network namespaces."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from tests.autotuning.conftest import recorded_trials
from tests.autotuning.test_tuning import FOLLOWS, SETUP, START
from tests.launcher.test_launch import LINGER_WITH_A_CHILD, ODD_WORDS, SHOW_WEIGHT, TRAIN
from tests.support.hosts import ADDRESSES, OTHER_PORT, Hosts, wait_until, why_not_here
from tests.support.parity import assert_same_bits, assert_same_weights
from tests.support.sampling import slow

pytestmark = pytest.mark.skipif(bool(why_not_here()), reason=why_not_here() or "")


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with contextlib.ExitStack() as exits:
        yield Hosts(tmp_path_factory.mktemp("ssh"), exits)


@pytest.fixture
def hosts(network, script, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CPP_LOG_LEVEL", "ERROR")  # it warns that these addresses have no names
    (tmp_path / "hosts").write_text("alpha slots=2\nroot@beta slots=1\n")
    yield network
    network.end_jobs()


def run(command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


MODEL = """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.Tanh()) for _ in range(3)))
data = torch.randn(36, 5)
"""
RESUMABLE = """
import os, sys, zerofit
config = {
    "train_batch_size": 6,
    "zero_optimization": {"stage": 3},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-4, "weight_decay": 0}},
    "checkpoint": {"dir": sys.argv[1], "every_steps": 2},
}
engine = zerofit.initialize(model, config)
print("begins after step", first_step := engine.global_steps)
for x in engine.dataloader(data, shuffle=False):
    engine.backward(engine(x).square().mean())
    if (sys.argv[1], engine.rank, engine.global_steps, first_step) == ("killed", 2, 3, 0):
        os.kill(os.getpid(), 9)
    engine.step()
torch.save(engine.full_state_dict(), f"{sys.argv[1]}{engine.rank}.pt")
"""


@pytest.mark.slow
def test_two_hosts_match_plain_pytorch_and_a_restart_after_a_kill_changes_no_bit(hosts, script):
    path, plain = script(MODEL, RESUMABLE), {}
    exec(MODEL, plain)
    optimizer = torch.optim.AdamW(plain["model"].parameters(), lr=0.01, eps=1e-4, weight_decay=0)
    for x in plain["data"].split(6):
        plain["model"](x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(plain["model"].parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    calm = run(hosts.launch("-H", "hosts", path, "calm"))
    assert (calm.returncode, calm.stderr) == (0, "")
    assert_same_weights(torch.load("calm2.pt"), dict(plain["model"].state_dict()))

    killed = run(hosts.launch("-H", "hosts", "--max-restarts", 1, path, "killed"))
    assert killed.returncode == 0 and "[2] begins after step 2" in killed.stdout, killed.stderr
    assert "Rank 2 on beta was ended by signal 9" in killed.stderr and "Traceback" not in killed.stderr
    assert_same_bits(torch.load("killed0.pt"), torch.load("calm0.pt"))


def test_arguments_and_variables_arrive_as_data_and_show_in_no_command_line(hosts, script, tmp_path):
    (tmp_path / ".deepspeed_env").write_text("FROM_FILE='hunter2 (a) $b'\n")
    path = script("""
    import json, os, psutil, socket, sys
    assert not any("hunter2" in " ".join(p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"]))
    print(json.dumps([sys.argv[1:], dict(os.environ), psutil.net_if_addrs()["wire"][0].address]))
    """)
    odd = {"NCCL_ODD": "$(a) 'b'\n\"", "SECRET": "hunter2", "NCCL_EMPTY": "", "STAYS_HERE": "1"}
    ran = run(hosts.launch("-H", "hosts", "--env", "SECRET", path, *ODD_WORDS), env=os.environ | odd)
    assert (ran.returncode, ran.stderr) == (0, "")
    names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_SIZE LOCAL_WORLD_SIZE CROSS_RANK GROUP_RANK CROSS_SIZE".split()
    expected = [("03022002", "alpha"), ("13122002", "alpha"), ("23011112", "beta")]
    for line, (place, host) in zip(sorted(ran.stdout.splitlines()), expected, strict=True):
        arguments, variables, address = json.loads(line[4:])
        assert ("".join(variables[name] for name in names), address) == (place, ADDRESSES[host])
        assert arguments == ODD_WORDS and variables["FROM_FILE"] == "hunter2 (a) $b"
        assert {name: variables.get(name) for name in odd} == odd | {"STAYS_HERE": None}
        assert variables["MASTER_ADDR"] == ADDRESSES["alpha"]


def is_agent(pid):
    with contextlib.suppress(psutil.Error):
        return "zerofit.launcher.agent" in psutil.Process(pid).cmdline()


@contextlib.contextmanager
def lingering(hosts, script, tmp_path, *flags):
    """Its workers ignore SIGTERM, have children, and print enough to fill every buffer behind a cut link."""
    path = script(LINGER_WITH_A_CHILD, "while True: print('x' * 50000); time.sleep(0.01)")
    command = hosts.launch("-H", "hosts", *flags, path)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            wait_until(lambda: len(list(tmp_path.glob("pids*"))) == 3)
            yield launcher
        finally:
            launcher.kill()


@pytest.mark.parametrize("victim", [*slow("worker", "agent", "ssh"), "launcher"])
def test_a_kill_leaves_no_process_on_any_host_after_ten_seconds(hosts, script, tmp_path, victim):
    with lingering(hosts, script, tmp_path) as launcher:
        pids = {
            "worker": int((tmp_path / "pids2").read_text().split()[0]),
            "agent": next(filter(is_agent, hosts.processes("beta"))),
            "ssh": next(
                child.pid for child in psutil.Process(launcher.pid).children() if "root@beta" in child.cmdline()
            ),
            "launcher": launcher.pid,
        }
        os.kill(pids[victim], signal.SIGKILL)
        wait_until(lambda: not any(map(hosts.processes, ADDRESSES)), 10)
        assert launcher.wait() and (victim == "launcher" or "beta" in launcher.stderr.read().splitlines()[-1])


@pytest.mark.slow
def test_a_cut_link_ends_the_job_on_both_sides(hosts, script, tmp_path):
    with lingering(hosts, script, tmp_path, "--host-timeout", 4) as launcher, hosts.cut_off("beta"):
        cut = time.monotonic()
        assert launcher.wait(60) == 1 and "beta has not answered for 4 s" in launcher.stderr.read()
        left = (pid for name in ADDRESSES for pid in hosts.processes(name))
        assert [name for pid in left if (name := psutil.Process(pid).name()) != "sshd"] == []
        assert time.monotonic() - cut < 4 + 10


def test_every_problem_is_reported_in_one_table(hosts, script, tmp_path):
    (tmp_path / "hosts").write_text("alpha slots=3\nkeyless\nstranger\nclosed\n")
    (other := tmp_path / "other/torch-1.0.dist-info").mkdir(parents=True)
    (other / "METADATA").write_text("Name: torch\nVersion: 1.0\n")
    variables = "--env", f"PYTHONPATH={other.parent}", "--env", "CUDA_VISIBLE_DEVICES=0,1"
    ran = run(hosts.launch("-H", "hosts", *variables, "absent.py"))
    expected = [
        ("alpha", "has no file absent.py"),
        ("alpha", "has torch 1.0"),
        ("alpha", "needs 3 GPUs"),
        ("keyless", "cannot type a password"),
        ("stranger", "Host key verification failed"),
        ("closed", "Connection refused"),
    ]
    assert ran.returncode == 1
    for line, (host, problem) in zip(ran.stderr.splitlines()[1:], expected, strict=True):
        assert line.split()[0] == host and problem in line


def test_the_launchers_own_host_needs_no_ssh_and_can_be_the_first(hosts, script, tmp_path):
    (tmp_path / "hosts").write_text("localhost\nalpha\n")  # head has no sshd
    ran = run(hosts.launch("-H", "hosts", "--ssh_port", OTHER_PORT, script(TRAIN, SHOW_WEIGHT)))
    assert sorted(ran.stdout.splitlines()) == ["[0] weight -3.0", "[1] weight -3.0"], ran.stderr


def test_a_meeting_point_that_a_host_cannot_reach_is_named(hosts, script):
    ran = run(hosts.launch("-H", "hosts", "--master_addr", "127.0.0.2", script("")))
    assert ran.returncode == 1 and "beta cannot reach the first host at 127.0.0.2" in ran.stderr


@pytest.mark.slow
def test_without_ssh_each_host_runs_its_own_launcher(hosts, script):
    flags = "--no_ssh", "--num_nodes", 2, "--master_addr", ADDRESSES["alpha"]
    path = script(TRAIN, SHOW_WEIGHT)
    commands = [hosts.launch(*flags, "--node_rank", node, path, on=name) for node, name in ((1, "beta"), (0, "alpha"))]
    launchers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    assert [each.communicate(timeout=200)[0] for each in launchers] == ["[1] weight -3.0\n", "[0] weight -3.0\n"]


def test_slurm_gives_the_hosts_and_starts_the_agents(hosts, script, tmp_path):
    """With stand-ins for scontrol and srun."""
    places = {ADDRESSES[name]: hosts.on(name) for name in ("beta", "alpha")}
    programs = {
        "scontrol": f"assert sys.argv[-1] == 'gpu[1-2]'; print(*{places}, sep='\\n')",
        "srun": "[host] = (word[11:] for word in sys.argv if word.startswith('--nodelist='))\n"
        f"os.execvp('ip', {places}[host] + sys.argv[sys.argv.index(sys.executable):])",
    }
    for name, code in programs.items():
        (tmp_path / name).write_text(f"#!{sys.executable}\nimport os, sys\n{code}\n")
        (tmp_path / name).chmod(0o755)
    path = script("import os, psutil; print(psutil.net_if_addrs()['wire'][0].address, os.environ['MASTER_ADDR'])")
    allocation = {"SLURM_JOB_NODELIST": "gpu[1-2]", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    ran = run(hosts.on("head", sys.executable, "-m", "zerofit", "launch", path), env=os.environ | allocation)
    assert sorted(ran.stdout.splitlines()) == ["[0] 10.99.0.3 10.99.0.3", "[1] 10.99.0.2 10.99.0.3"], ran.stderr


@pytest.mark.slow
def test_autotuner_launches_its_trials_on_the_hostfile(hosts, script, tmp_path):
    path = script(SETUP, "config['train_batch_size'], tuning['tuner_num_trials'] = 6, 1", START, FOLLOWS)
    command = ["autotune" if word == "launch" else word for word in hosts.launch("-H", "hosts", path)]
    ran = run(command)
    assert ran.returncode == 0 and "--hostfile=hosts" in ran.stdout, ran.stderr
    (findings,) = (trial["findings"] for trial in recorded_trials())
    assert findings["survey"]["ranks"] == 3 and findings["calibration"]["rates"]["seconds"]["collectives"] > 0
    assert not any(footprint["shares_memory"] for _, footprint in findings["survey"]["footprints"])
