"""Rewrite a model so that each place where it rounds is a node of its own, between operators on floats."""

from collections.abc import Sequence
from typing import NamedTuple

from onnx import ModelProto, NodeProto, TensorProto, helper

from normcheck.formats.onnx.proto import MOVERS, SHAPE_ONLY
from normcheck.formats.onnx.wiring import Wiring


class _Form(NamedTuple):
    """Where an integer operator has its inputs. Each quantised one is followed by its scale and its zero point."""

    operator: str
    operands: Sequence[int]
    # The place of its result's scale.
    result: int
    bias: int | None = None


_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
_FORMS = {
    "QLinearConv": _Form("Conv", (0, 3), 6, bias=8),
    "QGemm": _Form("Gemm", (0, 3), 7, bias=6),
    "QLinearWhere": _Form("Where", (1, 4), 7),
    "QLinearConcat": _Form("Concat", range(2, 2**16, 3), 0),
    **{f"QLinear{name}": _Form(name, (0, 3), 6) for name in ("Add", "MatMul", "Mul")},
    **{f"QLinear{name}": _Form(name, (0,), 3) for name in _UNARY},
}
# ONNX Runtime's quantiser lets these work on the integers of their first input.
_ON_INTEGERS = {*MOVERS, "ArgMax", "MaxPool", "Pad", "Resize"} - {"Concat"}


def lower_integer_operators(model: ModelProto) -> bool:
    """Turn the QOperator form into the QDQ form, in place. False if the model has no such operator."""
    if not any(node.op_type in _FORMS for node in model.graph.node):
        return False
    lowering = _Lowering(model)
    for node in model.graph.node:
        lowering.add(node)
    _set_nodes(model, lowering.nodes)
    return True


class _Lowering:
    def __init__(self, model: ModelProto) -> None:
        self.nodes: list[NodeProto] = []
        self._sizes = {weight.name: list(weight.dims) for weight in model.graph.initializer}
        # The scale and the zero point of each tensor that a quantiser makes.
        self._grids: dict[str, list[str]] = {}
        self._floats: dict[tuple[str, ...], str] = {}
        opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
        # Before operator set 13, only ONNX Runtime's own operator takes a scale for each channel.
        self._domain = "" if opset >= 13 else "com.microsoft"
        if self._domain and all(entry.domain != self._domain for entry in model.opset_import):
            model.opset_import.add(domain=self._domain, version=1)

    def add(self, node: NodeProto) -> None:
        form = _FORMS.get(node.op_type)
        if form and not any(one.name == "channels_last" and one.i for one in node.attribute):
            self._add_float_form(node, form)
        elif node.op_type in _ON_INTEGERS and (grid := self._grids.get(node.input[0])):
            # Pad's third input is the value that it pads with.
            places = (0, 2) if node.op_type == "Pad" else (0,)
            inputs = [self._float([x, *grid]) if x and at in places else x for at, x in enumerate(node.input)]
            self._add_operator(node, node.op_type, inputs, [] if node.op_type == "ArgMax" else grid)
        else:
            self.nodes.append(node)
            if node.op_type == "QuantizeLinear":
                self._grids[node.output[0]] = list(node.input[1:])

    def _add_float_form(self, node: NodeProto, form: _Form) -> None:
        given = list(node.input)
        is_turned = any(one.name == "transB" and one.i for one in node.attribute)
        axis = 0 if form.operator == "Conv" or is_turned else -1
        inputs = [self._float(given[place : place + 3], axis) for place in form.operands if place < len(given)]
        if form.operator == "Where":
            inputs.insert(0, given[0])
        if form.bias and any(given[form.bias : form.bias + 1]):
            scale = f"{node.output[0]}::bias_scale"
            self.nodes.append(helper.make_node("Mul", [given[1], given[4]], [scale]))
            inputs.append(self._float([given[form.bias], scale]))
        self._add_operator(node, form.operator, inputs, list(filter(None, given[form.result : form.result + 2])))

    def _add_operator(self, node: NodeProto, operator: str, inputs: list[str], grid: list[str]) -> None:
        outputs = [f"{name}::float" if grid else name for name in node.output]
        self.nodes.append(lowered := helper.make_node(operator, inputs, outputs, node.name))
        lowered.attribute.extend(one for one in node.attribute if one.name not in ("channels_last", "opset"))
        for name in node.output if grid else ():
            self.nodes.append(helper.make_node("QuantizeLinear", [f"{name}::float", *grid], [name]))
            self._grids[name] = grid

    def _float(self, inputs: list[str], axis: int = 0) -> str:
        if (key := tuple(inputs)) not in self._floats:
            self._floats[key] = name = f"{inputs[0]}::dequantised{len(self._floats)}"
            has_channels = self._sizes.get(inputs[1]) not in ([], [1]) and inputs[0] in self._sizes
            node = helper.make_node("DequantizeLinear", inputs, [name], domain=self._domain if has_channels else "")
            node.attribute.extend([helper.make_attribute("axis", axis)] if has_channels else [])
            self.nodes.append(node)
        return self._floats[key]


def narrow(wiring: Wiring, precision: str) -> ModelProto:
    """The model with what each node reads and makes rounded to f16 or bf16, as a device of that precision holds it."""
    code, nodes = TensorProto.FLOAT16 if precision == "f16" else TensorProto.BFLOAT16, list[NodeProto]()

    def round_to(source: str, name: str) -> str:
        nodes.append(helper.make_node("Cast", [source], [f"{name}::narrow"], to=code))
        nodes.append(helper.make_node("Cast", [f"{name}::narrow"], [name], to=TensorProto.FLOAT))
        return name

    for place, source in enumerate(wiring.nodes):
        node = NodeProto()
        node.CopyFrom(source)
        is_rounded = node.output[0] in wiring.live and node.op_type not in (*SHAPE_ONLY, *MOVERS, "Range")
        # The later inputs of a resizing decide a shape, so they stay exact.
        for at, name in enumerate(source.input[: 1 if node.op_type in ("Resize", "Upsample") else None]):
            if is_rounded and wiring.types.get(name) == "float32":
                node.input[at] = round_to(name, f"{name}::read{place}_{at}")
        nodes.append(node)
        for at, name in enumerate(source.output):
            if is_rounded and wiring.types.get(name) == "float32":
                node.output[at] = f"{name}::exact"
                round_to(node.output[at], name)
    model = ModelProto()
    model.CopyFrom(wiring.model)
    _set_nodes(model, nodes)
    return model


def _set_nodes(model: ModelProto, nodes: list[NodeProto]) -> None:
    # They are copied first, since some of them belong to the field that is cleared.
    copies = helper.make_graph(nodes, "", [], []).node
    model.graph.ClearField("node")
    model.graph.node.extend(copies)
