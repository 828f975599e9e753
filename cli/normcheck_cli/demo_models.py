"""The demo's models. They are small, and built here, so that it downloads nothing."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit

from normcheck.signature import Tensors

_IMAGE: list[int | str] = ["batch", 3, 32, 32]


def classifier(folder: Path, layers: int) -> Path:
    """A small convolutional net that every runtime gets right. Each layer makes it slower."""
    random = np.random.default_rng(0)
    nodes, weights, last = [], {"dense": random.normal(0, 0.3, (32, 10))}, "image"
    for layer in range(1, layers + 1):
        weights[f"kernel{layer}"] = random.normal(0, 0.1, (32, 3 if layer == 1 else 32, 3, 3))
        nodes += [
            helper.make_node("Conv", [last, f"kernel{layer}"], [f"features{layer}"], f"conv{layer}", pads=[1] * 4),
            helper.make_node("Relu", [f"features{layer}"], [last := f"active{layer}"], f"relu{layer}"),
        ]
    nodes += [
        helper.make_node("GlobalMaxPool", [last], ["pooled"], "pool"),
        helper.make_node("Flatten", ["pooled"], ["flat"], "flatten"),
        helper.make_node("MatMul", ["flat", "dense"], ["logits"], "classify"),
    ]
    return _save(folder / f"{layers}-layers" / "classifier.onnx", nodes, weights, _IMAGE, ["batch", 10])


def upscaler(folder: Path, mode: str) -> Path:
    """A model that enlarges a picture. A "cubic" one must ignore pixels outside it, and OpenVINO 2026.5 does not."""
    cubic = {"cubic_coeff_a": -0.5, "exclude_outside": 1} if mode == "cubic" else {}
    resize = helper.make_node("Resize", ["mixed", "", "scales"], ["large"], "upscale", mode=mode)
    resize.attribute.extend(helper.make_attribute(name, value) for name, value in cubic.items())
    nodes = [
        helper.make_node("Conv", ["image", "widen"], ["features"], "widen", pads=[1] * 4),
        helper.make_node("Sigmoid", ["features"], ["active"], "activate"),
        helper.make_node("Conv", ["active", "mix"], ["mixed"], "mix"),
        resize,
        helper.make_node("Conv", ["large", "sharpen"], ["sharp"], "sharpen", pads=[1] * 4),
        helper.make_node("Tanh", ["sharp"], ["picture"], "squash"),
    ]
    random = np.random.default_rng(1)
    shapes = {"widen": (8, 3, 3, 3), "mix": (3, 8, 1, 1), "sharpen": (3, 3, 3, 3)}
    weights = {name: random.normal(0, 0.3, shape) for name, shape in shapes.items()}
    weights["scales"] = np.array([1.0, 1, 2, 2])
    return _save(folder / mode / "upscaler.onnx", nodes, weights, [1, 3, 16, 16], [1, 3, 32, 32])


def attention(folder: Path) -> Path:
    """One head of self-attention."""
    nodes = [
        *(helper.make_node("MatMul", ["tokens", f"to_{part}"], [part], part) for part in ("query", "key", "value")),
        helper.make_node("Transpose", ["key"], ["keys"], "transpose", perm=[0, 2, 1]),
        helper.make_node("MatMul", ["query", "keys"], ["scores"], "score"),
        helper.make_node("Softmax", ["scores"], ["shares"], "softmax", axis=2),
        helper.make_node("MatMul", ["shares", "value"], ["context"], "gather"),
    ]
    random = np.random.default_rng(2)
    weights = {f"to_{part}": random.normal(0, 0.05, (128, 128)) for part in ("query", "key", "value")}
    return _save(folder / "attention.onnx", nodes, weights, [1, 128, 128], [1, 128, 128])


def conversion(folder: Path) -> list[Path]:
    """A model as it is deployed, and then its two originals. The step between those took another epsilon."""
    random = np.random.default_rng(3)
    weights = {"embed": random.normal(0, 0.01, (16, 32)), "gain": np.ones(32), "head": random.normal(0, 0.3, (32, 4))}

    def write(name: str, epsilon: float, operator: str) -> Path:
        nodes = [
            helper.make_node("MatMul", ["frames", "embed"], ["embedded"], "embed"),
            helper.make_node("LayerNormalization", ["embedded", "gain"], ["normal"], "normalise", epsilon=epsilon),
            helper.make_node("Tanh", ["normal"], ["active"], "activate"),
            helper.make_node(operator, ["active", "head"], ["scores"], "score"),
        ]
        return _save(folder / name, nodes, weights, [8, 16], [8, 4])

    steps = (("tagger.onnx", 1e-3, "Gemm"), ("exported.onnx", 1e-3, "MatMul"), ("trained.onnx", 1e-5, "MatMul"))
    return [write(*step) for step in steps]


def quantisation(folder: Path) -> tuple[Path, Path, Path]:
    """A classifier at 8 bits with one scale far too coarse, its float original, and a data set of noisy points."""
    random = np.random.default_rng(4)
    centres, labels = random.normal(0, 1, (10, 24)), random.integers(0, 10, 1000)
    points = centres[labels] + random.normal(0, 1, (len(labels), 24))
    weights = {"first": random.normal(0, 0.2, (24, 64)), "second": random.normal(0, 0.15, (64, 64))}
    hidden = np.maximum(points @ weights["first"], 0)
    last = np.maximum(hidden @ weights["second"], 0)
    weights["third"] = np.linalg.lstsq(last, np.eye(10)[labels])[0].astype(np.float64)
    ranges = {"first": np.abs(points).max(), "second": hidden.max(), "third": last.max()}
    spans = {layer: np.abs(weight).max() * (60 if layer == "second" else 1) for layer, weight in weights.items()}
    np.savez(samples := folder / "points.npz", points=points.astype(np.float32), label=labels)

    def write(name: str, *, quantised: bool) -> Path:
        nodes, scales, tensor = [], {}, "points"
        for layer in weights:
            operands = [tensor, layer]
            for at, largest in enumerate((ranges[layer], spans[layer]) if quantised else ()):
                given, scales[scale := f"{layer}.scale{at}"] = operands[at], np.array(largest / 127)
                operands[at] = f"{given}.rounded"
                nodes.append(helper.make_node("QuantizeLinear", [given, scale, "zero"], [f"{given}.q"]))
                nodes.append(helper.make_node("DequantizeLinear", [f"{given}.q", scale, "zero"], [operands[at]]))
            tensor = "scores" if layer == "third" else f"{layer}.sum"
            nodes.append(helper.make_node("MatMul", operands, [tensor], f"{layer}_layer"))
            if layer != "third":
                nodes.append(helper.make_node("Relu", [tensor], [tensor := f"{layer}.active"], f"{layer}_relu"))
        zero = {"zero": np.array(0, np.int8)} if quantised else {}
        return _save(folder / name, nodes, weights | scales | zero, ["batch", 24], ["batch", 10])

    return write("sorter.int8.onnx", quantised=True), write("sorter.onnx", quantised=False), samples


_DECODER = """
<ir_version: 9, opset_import: ["" : 19]>
storyteller (int64[1, new] input_ids, float[1, 1, past, 32] "past_key_values.0.key",
             float[1, 1, past, 32] "past_key_values.0.value")
    => (float[1, new, 16] logits, float[1, 1, total, 32] "present.0.key", float[1, 1, total, 32] "present.0.value")
    <int64 zero = {0}, int64 one = {1}, int64[1] second = {1}, float open = {0}, float shut = {-10000}>
{
    words = Gather(embed, input_ids)
    tokens = Unsqueeze(words, second)
    query = MatMul(tokens, to_query)
    key = MatMul(tokens, to_key)
    "present.0.key" = Concat<axis = 2>("past_key_values.0.key", key)
    "present.0.value" = Concat<axis = 2>("past_key_values.0.value", tokens)
    held = Shape<start = 2, end = 3>("past_key_values.0.key")
    all = Shape<start = 2, end = 3>("present.0.key")
    first = Squeeze(held)
    end = Squeeze(all)
    places = Range(first, end, one)
    rows = Unsqueeze(places, second)
    columns = Range(zero, end, one)
    seen = LessOrEqual(columns, rows)
    mask = Where(seen, open, shut)
    keys = Transpose<perm = [0, 1, 3, 2]>("present.0.key")
    scores = MatMul(query, keys)
    masked = Add(scores, mask)
    shares = Softmax(masked)
    context = MatMul(shares, "present.0.value")
    mixed = Add(tokens, context)
    flat = Squeeze(mixed, second)
    logits = MatMul(flat, head)
}
"""
_WORDS = "the a cat dog bird sat ran flew on under over mat hill roof and then".split()  # noqa: SIM905


def storyteller(folder: Path) -> tuple[Path, Path]:
    """A decoder of one layer with a cache, and its tokenizer. Its weights are random, and so are its stories."""
    random, model = np.random.default_rng(5), onnx.parser.parse_model(_DECODER)
    shapes = {"embed": (16, 32), "to_query": (32, 32), "to_key": (32, 32), "head": (32, 16)}
    for name, shape in shapes.items():
        values = random.normal(0, 1 if name == "embed" else 0.1 if name != "head" else 0.4, shape)
        model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    (folder := folder / "storyteller").mkdir()
    onnx.save(model, folder / "storyteller.onnx")
    tokenizer = Tokenizer(WordLevel({word: number for number, word in enumerate(_WORDS)}, "the"))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder / "storyteller.onnx", folder / "tokenizer.json"


def _save(
    path: Path,
    nodes: Sequence[onnx.NodeProto],
    weights: Tensors,
    input_shape: Sequence[int | str],
    output_shape: Sequence[int | str],
) -> Path:
    graph = helper.make_graph(
        nodes,
        path.stem,
        [helper.make_tensor_value_info(nodes[0].input[0], TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, output_shape)],
        [numpy_helper.from_array(x.astype("f4") if x.dtype.kind == "f" else x, name) for name, x in weights.items()],
    )
    path.parent.mkdir(exist_ok=True)
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)]), path)
    return path
