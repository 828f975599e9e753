"""Frozen TensorFlow graphs. Field numbers are those of `graph.proto` and the files that it imports."""

from dataclasses import replace
from pathlib import Path

from normcheck.errors import InputError
from normcheck.formats.base import Format, InputRole, ModelInfo
from normcheck.formats.protobuf import Message
from normcheck.runtimes.prototext import TextMessage
from normcheck.signature import Dimension, Signature, TensorInfo

_DTYPES = {
    1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 7: "str", 8: "complex64",
    9: "int64", 10: "bool", 14: "bfloat16", 17: "uint16", 19: "float16", 22: "uint32", 23: "uint64",
}  # fmt: skip
_NOT_OUTPUTS = {"Assert", "Const", "NoOp", "Placeholder"}


def read(path: Path, config: Path | None) -> ModelInfo:
    nodes = {node.string(1): node for node in Message(path.read_bytes()).messages(1)}
    sources = {name: [_producer(source) for source in node.strings(3)] for name, node in nodes.items()}
    used = {source for names in sources.values() for source in names}
    layout = _layout(nodes)
    inputs = tuple(_placeholder(name, node, layout) for name, node in nodes.items() if node.string(2) == "Placeholder")
    computed = [name for name, node in nodes.items() if node.string(2) not in _NOT_OUTPUTS]
    # A graph does not list its outputs: they are the nodes that nothing reads.
    outputs = tuple(TensorInfo(name) for name in computed if name not in used)
    if not (inputs and outputs) or used - nodes.keys():
        raise ValueError("it is no complete frozen graph with a placeholder")
    roles = {}
    for name, node in nodes.items():
        if node.string(2) in ("Gather", "GatherV2") and (shape := _weight_shape(sources[name][0], nodes)):
            roles[sources[name][1]] = InputRole(table_size=shape[0])
        elif node.string(2) == "Conv2D" and (shape := _weight_shape(sources[name][1], nodes)) and shape[2]:
            channels_first = _attributes(node).get("data_format", Message(b"")).string(2) == "NCHW"
            roles[sources[name][0]] = InputRole(sizes={1 if channels_first else 3: shape[2]})
    frozen = ModelInfo(
        Signature(inputs, outputs),
        inner={name: TensorInfo(name) for name in computed},
        unused_inputs=frozenset(info.name for info in inputs if info.name not in used),
        roles=roles,
    )
    return _redrawn(frozen, config) if config else frozen


def _redrawn(frozen: ModelInfo, config: Path) -> ModelInfo:
    """The model as a text graph describes it. Its nodes replace the frozen graph's, which gives only the weights."""
    try:
        nodes = TextMessage.read(config).messages("node")
        ops = {node.value("name"): node.value("op") for node in nodes}
        if "Placeholder" not in ops.values():
            raise ValueError("it has no placeholder")
    except ValueError as error:
        raise InputError(f"its .pbtxt file is not a readable text graph ({error}). Write it again.") from None
    used = {_producer(source) for node in nodes for source in node.values("input")}
    declared = {info.name: info for info in frozen.signature.inputs}
    inputs = tuple(declared.get(name, TensorInfo(name, "float32")) for name, op in ops.items() if op == "Placeholder")
    inner = {name: TensorInfo(name) for name, op in ops.items() if op not in _NOT_OUTPUTS}
    return replace(
        frozen,
        signature=Signature(inputs, tuple(info for name, info in inner.items() if name not in used)),
        inner=inner,
        unused_inputs=frozenset(info.name for info in inputs if info.name not in used),
    )


def _layout(nodes: dict[str, Message]) -> str | None:
    """The layout that all convolutions share, unless a transpose may lie between them and an input."""
    if any(node.string(2) == "Transpose" for node in nodes.values()):
        return None
    convolutions = (node for node in nodes.values() if node.string(2) in ("Conv2D", "DepthwiseConv2dNative"))
    layouts = {_attributes(node).get("data_format", Message(b"")).string(2) or "NHWC" for node in convolutions}
    return layouts.pop() if len(layouts) == 1 else None


def _producer(source: str) -> str:
    return source.removeprefix("^").partition(":")[0]


def _attributes(node: Message) -> dict[str, Message]:
    return {entry.string(1): entry.message(2) for entry in node.messages(5)}


def _shape(shape: Message) -> tuple[int | None, ...]:
    sizes = (size.integer(1) for size in shape.messages(2))
    return tuple(size if size >= 0 else None for size in sizes)


def _placeholder(name: str, node: Message, layout: str | None) -> TensorInfo:
    attributes = _attributes(node)
    # Old graphs write a scalar's shape for "unknown".
    shape: tuple[Dimension, ...] = _shape(attributes["shape"].message(7)) if "shape" in attributes else ()
    dtype = _DTYPES.get(attributes["dtype"].integer(6))
    return TensorInfo(name, dtype, shape or None, layout if len(shape) in (0, 4) and dtype != "bool" else None)


def _weight_shape(name: str, nodes: dict[str, Message]) -> tuple[int | None, ...]:
    node = nodes[name]
    if node.string(2) == "Identity":
        node = nodes[_producer(node.strings(3)[0])]
    return _shape(_attributes(node)["value"].message(8).message(2)) if node.string(2) == "Const" else ()


# OpenVINO reads far more graphs than OpenCV does.
_REFERENCES = ("openvino:cpu", "opencv:cpu,optimize=false")
FORMAT = Format("tensorflow", "frozen TensorFlow", (".pb",), read, _REFERENCES, ".pbtxt")
