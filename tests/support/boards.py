"""A real sshd on loopback, with its own keys, and Pythons behind it that have only numpy and ONNX Runtime."""

import getpass
import os
import shlex
import shutil
import signal
import socket
import subprocess
import venv
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from support.running import eventually
from support.servers import Process, free_port

# What Linux shows of a Raspberry Pi 5's core. ONNX Runtime crashes under qemu if it reads an x86 one's.
_ARM_CORE = """processor\t: {}
BogoMIPS\t: 108.00
Features\t: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0b
CPU revision\t: 1

"""
TEMPERATURE, CLOCK = 61.5, 2400


def _tools():
    folder = os.environ.get("NORMCHECK_TEST_BOARD")
    if not (folder and shutil.which("ssh")):
        pytest.skip("it needs ssh, and NORMCHECK_TEST_BOARD as .ci/boards.sh sets it")
    return Path(folder)


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def arm_python(folder):
    """A script that runs an aarch64 Python under qemu, on a root that has an Arm board's /proc and sensors."""
    tools, root = _tools(), folder / "root"
    files = {
        "proc/cpuinfo": "".join(map(_ARM_CORE.format, range(os.cpu_count()))),
        "sys/class/thermal/thermal_zone0/temp": "40000\n",
        "sys/class/thermal/thermal_zone1/temp": f"{TEMPERATURE * 1000:.0f}\n",
        "sys/devices/system/cpu/cpufreq/policy0/scaling_cur_freq": f"{CLOCK * 1000}\n",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "lib").symlink_to(tools / "debian/usr/aarch64-linux-gnu/lib")
    qemu = [
        tools / "debian/usr/bin/qemu-aarch64-static",
        "-cpu",
        "cortex-a76",
        "-L",
        root,
        tools / "python/bin/python3",
    ]
    return script(folder / "arm-python", f'exec {shlex.join(map(str, qemu))} "$@"')


class Sshd:
    """`python3` there is this machine's Python, without normcheck or any package but numpy and the runtime."""

    def __init__(self, folder):
        self._debian, self.folder, self.port = _tools() / "debian", folder, free_port()
        self.home = folder / "home"
        self.cache = self.home / ".cache/normcheck-board"
        venv.create(self.home / "venv", symlinks=True)
        [packages] = self.home.glob("venv/lib/python*/site-packages")
        for name in ("numpy", "onnxruntime"):
            (packages / name).symlink_to(Path(find_spec(name).origin).parent)
        for key in ("host", "user"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        (folder / "known_hosts").write_text(f"[127.0.0.1]:{self.port} {(folder / 'host.pub').read_text()}")
        self.config = folder / "ssh_config"
        self.config.write_text(
            f"Host Bench\n HostName 127.0.0.1\n Port {self.port}\n"
            f"Host *\n IdentityFile {folder}/user\n IdentitiesOnly yes\n IdentityAgent none\n"
            # The default one takes ten times as long.
            " KexAlgorithms curve25519-sha256\n"
            f" UserKnownHostsFile {folder}/known_hosts\n GlobalKnownHostsFile /dev/null\n"
        )
        variables = {
            "HOME": self.home,
            "PATH": f"{self.home}/venv/bin:/usr/bin:/bin",
            "OPENBLAS_NUM_THREADS": 1,
            "FAULTY_PID_DIR": os.environ["FAULTY_PID_DIR"],
            "FAULTY_DEVICE": folder / "device",
        }
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
            "PidFile none\nStrictModes no\nPermitUserRC no\nAuthenticationMethods publickey\n"
            f"SetEnv {' '.join(f'{name}={value}' for name, value in variables.items())}\n"
        )
        self.url = f"ssh://{getpass.getuser()}@127.0.0.1:{self.port}"
        self._server = None

    def settings(self, **boards):
        """The variables that name boards, each given by what follows the port in its address."""
        urls = {f"NORMCHECK_BOARD_{name.upper()}": self.url + rest for name, rest in boards.items()}
        return urls | {"NORMCHECK_SSH_CONFIG": str(self.config)}

    def switch_on(self):
        if self._server and self._server.popen.poll() is None:
            return
        libraries = os.pathsep.join(map(str, self._debian.glob("usr/lib/*-linux-gnu")))
        command = [self._debian / "usr/sbin/sshd", "-D", "-e", "-f", self.folder / "sshd_config"]
        self._server = Process(command, self.folder / "sshd.log", env={"LD_LIBRARY_PATH": libraries})
        self._server.until(self._listens)

    def _listens(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def processes(self):
        """All that runs on the board for its connections, each process before its children."""
        return psutil.Process(self._server.popen.pid).children(recursive=True)

    def switch_off(self, number=signal.SIGKILL):
        if self._server.popen.poll() is None:
            signal_all(reversed(self.processes()), number)
            self._server.stop()


def signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def all_end(processes):
    def has_ended(process):
        with suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    return eventually(lambda: all(map(has_ended, processes)), 30)


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    server = Sshd(tmp_path_factory.mktemp("sshd"))
    server.switch_on()
    yield server
    server.switch_off()


@pytest.fixture
def board(sshd, monkeypatch):
    """The board `pi`, switched on. `board.name(pi=...)` names it anew, or others."""

    def name(**boards):
        for variable, value in sshd.settings(**boards).items():
            monkeypatch.setenv(variable, value)

    sshd.switch_on()
    sshd.name = name
    name(pi="")
    return sshd
