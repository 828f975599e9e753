"""The sketch of an OpenVINO IR: its layers, as the ONNX operators that give the same shapes.

A layer that has no such operator stays under its own name, and the sizes that the file states stand in for its own.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from onnx import TensorProto, helper

from normcheck.formats.sketch import LIKE_ITS_INPUT, MOST_KNOWN_VALUES, Body, Known, Sketch, Step

_DOMAIN = "openvino"
_STORED = {"f16": "<f2", "f32": "<f4", "f64": "<f8", "boolean": "?"} | {
    f"{kind}{bits}": f"<{kind}{bits // 8}" for kind in "iu" for bits in (8, 16, 32, 64)
}
_RENAMED = {
    "Subtract": "Sub", "Multiply": "Mul", "Divide": "Div", "Power": "Pow", "Maximum": "Max", "Minimum": "Min",
    "FloorMod": "Mod", "Negative": "Neg", "Ceiling": "Ceil", "ReLU": "Relu", "LessEqual": "LessOrEqual",
    "GreaterEqual": "GreaterOrEqual", "LogicalAnd": "And", "LogicalOr": "Or", "LogicalXor": "Xor", "LogicalNot": "Not",
    "Select": "Where", "ShapeOf": "Shape", "ScatterNDUpdate": "ScatterND", "ConvertLike": "CastLike",
    **{name: name for name in (
        "Abs", "Acos", "Acosh", "Add", "Asin", "Atanh", "CumSum", "Equal", "Exp", "Floor", "Greater", "IsInf", "IsNaN",
        "Less", "Log", "Mod", "Range", "Round", "Sigmoid", "Sqrt", "Tanh", "Tile",
    )},
    **dict.fromkeys((
        "Atan", "BatchNormInference", "Clamp", "Cos", "Elu", "Erf", "FakeQuantize", "Gelu", "GroupNormalization",
        "HardSigmoid", "HSigmoid", "HSwish", "LogSoftmax", "LRN", "Mish", "MVN", "NormalizeL2", "PReLU", "Roll",
        "ScaledDotProductAttention", "ScatterUpdate", "Selu", "Sin", "SoftMax", "SoftPlus", "Swish",
    ), LIKE_ITS_INPUT),
}  # fmt: skip


def sketch(net: Element, weights: Path | None, names: Mapping[tuple[str, str], str]) -> Sketch:
    """`names` has the name of each tensor of the main graph, by the ids of its layer and port."""
    reader = _Reader(weights)
    # Of several ports with one name, the first keeps it, which is the model's input if any is.
    unique = {port: name for name, port in {name: port for port, name in reversed(list(names.items()))}.items()}
    body = Body(reader.steps(net, "", unique, {}), list(reader.results[""].values()))
    return Sketch(body, reader.inputs, reader.constants, reader.declared, {"": 18})


class _Reader:
    def __init__(self, weights: Path | None) -> None:
        self._weights = weights
        self.inputs: dict[str, str] = {}
        self.constants: dict[str, Known] = {}
        self.declared: dict[str, Known] = {}
        # What each Result layer returns, by its graph's scope and its id.
        self.results: dict[str, dict[str, str]] = defaultdict(dict)

    def steps(
        self, net: Element, scope: str, names: Mapping[tuple[str, str], str], fed: Mapping[str, str]
    ) -> list[Step]:
        """A graph's steps. `fed` has the outer tensor for each Parameter layer of a subgraph."""

        def tensor(layer: str, port: str) -> str:
            return fed.get(layer) or names.get((layer, port)) or f"{scope}\0{layer}:{port}"

        sources = {
            (edge.attrib["to-layer"], edge.attrib["to-port"]): tensor(
                edge.attrib["from-layer"], edge.attrib["from-port"]
            )
            for edge in net.findall("edges/edge")
        }
        steps: list[Step] = []
        for layer in net.findall("layers/layer"):
            key, kind, data = layer.attrib["id"], layer.attrib["type"], layer.find("data")
            inputs = [sources.get((key, port.attrib["id"]), "") for port in layer.findall("input/port")]
            ports = layer.findall("output/port")
            outputs = [tensor(key, port.attrib["id"]) for port in ports]
            if key not in fed:
                self.declared.update(zip(outputs, map(_declared, ports), strict=True))
            if kind == "Result":
                self.results[scope][key] = inputs[0]
            elif kind == "Const" and data is not None and outputs:
                self.constants[outputs[0]] = self._constant(data, self.declared[outputs[0]].dtype)
            elif kind == "Parameter" and not scope and outputs:
                self.inputs[outputs[0]] = f"{outputs[0]}\0"
                steps.append(Step("Cast", [f"{outputs[0]}\0"], outputs, {"to": self.declared[outputs[0]].dtype}))
            elif kind != "Parameter":
                found = [Step(kind, inputs, outputs, domain=_DOMAIN)]
                with suppress(LookupError, TypeError, ValueError):
                    if kind == "If":
                        found = [self._branching(layer, f"{scope}/{key}", inputs, outputs)]
                    else:
                        found = self._translated(kind, {} if data is None else data.attrib, inputs, outputs) or found
                steps += found
        return steps

    def _branching(self, layer: Element, scope: str, inputs: list[str], outputs: list[str]) -> Step:
        bodies = []
        for side in ("then", "else"):
            fed = {
                port.attrib["internal_layer_id"]: inputs[int(port.attrib["external_port_id"])]
                for port in layer.findall(f"{side}_port_map/input")
            }
            steps = self.steps(layer.findall(f"{side}_body")[0], scope + side, {}, fed)
            returned = sorted(layer.findall(f"{side}_port_map/output"), key=lambda p: int(p.attrib["external_port_id"]))
            bodies.append(Body(steps, [self.results[scope + side][p.attrib["internal_layer_id"]] for p in returned]))
        return Step("If", inputs[:1], outputs, name=layer.get("name", ""), bodies=bodies)

    def _translated(self, kind: str, data: Mapping[str, str], inputs: list[str], outputs: list[str]) -> list[Step]:
        """A layer as ONNX's operators. It may fail where an argument is not a constant."""
        x, helping = inputs[0], f"{outputs[0]}\0"

        def step(operator: str, *reads: str, **attributes: Any) -> list[Step]:
            return [Step(operator, reads or inputs, outputs, attributes)]

        def numbers(name: str) -> list[int]:
            return [int(number) for number in data[name].split(",")]

        match kind:
            case "Convert":
                return step("Cast", to=self.declared[outputs[0]].dtype)
            case "NotEqual":
                return [Step("Equal", inputs, [helping]), *step("Not", helping)]
            case "Concat" | "GatherElements":
                return step(kind, axis=int(data["axis"]))
            case "Gather" if data.get("batch_dims", "0") == "0":
                return step(kind, *inputs[:2], axis=self._listed(inputs[2])[0])
            case "GatherND":
                return step(kind, batch_dims=int(data.get("batch_dims", 0)))
            case "ScatterElementsUpdate":
                return step("ScatterElements", *inputs[:3], axis=self._listed(inputs[3])[0])
            case "Reshape":
                return step(kind, allowzero=int(data["special_zero"] != "true"))
            case "Squeeze" | "Unsqueeze":
                return step(kind, x, *(self._vector(self._listed(axes), helping) for axes in inputs[1:]))
            case "Transpose":
                return step(kind, x, perm=self._listed(inputs[1]))
            case "Broadcast" if len(inputs) == 2 or data["mode"] != "explicit":
                return step("Expand", *inputs[:2])
            case "Slice":
                return step(kind, *inputs[:3], "".join(inputs[4:]), inputs[3])
            case "Pad":
                pads = Step("Concat", inputs[1:3], [helping], {"axis": 0})
                return [pads, *step(kind, x, helping, mode=data["pad_mode"].replace("symmetric", "edge").encode())]
            case "Split":
                return step(kind, x, axis=self._listed(inputs[1])[0], num_outputs=len(outputs))
            case "VariadicSplit" if -1 not in self._listed(inputs[2]):
                return step("Split", x, inputs[2], axis=self._listed(inputs[1])[0])
            case "ReduceL1" | "ReduceL2" | "ReduceMax" | "ReduceMean" | "ReduceMin" | "ReduceProd" | "ReduceSum":
                axes = self._vector(self._listed(inputs[1]), helping)
                return step(kind, x, axes, keepdims=int(data["keep_dims"] == "true"), noop_with_empty_axes=1)
            case "TopK":
                k = Step("Reshape", [inputs[1], self._vector([1], f"{helping}1")], [helping])
                return [k, *step(kind, x, helping, axis=int(data["axis"]))]
            case "MatMul":
                turned = [name for name, side in zip(inputs, "ab", strict=True) if data[f"transpose_{side}"] == "true"]
                first = [Step("Transpose", [name], [helping + name], {"perm": self._swapped(name)}) for name in turned]
                return [*first, *step(kind, *(helping + name if name in turned else name for name in inputs))]
            case "Convolution" | "GroupConvolution" | "ConvolutionBackpropData" | "MaxPool" | "AvgPool":
                window: dict[str, Any] = {"strides": numbers("strides")}
                if data.get("auto_pad", "").startswith("same"):
                    window["auto_pad"] = data["auto_pad"].upper().encode()
                else:
                    window["pads"] = numbers("pads_begin") + numbers("pads_end")
                if "Pool" in kind:
                    window |= {"kernel_shape": numbers("kernel"), "ceil_mode": int(data["rounding_type"] != "floor")}
                    return [Step("MaxPool" if kind == "MaxPool" else "AveragePool", [x], outputs[:1], window)]
                window["dilations"] = numbers("dilations")
                if kind == "GroupConvolution":
                    dtype, (groups, each, *rest) = self.declared[x].dtype, self._sizes(inputs[1])
                    self.constants[helping] = Known(dtype, (groups * each, *rest))
                    return step("Conv", x, helping, group=groups, **window)
                if kind == "Convolution":
                    return step("Conv", **window)
                extra = {"output_padding": numbers("output_padding")} if data.get("output_padding") else {}
                return step("ConvTranspose", **window, **extra) if len(inputs) == 2 else []
            case "Interpolate":
                by_sizes, has_both = data["shape_calculation_mode"] == "sizes", len(inputs) == 4
                which = inputs[2] if has_both and not by_sizes else inputs[1]
                axes_given = {"axes": self._listed(inputs[-1])} if len(inputs) > 2 else {}
                return step("Resize", x, "", *(["", which] if by_sizes else [which]), **axes_given)
            case "NonMaxSuppression":
                return [Step(kind, inputs[:5], outputs, domain=_DOMAIN)]
            case "GRUSequence" | "LSTMSequence" | "RNNSequence":
                lengths = inputs[3 if kind == "LSTMSequence" else 2]
                return [Step("RNN", [x, "", "", "", lengths, inputs[1]], outputs, {"layout": 1}, _DOMAIN)]
        return step(_RENAMED[kind])

    def _listed(self, name: str) -> list[int]:
        value: Any = self.constants[name].value
        return [int(number) for number in np.ravel(value)]

    def _vector(self, numbers: Sequence[int], name: str) -> str:
        self.constants[name] = Known(TensorProto.INT64, (len(numbers),), np.array(numbers, np.int64))
        return name

    def _sizes(self, name: str) -> Any:
        return self.declared[name].shape

    def _swapped(self, name: str) -> list[int]:
        axes = list(range(len(self._sizes(name))))
        return axes[:-2] + axes[-2:][::-1]

    def _constant(self, data: Element, dtype: int) -> Known:
        shape = tuple(int(size) for size in data.get("shape", "").split(",") if size.strip().isdecimal())
        if self._weights and dtype and math.prod(shape) <= MOST_KNOWN_VALUES:
            with suppress(LookupError, OSError, ValueError):  # a packed type, or a file that is cut short
                stored, offset = _STORED[data.attrib["element_type"]], int(data.attrib["offset"])
                value = np.fromfile(self._weights, stored, math.prod(shape), offset=offset).reshape(shape)
                return Known(dtype, shape, value.astype(helper.tensor_dtype_to_np_dtype(dtype)))
        return Known(dtype, shape)


def _declared(port: Element) -> Known:
    """A port's type and sizes. ONNX wants shapes as int64 where OpenVINO takes any integers, so all count as that."""
    precision = port.get("precision", "")
    dtype = (
        TensorProto.BOOL if precision == "BOOL" else TensorProto.INT64 if precision[:1] in "IU" else TensorProto.FLOAT
    )
    sizes = tuple(size if (size := int(dim.text or -1)) >= 0 else None for dim in port.findall("dim"))
    return Known(0 if precision in ("", "STRING", "UNSPECIFIED") else dtype, sizes or None)
