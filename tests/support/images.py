"""The Dockerfile's images without a container engine: its COPY and pip steps, replayed into virtual environments."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass, field
from importlib.util import cache_from_source
from pathlib import Path

from support.servers import program

ROOT = Path(__file__).parents[2]


@dataclass
class Image:
    environment: dict
    entrypoint: list
    command: list
    user: str
    programs: Path | None = None


def steps(target):
    """The instructions of a stage, after those of the stages that it starts from."""
    text = re.sub(r"^#.*\n|\\\n", "", (ROOT / "Dockerfile").read_text(), flags=re.MULTILINE)
    stages = {}
    for parent, name, body in re.findall(r"^FROM (\S+) AS (\S+)\n((?:(?!FROM).*\n)*)", text, re.MULTILINE):
        stages[name] = stages.get(parent, []) + [line.split(" ", 1) for line in body.splitlines() if line]
    return stages[target]


def describe(target):
    last = dict(steps(target))
    pairs = (pair.split("=", 1) for word, rest in steps(target) if word == "ENV" for pair in rest.split())
    environment = {name: value for name, value in pairs if name != "PATH"}
    return Image(environment, json.loads(last["ENTRYPOINT"]), json.loads(last["CMD"]), last.get("USER", "root"))


@dataclass
class Builder:
    folder: Path
    built: dict = field(default_factory=dict)

    def image(self, target):
        if target not in self.built:
            self.install(target)
            borrow_bytecode(self.folder / target)
            self.built[target] = describe(target)
            self.built[target].programs = self.folder / target / "bin"
        return self.built[target]

    def install(self, target, *flags):
        """Returns what uv said. It stands in for pip, which would download everything again for each image."""
        wheels = self._wheels()
        assert ["COPY", "--from=wheel /wheel /wheel"] in steps(target)
        self._uv(f"venv --python '{sys.executable}' {target}")
        install = f"pip install --python {target} {' '.join(flags)} "
        return "".join(
            self._uv(install + rest.removeprefix("pip install --no-cache-dir ").replace("/wheel/", f"{wheels}/"))
            for word, rest in steps(target)
            if word == "RUN" and rest.startswith("pip ")
        )

    def _wheels(self):
        source, wheels = self.folder / "src", self.folder / "wheel"
        if not wheels.exists():
            source.mkdir()
            for word, rest in steps("wheel"):
                if word == "COPY":
                    _copy(*rest.split(), into=source)
            self._uv(f"build --wheel --out-dir {wheels} {source}")
            shutil.rmtree(source)
        return wheels

    def _uv(self, arguments):
        command = f"'{os.environ.get('UV') or program('uv')}' {arguments}"
        environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "VIRTUAL_ENV")}
        done = subprocess.run(command, shell=True, cwd=self.folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr


def borrow_bytecode(environment):
    """Compiling every library again takes longer than the tests. Python ignores what does not match its source."""
    [packages], ours = environment.glob("lib/*/site-packages"), Path(sysconfig.get_path("purelib"))
    for source in packages.rglob("*.py"):
        compiled = Path(cache_from_source(ours / source.relative_to(packages)))
        if compiled.exists():
            (source.parent / "__pycache__").mkdir(exist_ok=True)
            (source.parent / "__pycache__" / compiled.name).symlink_to(compiled)


def _copy(*paths, into):
    *sources, destination = paths
    for name in sources:
        assert f"!{name}" in (ROOT / ".dockerignore").read_text().splitlines()
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, into / destination, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, into / destination)
