"""Hosts for the launcher's tests: network namespaces on a bridge of their own, each with a real sshd."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

ADDRESSES = {"head": "10.99.0.1", "alpha": "10.99.0.2", "beta": "10.99.0.3"}
OTHER_PORT = 2222
SSHD = "/usr/sbin/sshd"


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def why_not_here():
    if os.geteuid():
        return "making network namespaces needs root"
    if not (shutil.which("ip") and shutil.which("ssh") and Path(SSHD).exists()):
        return "needs Debian's iproute2 and openssh-server"
    return None


def _run(*words):
    return subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True).stdout


class Hosts:
    """The launcher runs on `head`. Only its ssh config knows the names of the others."""

    def __init__(self, folder, exits):
        self._folder, self._servers = folder, {}
        for name in ADDRESSES:
            _run("ip", "netns", "add", self._namespace(name))
            exits.callback(self._remove, name)
            self._ip(name, "link set lo up")
        self._ip("head", "link add wire type bridge")
        for name in ("alpha", "beta"):
            self._ip("head", f"link add {name} master wire up type veth peer name wire netns {self._namespace(name)}")
        for name, address in ADDRESSES.items():
            self._ip(name, f"address add {address}/24 dev wire")
            self._ip(name, "link set wire up")
        self._write_ssh_files()
        Path("/run/sshd").mkdir(exist_ok=True)
        for name in ("alpha", "beta"):
            command = self.on(name, SSHD, "-D", "-f", folder / "sshd_config", "-E", folder / f"{name}.log")
            self._servers[name] = subprocess.Popen(command)
        for name in self._servers:
            wait_until(lambda name=name: f":{OTHER_PORT}" in _run(*self.on(name, "ss", "-ltn")))

    def _write_ssh_files(self):
        folder = self._folder
        for key in ("host_key", "user_key"):
            _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
        (folder / "known_hosts").write_text(f"known {(folder / 'host_key.pub').read_text()}")
        (folder / "banner").write_text("Welcome to the cluster.\n")
        (folder / ".bashrc").write_text("printf 'A chatty login shell\\nwith no last line end'\n")
        (folder / "sshd_config").write_text(
            f"Port 22\nPort {OTHER_PORT}\nHostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\n"
            f"StrictModes no\nUsePAM no\nPidFile none\nBanner {folder}/banner\n"
            f"SetEnv HOME={folder} CUDA_VISIBLE_DEVICES=\n"
        )
        (folder / "ssh_config").write_text(
            f"Host alpha keyless stranger\n HostName {ADDRESSES['alpha']}\n"
            f"Host beta\n HostName {ADDRESSES['beta']}\n Port {OTHER_PORT}\n"
            f"Host closed\n HostName {ADDRESSES['beta']}\n Port 1\n"
            "Host keyless\n PubkeyAuthentication no\nHost stranger\n HostKeyAlias stranger\n"
            f"Host *\n IdentityFile {folder}/user_key\n IdentityAgent none\n HostKeyAlias known\n"
            f" UserKnownHostsFile {folder}/known_hosts\n GlobalKnownHostsFile none\n"
        )

    def _namespace(self, name):
        return f"zerofit-test-{os.getpid()}-{name}"

    def _ip(self, name, words):
        _run("ip", "-n", self._namespace(name), *words.split())

    def on(self, name, *command):
        return ["ip", "netns", "exec", self._namespace(name), *map(str, command)]

    def launch(self, *arguments, on="head"):
        ssh = f"--launcher-args=-F {self._folder / 'ssh_config'}"
        return self.on(on, sys.executable, "-m", "zerofit", "launch", ssh, *arguments)

    def processes(self, name):
        """All but the listening sshd. Whatever is in the namespace, the test has started."""
        server = self._servers.get(name)
        return set(map(int, _run("ip", "netns", "pids", self._namespace(name)).split())) - {server and server.pid}

    def end_jobs(self):
        for pid in (pid for name in ADDRESSES for pid in self.processes(name)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    @contextlib.contextmanager
    def cut_off(self, name):
        self._ip("head", f"link set {name} nomaster")
        try:
            yield
        finally:
            self._ip("head", f"link set {name} master wire")

    def _remove(self, name):
        if server := self._servers.pop(name, None):
            server.kill()
            server.wait()
        _run("ip", "netns", "delete", self._namespace(name))
