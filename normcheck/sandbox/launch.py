"""The command and the variables with which a target's child starts."""

import os
import re
import sys
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from normcheck.sandbox.host import python_of
from normcheck.schema.targets import Target

ALWAYS = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "PYTHONUNBUFFERED": "1"}
_SETTING = re.compile(r"(NORMCHECK|CELERY|AWS|REDIS|REDISCLI|POSTGRES|DATABASE|S3)_|PG[A-Z]+$", re.IGNORECASE)
_SECRET = re.compile(
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|(TOKEN|APIKEY|(?<![A-Z])(KEY|AUTH|JWT|PASS|PAT|DSN))S?(?![A-Z])", re.IGNORECASE
)
_URL_WITH_LOGIN = re.compile(r"://[^/\s]*@")


class Launch(NamedTuple):
    """How a target's child is started on this machine."""

    target: Target

    def command(self, role: Literal["child", "fork"] = "child") -> list[str]:
        env = self.target.keys.get("env")
        packages = dict.fromkeys(("normcheck", self.target.adapter.__module__.partition(".")[0]))
        files = (f"{name}={file}" for name in packages if (file := sys.modules[name].__file__))
        boot = Path(__file__).with_name("boot.py")
        return [
            str(python_of(env)) if env else sys.executable,
            str(boot),
            role,
            str(os.getpid()),
            self.target.address,
            *files,
        ]

    def key(self) -> str:
        """A text that is equal for all targets that start the same child."""
        return repr((self.target.runtime, self.target.board, self.command(), self.variables()))

    def variables(self) -> dict[str, str]:
        target = self.target
        withheld = ("PYTHONPATH", "PYTHONHOME") if "env" in target.keys else ()
        inherited = {key: value for key, value in without_secrets(os.environ).items() if key not in withheld}
        return inherited | target.adapter.environment(target.device, target.precision) | ALWAYS


def without_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables that a child may inherit. Runtimes and drivers read too many to list those instead."""
    return {name: value for name, value in variables.items() if not _is_secret(name, value)}


@lru_cache(maxsize=1024)
def _is_secret(name: str, value: str) -> bool:
    return bool(_SETTING.match(name) or _SECRET.search(name) or _URL_WITH_LOGIN.search(value))
