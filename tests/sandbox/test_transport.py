"""The transport as the only way between parent and child."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from normcheck.engine.run import run_targets
from normcheck.sandbox.local import LocalTransport
from normcheck.sandbox.supervision import Child, Supervision
from normcheck.schema.targets import Target
from support import models
from support.running import plan_of


class Apart:
    """A child that shares no folder with its parent, as on a board: each file must be copied."""

    def __init__(self, process, folder):
        self._process, self._theirs, self.folder = process, process.folder, folder

    def __getattr__(self, name):
        return getattr(self._process, name)

    def send(self, file, beside=()):
        place = Path(tempfile.mkdtemp(prefix="sent-", dir=self._theirs))
        for name in (file.name, *beside):
            (place / name).parent.mkdir(exist_ok=True)
            shutil.copy(file.parent / name, place / name)
        return str(place / file.name)

    def push(self, name):
        if (self.folder / name).exists():
            shutil.copytree(self.folder / name, self._theirs / name, dirs_exist_ok=True)

    def pull(self, name):
        if (self._theirs / name).exists():
            shutil.copytree(self._theirs / name, self.folder / name, dirs_exist_ok=True)
            shutil.rmtree(self._theirs / name)


class CopyingTransport:
    @contextmanager
    def start(self, how):
        with LocalTransport().start(how) as process, tempfile.TemporaryDirectory() as folder:
            yield Apart(process, Path(folder))


def test_a_whole_run_goes_through_another_transport(tmp_path, monkeypatch):
    setups, ask = [], Child.ask
    monkeypatch.setattr(Child, "ask", lambda *what, **how: setups.append(how.get("setup")) or ask(*what, **how))
    monkeypatch.setenv("NORMCHECK_CACHE_DIR", str(tmp_path / "cache"))
    # Tensors too large for a message, and weights in a file of their own.
    weights, text = (
        {"w": np.eye(128, dtype=np.float32)},
        "(float[128,128] x) => (float[128,128] y) { y = MatMul(x, w) }",
    )
    model = models.save(tmp_path / "m.onnx", text, weights, save_as_external_data=True, location="w.bin")
    target = Target.parse("faulty:cpu,fault=swaps")
    [run] = run_targets(plan_of(model, target), [target], Supervision(CopyingTransport()))
    assert (run.outcome, run.warnings) == ("pass", [])
    assert {Path(setup["model"]).parent.name[:5] for setup in setups if setup} == {"sent-"}
