"""OpenVINO's intermediate representation: a graph in `.xml` and its weights in `.bin`."""

import re
from collections import defaultdict
from pathlib import Path
from typing import TypeAlias
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from normcheck.formats.base import Format, ModelInfo
from normcheck.formats.narrowing import Narrowing, NarrowingFlow
from normcheck.formats.openvino_sketch import sketch
from normcheck.formats.origins import module_of
from normcheck.runtimes.layers import Layer
from normcheck.signature import Signature, TensorInfo

_DTYPES = {
    "FP16": "float16", "FP32": "float32", "FP64": "float64", "BF16": "bfloat16", "BOOL": "bool",
    "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64", "STRING": "str",
    "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64",
}  # fmt: skip
_RANDOM = {"Multinomial", "RandomUniform"}
_MOVERS = {"Concat", "Gather", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
# A layer's id and its port's.
_Port: TypeAlias = tuple[str, str]


def _graph(net: Element) -> tuple[dict[str, Element], dict[_Port, TensorInfo], dict[_Port, _Port]]:
    """The layers by their ids, the tensor at each output port, and the output port that each input port reads."""
    layers = {layer.attrib["id"]: layer for layer in net.findall("layers/layer")}
    tensors = {
        (key, port.attrib["id"]): _describe(layer, port)
        for key, layer in layers.items()
        for port in layer.findall("output/port")
    }
    sources = {
        (edge.attrib["to-layer"], edge.attrib["to-port"]): (edge.attrib["from-layer"], edge.attrib["from-port"])
        for edge in net.findall("edges/edge")
    }
    return layers, tensors, sources


def read(path: Path, config: Path | None) -> ModelInfo:
    net = ElementTree.parse(path).getroot()
    layers, tensors, sources = _graph(net)

    def kind(key: str) -> str:
        return layers[key].attrib["type"]

    inputs = {port: info for port, info in tensors.items() if kind(port[0]) == "Parameter"}
    outputs = tuple(tensors[sources[key, "0"]] for key in layers if kind(key) == "Result")
    if not outputs:
        raise ValueError("it has no Result layer")
    draws = [layer for layer in net.iter("layer") if layer.get("type") in _RANDOM]
    weights = net.findall(".//layer[@type='Const']/data")
    return ModelInfo(
        Signature(tuple(inputs.values()), outputs),
        inner={info.name: info for port, info in tensors.items() if kind(port[0]) not in ("Const", "Parameter")},
        unused_inputs=frozenset(info.name for port, info in inputs.items() if port not in sources.values()),
        sketch=sketch(net, config, {port: info.name for port, info in tensors.items()}),
        random=frozenset(tensors[port].name for port in _random_ports(layers, tensors, sources))
        if draws
        else frozenset(),
        random_operators=tuple(f"{layer.get('type')} {layer.get('name')!r}" for layer in draws),
        narrowing=_narrowing(layers, tensors, sources),
        quantises=any(layer.get("type") in ("FakeConvert", "FakeQuantize") for layer in net.iter("layer")),
        config_bytes=max((int(data.attrib["offset"]) + int(data.attrib["size"]) for data in weights), default=0),
    )


def read_layers(path: Path) -> list[Layer]:
    layers, tensors, sources = _graph(ElementTree.parse(path).getroot())
    found = []
    for key, layer in layers.items():
        ports, name = layer.findall("output/port"), layer.attrib["name"]
        if ports and layer.attrib["type"] not in ("Const", "Parameter"):
            reads = (tensors[sources[key, port.attrib["id"]]].name for port in layer.findall("input/port"))
            makes = dict.fromkeys(tensors[key, port.attrib["id"]].name for port in ports)
            kind, former = layer.attrib["type"], tuple(_names(ports[0]))
            found.append(Layer(name, kind, tuple(reads), tuple(makes), module_of(name), former_names=former))
    return found


def _narrowing(
    layers: dict[str, Element], tensors: dict[_Port, TensorInfo], sources: dict[_Port, _Port]
) -> dict[str, Narrowing]:
    """OpenVINO writes layers in the order in which they run, and by default their weights as float16."""
    flow, reads, makes = NarrowingFlow(), defaultdict(list), defaultdict(list)
    for (key, _), source in sources.items():
        reads[key].append(str(source))
    for port in tensors:
        makes[port[0]].append(port)
    for key, layer in layers.items():
        for port in makes[key]:
            if layer.attrib["type"] == "Const":
                flow.weight(str(port), tensors[port].dtype)
            elif layer.attrib["type"] != "Parameter":
                moves = layer.attrib["type"] in _MOVERS
                flow.node(reads[key], [str(port)], None if moves else tensors[port].dtype)
                # The body of a loop or a branch has weights of its own.
                for data in layer.findall(".//layer[@type='Const']/data[@element_type='f16']")[:1]:
                    flow.weight(str(data), "float16")
                    flow.node([str(port), str(data)], [str(port)], None)
    return {info.name: flow.found[str(port)] for port, info in tensors.items() if str(port) in flow.found}


def _random_ports(
    layers: dict[str, Element], tensors: dict[_Port, TensorInfo], sources: dict[_Port, _Port]
) -> list[_Port]:
    reads = defaultdict(set)
    found: set[str] = set()
    for (key, _), (source, _) in sources.items():
        reads[key].add(source)
    for key, layer in layers.items():
        draws = any(one.get("type") in _RANDOM for one in layer.iter("layer"))
        if draws or (layer.attrib["type"] != "ShapeOf" and not found.isdisjoint(reads[key])):
            found.add(key)
    return [port for port in tensors if port[0] in found]


def _names(port: Element) -> list[str]:
    return [name.replace("\\,", ",") for name in re.split(r"(?<!\\),", port.get("names", "")) if name]


def _describe(layer: Element, port: Element) -> TensorInfo:
    names = _names(port)
    name = layer.attrib["name"] if not names or layer.attrib["name"] in names else names[0]
    if not names and (place := layer.findall("output/port").index(port)):
        name += f".{place}"
    sizes = (int(size.text or -1) for size in port.findall("dim"))
    shape = tuple(size if size >= 0 else None for size in sizes)
    # A port lists no sizes both for a scalar and for an unknown rank.
    scalar = layer.find("data[@shape='']") is not None
    return TensorInfo(name, _DTYPES.get(port.get("precision", "")), shape if shape or scalar else None)


FORMAT = Format("openvino", "OpenVINO IR", (".xml",), read, ("openvino:cpu",), config_suffix=".bin", layers=read_layers)
