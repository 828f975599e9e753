"""The boards that the operator has named with `NORMCHECK_BOARD_<NAME>`, and the ssh command that reaches one."""

import math
import os
import re
import shlex
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from normcheck.errors import InputError, suggest

_PREFIX = "NORMCHECK_BOARD_"
_FORM = "ssh://[USER@]HOST[:PORT][/PYTHON][?KEY=VALUE&...]"
_KEYS = ("cache", "cache_mb", "patience")
# These win over the user's configuration. Nobody is there to answer a question, and a model that exploits its runtime
# must find no way back to the host. A connection that others shared would end with this one.
_OPTIONS = (
    "BatchMode=yes",
    "StrictHostKeyChecking=yes",
    "NoHostAuthenticationForLocalhost=no",
    "ForwardAgent=no",
    "ForwardX11=no",
    "ClearAllForwardings=yes",
    "ControlMaster=no",
    "RemoteCommand=none",
)


@dataclass(frozen=True)
class Board:
    name: str
    host: str
    user: str | None = None
    port: int | None = None
    # A command on the board's PATH, or a path, which may start with `~/`.
    python: str = "python3"
    cache: str | None = None
    cache_mb: int = 2048
    # The seconds of silence after which each side gives the other up.
    patience: float = 20

    def command(self, *arguments: str) -> list[str]:
        """The command that runs the board's Python. The board's shell gets each argument as one word."""
        command = ["ssh", "-T", "-o", f"ConnectTimeout={math.ceil(self.patience)}"]
        command += [word for option in _OPTIONS for word in ("-o", option)]
        for flag, value in (("-F", _ssh_config()), ("-l", self.user), ("-p", self.port)):
            command += [flag, str(value)] if value else []
        home = "~/" * self.python.startswith("~/")  # the shell expands it only outside quotes
        return [*command, "--", self.host, f"exec {home}{shlex.join([self.python.removeprefix(home), *arguments])}"]


def board_names() -> list[str]:
    return sorted(
        key.removeprefix(_PREFIX).lower() for key, url in os.environ.items() if key.startswith(_PREFIX) and url
    )


def board_named(name: str) -> Board:
    variable = _PREFIX + name.upper()
    url = next((value for key, value in os.environ.items() if key.upper() == variable), "").strip()
    if not url:
        raise InputError(f"no board {name!r}: set {variable} to ssh://USER@HOST; {suggest(name, board_names())}")
    if not re.fullmatch(r"[a-z0-9]\w{0,63}", name, re.ASCII):
        raise InputError(f"{variable}: a board's name is up to 64 letters, digits and underscores.")
    if url.lower().startswith("adb:"):
        raise InputError(f"{variable}: adb is not supported. A board needs ssh and Python, and is named as {_FORM}.")
    try:
        board = _parse(name, url)
    except ValueError as error:  # without the value, which may hold a password
        raise InputError(f"{variable} must be {_FORM}: {error}.") from None
    if not shutil.which("ssh"):
        raise InputError(f"the board {name!r} needs OpenSSH's client, and no `ssh` is on the PATH.")
    if (config := _ssh_config()) and not config.is_file():
        raise InputError(f"NORMCHECK_SSH_CONFIG must be a configuration file for ssh, and {config} is no file.")
    return board


def _ssh_config() -> Path | None:
    value = os.environ.get("NORMCHECK_SSH_CONFIG")
    return Path(value).expanduser().absolute() if value else _config_under_home()


def _config_under_home() -> Path | None:
    """The user's own configuration under HOME, if ssh would find none.

    ssh takes the home from the account and ignores HOME, which containers and CI runners often set to another folder.
    """
    if sys.platform == "win32" or not (home := os.environ.get("HOME")):
        return None
    import pwd

    config = Path(home, ".ssh/config").absolute()
    with suppress(KeyError, OSError):
        if Path(pwd.getpwuid(os.getuid()).pw_dir, ".ssh/config").exists():
            return None
    with suppress(OSError):
        # It can name commands, and ssh does not check a file that it is told of.
        status = config.stat()
        return config if status.st_uid == os.getuid() and not status.st_mode & 0o022 else None
    return None


def _parse(name: str, url: str) -> Board:
    parts = urlsplit(url, allow_fragments=False)
    if parts.scheme != "ssh":
        raise ValueError("it does not start with ssh://")
    if parts.password is not None:
        raise ValueError("it has a password, and only keys are used")
    # Not `hostname`, which is in lower case, while ssh's configuration tells `Pi` from `pi`.
    place = re.fullmatch(r"(?:(\w[\w.-]*)|\[([\w:.%]+)\])(?::([0-9]{1,5}))?", parts.netloc.rpartition("@")[2], re.ASCII)
    if not place or not 0 < int(place[3] or 22) < 2**16:
        raise ValueError("its host or its port is not valid")
    user, python = unquote(parts.username or ""), unquote(parts.path)
    if user and not re.fullmatch(r"\w[\w.@+\\-]*\$?", user):
        raise ValueError("its user is not valid")
    settings = dict(parse_qsl(parts.query.replace("+", "%2B"), keep_blank_values=True))
    for key in settings.keys() - _KEYS:
        raise ValueError(f"unknown key {key!r}; {suggest(key, _KEYS)}")
    if not (python + settings.get("cache", "")).isprintable():
        raise ValueError("a path in it is not printable")
    return Board(
        name,
        host=place[1] or place[2],
        user=user or None,
        port=int(place[3]) if place[3] else None,
        python=re.sub("^/~/", "~/", python) if python.strip("/") else Board.python,
        cache=settings.get("cache"),
        cache_mb=_number(settings, "cache_mb", Board.cache_mb, least=0),
        patience=_number(settings, "patience", int(Board.patience), least=2),
    )


def _number(settings: dict[str, str], key: str, default: int, least: int) -> int:
    value = settings.get(key, str(default))
    if not re.fullmatch("[0-9]{1,9}", value) or int(value) < least:
        raise ValueError(f"{key} is a whole number of at least {least}, not {value!r}")
    return int(value)
