"""ONNX Runtime on an edited copy of whatever model it is given, so that a fault stays with its node in any cut.

PLANTED holds JSON, `{"node name": [scale, offset]}`: that node's output becomes x * scale + offset.
`planted:cpu,precision=bf16` simulates a bfloat16 device: it rounds inputs, weights and every computed tensor.
OpenVINO runs an IR in the same way. LiteRT runs a TFLite file, in which PLANTED names the weights to change.
With PLANTED_LEAK set, it is one of `leaky_runtime.py` instead.
"""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from normcheck.runtimes.base import DeviceType
from normcheck.runtimes.litert import LiteRt
from normcheck.runtimes.onnxruntime import OnnxRuntime
from normcheck.runtimes.openvino import OpenVino


class Planted(OnnxRuntime):
    devices: ClassVar = {"cpu": DeviceType("cpu", "cpu")}
    switches = frozenset()
    formats = frozenset({"onnx", "openvino", "tflite"})

    def __new__(cls, setup):
        if os.environ.get("PLANTED_LEAK"):
            import leaky_runtime

            return (leaky_runtime.LeakyIr if setup.format == "openvino" else leaky_runtime.Leaky)(setup)
        other = {"openvino": PlantedIr, "tflite": PlantedLite}.get(setup.format)
        return other(setup) if other else super().__new__(cls)

    def load(self):
        import onnx

        model = onnx.load(self.setup.model)
        plant(model, json.loads(os.environ.get("PLANTED", "{}")))
        if self.setup.precision == "bf16":
            simulate_bf16(model)
        onnx.save(model, "edited.onnx")
        self.setup = replace(self.setup, model="edited.onnx", optimize=False)
        super().load()

    def observe(self):
        return replace(super().observe(), precision="bf16" if self.setup.precision == "bf16" else "f32")


class PlantedIr(OpenVino):
    def load(self):
        from openvino import opset13

        super().load()
        faults = json.loads(os.environ.get("PLANTED", "{}"))
        for node in self.model.get_ordered_ops():
            if fault := faults.get(node.get_friendly_name()):
                readers = node.output(0).get_target_inputs()
                wrong = opset13.add(opset13.multiply(node, np.float32(fault[0])), np.float32(fault[1]))
                for reader in readers:
                    reader.replace_source_output(wrong.output(0))


class PlantedLite(LiteRt):
    def load(self):
        from ai_edge_litert import schema_py_generated as schema

        content, faults = bytearray(self.model.read_bytes()), json.loads(os.environ.get("PLANTED", "{}"))
        model = schema.ModelT.InitFromPackedBuf(content)
        for tensor in model.subgraphs[0].tensors:
            if fault := faults.get(tensor.name.decode()):
                weights = model.buffers[tensor.buffer].data.view(np.int32)
                weights[:] = weights * fault[0] + fault[1]
        self.model = Path("edited.tflite")
        self.model.write_bytes(content)
        super().load()


def plant(model, faults):
    from onnx import helper, numpy_helper

    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        if node.name in faults:
            out = node.output[0]
            node.output[0] = f"{out}.right"
            for name, value in zip(("scale", "offset"), faults[node.name], strict=True):
                model.graph.initializer.append(numpy_helper.from_array(np.float32(value), f"{out}.{name}"))
            nodes.append(helper.make_node("Mul", [f"{out}.right", f"{out}.scale"], [f"{out}.scaled"]))
            nodes.append(helper.make_node("Add", [f"{out}.scaled", f"{out}.offset"], [out]))
    _replace_nodes(model, nodes)


def simulate_bf16(model):
    """With real casts, so that it shares no arithmetic with the floor that will judge it."""
    import ml_dtypes
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    graph = onnx.shape_inference.infer_shapes(model).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    floats = {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT}
    for weight in model.graph.initializer:
        if weight.data_type == TensorProto.FLOAT and len(weight.dims):
            rounded = numpy_helper.to_array(weight).astype(ml_dtypes.bfloat16).astype(np.float32)
            weight.CopyFrom(numpy_helper.from_array(rounded, weight.name))
    for opset in model.opset_import:
        if opset.domain == "" and opset.version < 13:  # older casts know no bfloat16
            model.CopyFrom(onnx.version_converter.convert_version(model, 13))
            break

    def casts(source, result):
        return [
            helper.make_node("Cast", [source], [f"{result}.narrow"], to=TensorProto.BFLOAT16),
            helper.make_node("Cast", [f"{result}.narrow"], [result], to=TensorProto.FLOAT),
        ]

    inputs = {value.name: f"{value.name}.rounded" for value in model.graph.input if value.name in floats}
    nodes = [cast for name, rounded in inputs.items() for cast in casts(name, rounded)]
    for node in model.graph.node:
        node.input[:] = [inputs.get(name, name) for name in node.input]
        nodes.append(node)
        if (out := node.output[0]) in floats and node.op_type != "Constant":
            node.output[0] = f"{out}.wide"
            nodes += casts(node.output[0], out)
    _replace_nodes(model, nodes)


def _replace_nodes(model, nodes):
    copies = type(model.graph)(node=nodes)
    model.graph.ClearField("node")
    model.graph.node.extend(copies.node)
