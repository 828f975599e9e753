"""Tiny TFLite and Circle models."""

import json
from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers


@dataclass
class Tensor:
    """A None in `shape` is a size that may change. With no `shape` the rank is unknown."""

    shape: tuple | None
    dtype: str = "float32"
    # Scale and zero point.
    quantisation: tuple | None = None
    value: np.ndarray | None = None
    variable: bool = False


@dataclass
class Operator:
    """`kind` is a built-in operator's name in the schema, or else a custom one's. An input left out is None."""

    kind: str
    inputs: list
    outputs: list
    # The name of a built-in operator's options table. A custom operator's `options` become a flexbuffer.
    table: str | None = None
    options: dict = field(default_factory=dict)


def constant(value, quantisation=None):
    return Tensor(value.shape, value.dtype.name, quantisation, value)


def build(tensors, operators, inputs, outputs):
    places = {name: place for place, name in enumerate(tensors)} | {None: -1}
    kinds = list(dict.fromkeys(operator.kind for operator in operators))
    graph = schema.SubGraphT(
        tensors=[_tensor(name, tensor, places[name] + 1) for name, tensor in tensors.items()],
        inputs=[places[name] for name in inputs],
        outputs=[places[name] for name in outputs],
        operators=[_operator(operator, kinds.index(operator.kind), places) for operator in operators],
    )
    values = [None, *(tensor.value for tensor in tensors.values())]
    buffers = [schema.BufferT(None if v is None else np.frombuffer(v.tobytes(), np.uint8)) for v in values]
    return schema.ModelT(version=3, operatorCodes=list(map(_code, kinds)), subgraphs=[graph], buffers=buffers)


def write(path, model):
    """Circle's schema extends TFLite's, so for these operators the two differ only in their mark."""
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"CIR0" if path.suffix == ".circle" else b"TFL3")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(builder.Output())
    return path


def save(path, tensors, operators, inputs, outputs):
    return write(path, build(tensors, operators, inputs, outputs))


def edit(path, change):
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    change(model)
    return write(path, model)


def _tensor(name, tensor, buffer):
    made = schema.TensorT(name=name, type=getattr(schema.TensorType, tensor.dtype.upper()), buffer=buffer)
    made.isVariable = tensor.variable
    if tensor.shape is not None:
        made.hasRank, made.shape = True, [1 if size is None else size for size in tensor.shape]
        if None in tensor.shape:
            made.shapeSignature = [-1 if size is None else size for size in tensor.shape]
    if tensor.quantisation:
        scale, zero = tensor.quantisation
        made.quantization = schema.QuantizationParametersT(scale=[scale], zeroPoint=[zero])
    return made


def _code(kind):
    code = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
    custom = kind if code == schema.BuiltinOperator.CUSTOM else None
    return schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code, customCode=custom)


def _operator(operator, code, places):
    inputs, outputs = ([places[name] for name in side] for side in (operator.inputs, operator.outputs))
    made = schema.OperatorT(opcodeIndex=code, inputs=inputs, outputs=outputs)
    if operator.table:
        made.builtinOptionsType = getattr(schema.BuiltinOptions, operator.table)
        made.builtinOptions = getattr(schema, f"{operator.table}T")(**operator.options)
    elif not hasattr(schema.BuiltinOperator, operator.kind):
        made.customOptions = list(flexbuffers.Dumps(operator.options))
    return made


def add(first, second, total):
    return Operator("ADD", [first, second], [total], "AddOptions")


def two_outputs(path):
    """The twin of `models.two_outputs`."""
    operators = [Operator("RELU", ["x"], ["y"]), add("y", "y", "twice"), add("twice", "x", "z")]
    return save(path, dict.fromkeys(["x", "y", "twice", "z"], Tensor((2, 4))), operators, ["x"], ["y", "z"])


def difference(path):
    """y = b - a, of any number of rows."""
    operators = [Operator("SUB", ["b", "a"], ["y"], "SubOptions")]
    return save(path, dict.fromkeys("aby", Tensor((None, 4))), operators, ["b", "a"], ["y"])


def unknown_operator(path):
    return custom(path, "Frobnicate", (2, 4))


def custom(path, kind, shape, **options):
    """y = kind(x)."""
    return save(path, dict.fromkeys("xy", Tensor(shape)), [Operator(kind, ["x"], ["y"], options=options)], "x", "y")


def product(path, weights):
    """y = x @ weights, all of one square shape."""
    tensors = dict.fromkeys("xy", Tensor(weights.shape)) | {
        "w": constant(weights.T),
        "bias": constant(np.zeros(len(weights), np.float32)),
    }
    operators = [Operator("FULLY_CONNECTED", ["x", "w", "bias"], ["y"], "FullyConnectedOptions")]
    return save(path, tensors, operators, ["x"], ["y"])


