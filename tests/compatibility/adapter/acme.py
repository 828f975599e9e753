"""The imaginary SDK that the documented adapter drives. It computes with ONNX's evaluator."""

import os
from types import SimpleNamespace

import onnx
from onnx.reference import ReferenceEvaluator

__version__ = "3.1"


def cards():
    return [] if os.environ.get("ACME_FAULT") == "no card" else [SimpleNamespace(name="Acme One", driver="7.0")]


def read(path):
    return Net(onnx.load(path))


class Net:
    def __init__(self, model):
        self._model = model
        self.inputs = [value.name for value in model.graph.input]
        self.outputs = [value.name for value in model.graph.output]
        self.device = "cpu" if os.environ.get("ACME_FAULT") == "on the cpu" else "npu"

    def compile(self, index, shapes, precision):
        assert (index, list(shapes)) == (0, self.inputs)
        self.precision = precision
        self._evaluator = ReferenceEvaluator(self._model)

    def infer(self, inputs):
        return dict(zip(self.outputs, self._evaluator.run(None, inputs), strict=True))

    def nodes_by_device(self):
        return {self.device: [node.name for node in self._model.graph.node]}
