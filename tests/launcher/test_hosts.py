"""Hostfiles and filters, as `--dry-run` shows them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from zerofit import ZerofitError
from zerofit.launcher.hosts import Host, read_hostfile, select

THREE = "b slots=2\na slots=3\nc slots=1\n"


@pytest.fixture
def hostfile(tmp_path):
    def write(content):
        (tmp_path / "hosts").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "hosts"

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hostfile_reads_as_its_writer_meant(hostfile, encoding):
    text = "one\tslots=4\r\n\r\n# spare\r\n  me@two.lan  slots = 2 # old\r\n10.0.0.3\r\nfd00::4 SLOTS=1"
    expected = [Host("one", 4), Host("two.lan", 2, "me"), Host("10.0.0.3"), Host("fd00::4", 1)]
    assert read_hostfile(hostfile(text.encode(encoding))) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\nb\nme@A slots=2", "line 3: A is already on line 1"),
        *(
            (f"a\nb slots={count}", f"line 2: slots is '{count}'")
            for count in ("0", "-1", "x", "1.5", "", "²", "99999")
        ),
        ("a 4", "line 1: 'a 4' cannot be read"),
        ("a slots=2 max_slots=4", "line 1: slots is '2 max_slots=4'"),
        *((name, "is not a host name") for name in ("-v", "-l@a", "me@-v", "a;b", "$(a)", "slots=2", "a[1-3]")),
        ("# nothing\n", "names no host"),
        ("", "names no host"),
    ],
)
def test_a_bad_hostfile_is_refused_with_the_line(hostfile, text, expected):
    with pytest.raises(ZerofitError) as caught:
        read_hostfile(path := hostfile(text))
    assert str(caught.value).startswith(str(path)) and expected in str(caught.value)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "b0 b1 a0 a1 a2 c0"),
        ("--include a:2,0@b", "b0 b1 a0 a2"),
        ("-e b:0@c:0", "b1 a0 a1 a2"),
        ("--exclude a --num_gpus 1", "b0 c0"),
        ("--num_nodes=2 --num-gpus=2", "b0 b1 a0 a1"),
        ("-i a@c -e a:1", "a0 a2 c0"),
        ("--num_accelerators 1 --force_multi --log_level info -q", "b0 a0 c0"),
    ],
)
def test_filters_choose_slots_in_the_hostfiles_order(launch, hostfile, flags, expected):
    code, shown, _ = launch("-H", hostfile(THREE), *flags.split(), "--dry-run", "train.py")
    rows = [line.split() for line in shown.split("\n\n")[0].splitlines()[1:]]
    assert code == 0 and [row[1] + row[2] for row in rows] == expected.split()
    assert [int(row[0]) for row in rows] == list(range(len(rows)))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--include d", "unknown host 'd'. The hosts are b, a, c"),
        ("--exclude a@d:0", "unknown host 'd'"),
        ("--include a:3", "a has 3 slots, numbered from 0, so there is no slot 3"),
        ("--exclude c:1", "no slot 1"),
        ("--include a:0-2", "the slots '0-2'"),
        ("--include a:0@a:1", "names a twice"),
        ("--exclude a@b@c:0", "leave no slot"),
        ("--num-nodes 4", "--num-nodes is 4"),
        ("-n 2", "c  has 1 slot"),
        ("-H absent", "absent: cannot be read"),
        ("--launcher openmpi", "Use ssh or slurm"),
        ("--no-ssh", "go together"),
        ("--no-ssh --node-rank 3", "numbered 0 to 2"),
        ("--no-ssh --node-rank 0 --max-restarts 1", "auto_resume"),
        ("--env 1=2", "KEY=VALUE"),
        ("--env NOT_SET_ANYWHERE", "not set here"),
        ("--config absent.json", "absent.json: cannot be read"),
    ],
)
def test_a_bad_flag_is_refused_by_name(launch, hostfile, flags, expected):
    code, _, errors = launch("-H", hostfile(THREE), *flags.split(), "--dry-run", "train.py")
    assert code == 1 and expected in errors


def test_deepspeeds_other_flags_are_named_as_unused_or_refused(launch):
    code, _, errors = launch("--no_ssh_check", "--dry-run", __file__)
    assert code == 0 and "--no_ssh_check is not needed" in errors
    code, _, errors = launch("--venv_script", "activate", "--dry-run", __file__)
    assert code == 2 and "--venv_script is not offered. Activate" in errors


def test_more_processes_than_gpus_is_refused_with_the_way_to_the_cpu():
    with pytest.raises(ZerofitError, match=r"has 1 GPU.*CUDA_VISIBLE_DEVICES= to run on the CPU"):
        Host("a", wanted=2).chosen_slots(gpus=1)


def test_a_dry_run_shows_commands_but_no_secret(launch, hostfile):
    flags = "--ssh_port", 2200, "--env", "TOKEN=hunter2", "--pass-local-rank", "--dry-run"
    shown = launch("-H", hostfile("me@far slots=1"), *flags, "train.py", "a b")[1]
    assert "train.py --local_rank=0 'a b'" in shown and "TOKEN" in shown and "hunter2" not in shown
    assert "ssh -p 2200" in shown and "-- me@far" in shown and "train.py" not in shown.splitlines()[-1]


slots = st.frozensets(st.integers(0, 7), min_size=1)


@given(st.dictionaries(st.sampled_from("abc"), slots, min_size=1))
def test_including_some_slots_is_excluding_the_others(chosen):
    def placed(include, exclude):
        hosts = select([Host(name, 8) for name in "abc"], include, exclude, None, None)
        return {host.name: set(host.chosen_slots(8)) for host in hosts}

    def text(by_host):
        return "@".join(f"{name}:{','.join(map(str, some))}" for name, some in by_host.items() if some)

    others = {name: set(range(8)) - chosen.get(name, set()) for name in "abc"}
    assert placed(text(chosen), None) == placed(None, text(others)) == chosen


def test_a_clusters_settings_travel_and_a_hosts_own_do_not(launch, script, monkeypatch):
    settings = {"UCX_TLS", "MV2_USE_CUDA", "MLFLOW_RUN_ID", "FI_PROVIDER", "PYTORCH_CUDA_ALLOC_CONF"}
    own = {"CUDA_HOME", "FILE", "TORCHELASTIC_RESTART_COUNT", "HF_TOKEN"}
    for name in settings | own:
        monkeypatch.setenv(name, "1")
    shown = launch("--dry-run", "-n", 1, script(""))[1]
    assert set(shown.partition("Variables: ")[2].splitlines()[0].split(", ")) & (settings | own) == settings
