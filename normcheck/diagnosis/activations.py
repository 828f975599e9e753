"""The inner tensors of one inference."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from normcheck.formats.onnx.cuts import Graph
from normcheck.runtimes.values import Structure, structure_of, with_structure
from normcheck.signature import Array, Tensors

_STRETCH_BYTES = 32 * 2**20
_FIRST_STRETCH, _LONGEST_STRETCH = 4, 256


class Activations(Mapping[str, Array]):
    """Every tensor of one inference, kept on disk and computed a stretch at a time, so that memory stays flat."""

    def __init__(self, parent: Path, inputs: Tensors) -> None:
        self._folder, self._inputs = Path(tempfile.mkdtemp(dir=parent)), inputs
        self._files: dict[str, Path] = {}
        self._structures: dict[str, Structure] = {}

    def keep(self, tensors: Tensors) -> None:
        for name, value in tensors.items():
            self._structures[name] = structure_of(value)
            np.save(self._files.setdefault(name, self._folder / f"{len(self._files)}.npy"), with_structure(value, ()))

    def compute(self, graph: Graph, run: Callable[[range, list[str]], Tensors]) -> Iterator[range]:
        """Compute all tensors, and yield each stretch of nodes when it is done. `run` gives some nodes' tensors."""
        start, length = 0, _FIRST_STRETCH
        while start < len(graph):
            stretch = range(start, min(start + length, len(graph)))
            names = graph.made_by(stretch)
            outputs = run(stretch, names) if names else {}
            self.keep(outputs)
            size = sum(value.nbytes for value in outputs.values())
            start, length = (
                stretch.stop,
                max(1, min(length * _STRETCH_BYTES // (size + 1), 4 * length, _LONGEST_STRETCH)),
            )
            del outputs
            yield stretch

    def __getitem__(self, name: str) -> Array:
        if name in self._inputs:
            return self._inputs[name]
        return with_structure(np.load(self._files[name]), self._structures[name])

    def __contains__(self, name: object) -> bool:
        return name in self._inputs or name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter([*self._inputs, *self._files])

    def __len__(self) -> int:
        return len(self._inputs) + len(self._files)
