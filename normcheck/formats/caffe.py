"""Caffe nets: a prototxt, and a caffemodel if any layer has weights. Field numbers are those of `caffe.proto`."""

from pathlib import Path

from google.protobuf.message import DecodeError

from normcheck.errors import InputError, quoted
from normcheck.formats.base import Format, ModelInfo
from normcheck.formats.protobuf import Message
from normcheck.runtimes.prototext import TextMessage
from normcheck.signature import Signature, TensorInfo

# Types in lower case without underscores, which makes the old spelling and the new one alike.
_LEARNED = {
    "batchnorm", "convolution", "convolutiondepthwise", "deconvolution", "embed", "innerproduct", "lstm", "prelu",
    "rnn",
}  # fmt: skip
# A second bottom takes the place of their weights.
_LEARNED_IF_ALONE = {"bias", "scale"}
_DATA = {"data", "dummydata", "hdf5data", "imagedata", "memorydata", "windowdata"}


def read_prototxt(path: Path, config: Path | None) -> ModelInfo:
    return _describe(TextMessage.read(path), config)


def read_caffemodel(path: Path, config: Path | None) -> ModelInfo:
    if config is None:
        raise InputError("it holds only a Caffe net's weights. Give its .prototxt file with --config.")
    try:
        return _describe(TextMessage.read(config), path)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"its --config is not a readable prototxt ({error}). Give the net's deploy file.") from None


def _describe(net: TextMessage, weights: Path | None) -> ModelInfo:
    layers = net.messages("layer", "layers")
    if feeders := [layer.value("name") for layer in layers if _type(layer) in _DATA]:
        raise InputError(f"the prototxt is for training: its layer {feeders[0]!r} reads data. Use the deploy one.")
    inputs = _inputs(net, layers)
    computing = [layer for layer in layers if _type(layer) != "input"]
    known = {info.name for info in inputs}
    # A net does not list its outputs: they are the blobs that nothing reads.
    unread: dict[str, None] = {}
    for layer in computing:
        for bottom in layer.values("bottom"):
            if bottom not in known:
                raise ValueError(f"layer {layer.value('name')!r} reads the blob {bottom!r}, which nothing makes")
            unread.pop(bottom, None)
        known.update(layer.values("top"))
        unread |= dict.fromkeys(layer.values("top"))
    if not (inputs and unread):
        raise ValueError("it has no input or no layer")
    learned = _learned(computing)
    if weights:
        _check_weights(learned, weights)
    read = {bottom for layer in computing for bottom in layer.values("bottom")}
    inner = [name for layer in computing for top in layer.values("top") for name in (top, layer.value("name")) if name]
    return ModelInfo(
        Signature(inputs, tuple(TensorInfo(name, "float32") for name in unread)),
        inner={name: TensorInfo(name, "float32") for name in inner},
        unused_inputs=frozenset(info.name for info in inputs if info.name not in read),
        # Some, if it has learned layers. The signature can be read without them.
        config_bytes=int(bool(learned) and weights is None),
        shapes_are_defaults=True,
    )


def _type(layer: TextMessage) -> str:
    return layer.value("type").lower().replace("_", "")


def _inputs(net: TextMessage, layers: list[TextMessage]) -> tuple[TensorInfo, ...]:
    sizes = net.values("input_dim")
    shapes = [sizes[start : start + 4] for start in range(0, len(sizes), 4)]
    declared = [(net.values("input"), shapes or [shape.values("dim") for shape in net.messages("input_shape")])]
    declared += [
        (layer.values("top"), [shape.values("dim") for shape in layer.message("input_param").messages("shape")])
        for layer in layers
        if _type(layer) == "input"
    ]
    inputs = []
    for names, shapes in declared:
        if len(shapes) not in (0, 1, len(names)):
            raise ValueError(f"it has {len(shapes)} shapes for the inputs {quoted(names)}")
        for place, name in enumerate(names):
            shape = tuple(map(int, shapes[place % len(shapes)])) if shapes else ()
            inputs.append(TensorInfo(name, "float32", shape or None, "NCHW" if len(shape) == 4 else None))
    return tuple(inputs)


def _learned(layers: list[TextMessage]) -> list[str]:
    return [
        layer.value("name")
        for layer in layers
        if _type(layer) in _LEARNED or (_type(layer) in _LEARNED_IF_ALONE and len(layer.values("bottom")) == 1)
    ]


def _check_weights(learned: list[str], weights: Path) -> None:
    """Refuse a net whose weights are missing. OpenCV would load it, and fail or crash later."""
    stored = _layers_with_weights(weights)
    if missing := [name for name in learned if name not in stored]:
        raise InputError(
            f"the caffemodel has no weights for {quoted(missing, 3)}: it is truncated, or belongs to another "
            "prototxt. Give the pair that was published together."
        )


def _layers_with_weights(path: Path) -> set[str]:
    try:
        net = Message(path.read_bytes())
        found = {layer.string(1) for layer in net.messages(100) if layer.has(7)}
        # The two older forms of a layer.
        for layer in net.messages(2):
            if layer.has(6):
                found.add(layer.string(4))
            elif layer.message(1).has(50):
                found.add(layer.message(1).string(1))
    except (DecodeError, TypeError, AttributeError, UnicodeDecodeError):
        raise InputError("the caffemodel is truncated or something else. Download it again.") from None
    return found


_REFERENCES = ("opencv:cpu,optimize=false",)
FORMATS = (
    Format("caffe", "Caffe", (".caffemodel",), read_caffemodel, _REFERENCES, ".prototxt", by_content=False),
    Format("caffe", "Caffe", (".prototxt",), read_prototxt, _REFERENCES, ".caffemodel", by_content=False),
)
