"""Run rewritten forms of a job's ONNX model."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from normcheck.sandbox.process import Supervision
from normcheck.sandbox.session import Session
from normcheck.schema.targets import Target
from normcheck.signature import Tensors
from normcheck.staging import StagedModel


class Workbench(ExitStack):
    def __init__(self, staged: StagedModel) -> None:
        super().__init__()
        self.staged = staged
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="normcheck-")))
        # Named after the folder, so that no external data file can have the same name.
        self.path = self.folder / f"{self.folder.name}.onnx"
        for location, source in self.staged.plan.external_data.items():
            if not (copy := self.folder / location).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, copy)

    @contextmanager
    def opened(
        self, target: Target, inputs: Tensors, outputs: Sequence[str], supervision: Supervision
    ) -> Iterator[Session]:
        shapes = {name: list(array.shape) for name, array in inputs.items()}
        setup = replace(self.staged.setup(target), model=str(self.path), shapes=shapes, outputs=list(outputs))
        with Session(target, supervision).started() as session:
            session.open(setup)
            yield session
            session.close()
