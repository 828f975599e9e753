"""The command and the variables with which a target's child starts."""

import os
import sys
from pathlib import Path
from typing import Literal, NamedTuple

from normcheck.sandbox.installed import python_of
from normcheck.sandbox.variables import without_secrets
from normcheck.schema.targets import Target

_ALWAYS = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "PYTHONUNBUFFERED": "1"}


class Launch(NamedTuple):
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
        """Equal for targets that start the same child."""
        return repr((self.target.runtime, self.command(), self.variables()))

    def variables(self) -> dict[str, str]:
        target = self.target
        withheld = ("PYTHONPATH", "PYTHONHOME") if "env" in target.keys else ()
        inherited = {key: value for key, value in without_secrets(os.environ).items() if key not in withheld}
        return inherited | target.adapter.environment(target.device, target.precision) | _ALWAYS