def convolve(source, result):
    """With the tensors `kernel` and `bias`, no padding and stride 1."""
    options = {"padding": schema.Padding.VALID, "strideW": 1, "strideH": 1}
    return Operator("CONV_2D", [source, "kernel", "bias"], [result], "Conv2DOptions", options)


def convolution(path, height=7, width=6, channels=3):
    """`features` = 5 filters of 3x3 over an NHWC `image` of any batch size."""
    random = np.random.default_rng(0)
    tensors = {
        "image": Tensor((None, height, width, channels)),
        "kernel": constant(random.standard_normal((5, 3, 3, channels), np.float32)),
        "bias": constant(random.standard_normal(5, np.float32)),
        "features": Tensor((None, height - 2, width - 2, 5)),
    }
    return save(path, tensors, [convolve("image", "features")], ["image"], ["features"])


def quantised_sum(path, dtype):
    """Exact in integers: y - 5 = (a - 1) + (b - 2)."""
    tensors = {name: Tensor((2, 4), dtype, (0.5, zero)) for name, zero in {"a": 1, "b": 2, "y": 5}.items()}
    return save(path, tensors, [add("a", "b", "y")], ["a", "b"], ["y"])


def scaled(path):
    """y = x * factor and square = factor * factor, where `factor` is a scalar."""
    tensors = {"x": Tensor((2, 4)), "factor": Tensor(()), "y": Tensor((2, 4)), "square": Tensor(())}
    operators = [Operator("MUL", [a, "factor"], [b], "MulOptions") for a, b in (("x", "y"), ("factor", "square"))]
    return save(path, tensors, operators, ["x", "factor"], ["y", "square"])


def tiled(path):
    """y = x, repeated as often as `times` says, so that values decide the output's size."""
    tensors = {"x": Tensor((2, 4)), "times": Tensor((2,), "int32"), "y": Tensor((None, None))}
    return save(path, tensors, [Operator("TILE", ["x", "times"], ["y"], "TileOptions")], ["x", "times"], ["y"])


def recurrent(path):
    """y = state = x + state."""
    tensors = dict.fromkeys("xy", Tensor((2, 4))) | {
        "identity": constant(np.eye(4, dtype=np.float32)),
        "bias": constant(np.zeros(4, np.float32)),
        "state": Tensor((2, 4), variable=True),
    }
    operators = [Operator("RNN", ["x", "identity", "identity", "bias", "state"], ["y"], "RNNOptions")]
    return save(path, tensors, operators, ["x"], ["y"])


def package(model):
    """Make the model's folder an nnpackage."""
    (model.parent / "metadata").mkdir()
    versions = {"major-version": "1", "minor-version": "0", "patch-version": "0"}
    manifest = versions | {"models": [model.name], "model-types": [model.suffix[1:]]}
    (model.parent / "metadata" / "MANIFEST").write_text(json.dumps(manifest, indent=2))
    return model.parent


def quantised_convolutions(path, depth, *, floats=False, bias=0.0, largest_weight=127):
    """An int8 net of 3x3 convolutions. `bias` is added to one channel of the first. `floats` are at its ends."""
    random, shape, scale = np.random.default_rng(0), (1, 16, 16, 16), 1 / 40
    tensors, operators = {"a0": Tensor(shape, "int8", (scale, 0))}, []
    for n in range(depth):
        weights, biases = random.standard_normal((16, 3, 3, 16)) / 8.5, random.standard_normal(16) * 0.3
        biases[0] += bias * (n == 0)
        step, is_last = np.abs(weights).max() / largest_weight, n == depth - 1
        tensors[f"w{n}"] = constant(np.round(weights / step).astype("int8"), (step, 0))
        tensors[f"b{n}"] = constant(np.round(biases / step / scale).astype("int32"), (step * scale, 0))
        scale = random.uniform(0.03, 0.033) * (1 + is_last)
        tensors[f"a{n + 1}"] = Tensor(shape, "int8", (scale, 0 if is_last else -128))
        options = {"strideW": 1, "strideH": 1, "fusedActivationFunction": int(not is_last)}
        operators.append(Operator("CONV_2D", [f"a{n}", f"w{n}", f"b{n}"], [f"a{n + 1}"], "Conv2DOptions", options))
    if not floats:
        return save(path, tensors, operators, ["a0"], [f"a{depth}"])
    operators = [Operator("QUANTIZE", ["x"], ["a0"]), *operators, Operator("DEQUANTIZE", [f"a{depth}"], ["y"])]
    return save(path, tensors | dict.fromkeys("xy", Tensor(shape)), operators, ["x"], ["y"])
