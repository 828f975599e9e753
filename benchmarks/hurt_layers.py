"""Plant an outlier channel or a bad range in one layer of a trained model, quantise it, and see where that layer ranks.

ResNet-18 is quantised statically, and runs on crops of scikit-learn's two photographs. MiniLM is quantised dynamically,
as is usual for it, and runs on sentences of Python's own help. Neither has labels, so the metrics are agreement and
cosine.
"""

import json
import logging
import math
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import numpy_helper
from onnxruntime.quantization import (
    CalibrationDataReader,
    QuantType,
    quant_pre_process,
    quantize_dynamic,
    quantize_static,
)
from PIL import Image
from trained import minilm, plain_session, resnet18
from trained.examples import Feed

from normcheck.formats.onnx.proto import add_outputs

SAMPLES, CALIBRATED = 64, 8
MOST_SECONDS = 120
# The factors of each kind of fault, which are drawn on a log scale. A milder fault does less harm than MiniLM's own
# worst layer, and then rightly ranks behind it.
FAULTS = {"outlier": (64, 512), "narrow": (1 / 32, 1 / 12), "wide": (64, 256)}


@dataclass(frozen=True)
class Subject:
    name: str
    model: onnx.ModelProto
    # Empty for dynamic quantisation.
    calibration: list[Feed]
    flags: list[object]
    # For each layer that can have an outlier channel: the layer that undoes it, and the axis of that one's weight.
    undone_by: dict[str, tuple[str, int]]


def hurt_layers(trials: int, seed: int) -> bool:
    logging.disable()
    choose, first, slowest = random.Random(seed), 0, 0.0
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        subjects = _resnet18(folder), _minilm(folder)
        for trial in range(trials):
            subject, kind = subjects[trial % 2], ("outlier", "narrow", "outlier", "wide")[trial // 2 % 4]
            factor = math.exp(choose.uniform(*map(math.log, FAULTS[kind])))
            layer = _plant(subject, kind, factor, choose, folder)
            command = [sys.executable, "-m", "normcheck_cli", "run", folder / "int8.onnx", *subject.flags]
            command += ["--target", "onnxruntime:cpu", "--reference-model", folder / "float.onnx"]
            started = time.monotonic()
            subprocess.run([*command, "--json", folder / "job.json"], capture_output=True, check=False)
            seconds, [run] = time.monotonic() - started, json.loads((folder / "job.json").read_text())["runs"]
            (folder / "job.json").unlink()
            diagnosis = run["diagnosis"] or {"layers": [], "remedy": None, "message": run["message"]}
            names = [one["node"] for one in diagnosis["layers"]]
            rank = names.index(layer) + 1 if layer in names else None
            first, slowest = first + (rank == 1 and seconds < MOST_SECONDS), max(slowest, seconds)
            print(
                f"rank {rank} of {len(names):2} {seconds:4.0f} s  load {os.getloadavg()[0]:.1f}  {subject.name:8} "
                f"{kind:7} x{factor:<6.3g} {layer}\n    {run['outcome']}: {diagnosis['message']}",
                flush=True,
            )
    print(f"first, within {MOST_SECONDS} s, in {first} of {trials}; the slowest whole run took {slowest:.0f} s")
    return first >= 0.9 * trials


def _plant(subject: Subject, kind: str, factor: float, choose: random.Random, folder: Path) -> str:
    """Write `float.onnx` and `int8.onnx`, and give the name of the layer that has the fault."""
    model, options = onnx.ModelProto(), {}
    model.CopyFrom(subject.model)
    nodes = {node.name: node for node in model.graph.node}
    weights = {weight.name: weight for weight in model.graph.initializer}
    weighted = [n.name for n in nodes.values() if n.op_type in ("Conv", "Gemm", "MatMul") and n.input[1] in weights]
    layer = nodes[choose.choice(list(subject.undone_by) if kind == "outlier" else weighted)]
    # The range is that of the layer's result or, where those are dynamic, of its weights.
    if subject.calibration:
        readers = [node for node in nodes.values() if layer.output[0] in node.input]
        # The quantiser folds a Relu into the range of the layer before it.
        tensor = readers[0].output[0] if [node.op_type for node in readers] == ["Relu"] else layer.output[0]
        values = _values(model, tensor, subject.calibration)
    else:
        tensor, values = layer.input[1], numpy_helper.to_array(weights[layer.input[1]])
    if kind == "outlier":
        # The strongest channel, since a dead one would be no outlier at any factor.
        channel = np.unravel_index(np.abs(values).argmax(), values.shape)[1]
        other, axis = subject.undone_by[layer.name]
        is_conv = layer.op_type == "Conv"
        for node, its_axis, by in ((layer, 0 if is_conv else 1, factor), (nodes[other], axis, 1 / factor)):
            _scale(weights[node.input[1]], its_axis, channel, by)
            if its_axis == (0 if is_conv else 1):
                adding = node if is_conv else next(one for one in nodes.values() if node.output[0] in one.input)
                _scale(next(weights[name] for name in reversed(adding.input) if name in weights), 0, channel, by)
    else:
        low, high = (np.array(end * factor, np.float32) for end in (min(values.min(), 0), values.max()))
        options = {"TensorQuantOverrides": {tensor: [{"rmin": low, "rmax": high}]}}
    onnx.save(model, source := folder / "float.onnx")
    feeds, path = iter(subject.calibration), folder / "int8.onnx"

    class Reader(CalibrationDataReader):
        def get_next(self) -> Feed | None:
            return next(feeds, None)

    # Both have weights whose integer sums cannot saturate on x86 without VNNI.
    if subject.calibration:
        quantize_static(source, path, Reader(), per_channel=True, reduce_range=True, extra_options=options)
    else:
        quantize_dynamic(source, path, weight_type=QuantType.QUInt8, extra_options=options)
    return layer.name


def _scale(weight: onnx.TensorProto, axis: int, channel: int, factor: float) -> None:
    array = numpy_helper.to_array(weight).copy()
    np.moveaxis(array, axis, 0)[channel] *= factor
    weight.CopyFrom(numpy_helper.from_array(array, weight.name))


def _values(model: onnx.ModelProto, tensor: str, feeds: list[Feed]) -> np.ndarray:
    add_outputs(model.graph, [tensor])
    session = plain_session(model.SerializeToString())
    model.graph.output.pop()
    return np.concatenate([session.run([tensor], feed)[0] for feed in feeds])


def _resnet18(folder: Path) -> Subject:
    from sklearn.datasets import load_sample_images

    choose, photographs, crops = random.Random(0), load_sample_images().images, []
    for number in range(SAMPLES + CALIBRATED):
        photograph, side = Image.fromarray(photographs[number % 2]), choose.randint(160, 427)
        left, top = (choose.randint(0, size - side) for size in photograph.size)
        crop = np.asarray(photograph.resize((224, 224), box=(left, top, left + side, top + side))) / 255
        crops.append(((crop - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(2, 0, 1).astype(np.float32))
    np.savez(folder / "crops.npz", image=np.stack(crops[:SAMPLES]))
    quant_pre_process(resnet18(), folder / "folded.onnx", skip_symbolic_shape=True)
    blocks = [f"layer{layer}.{block}" for layer in range(1, 5) for block in range(2)]
    return Subject(
        "resnet18",
        onnx.load(folder / "folded.onnx"),
        [{"image": crop[None]} for crop in crops[SAMPLES:]],
        ["--dataset", folder / "crops.npz", "--metric", "agreement"],
        {f"{block}.conv1": (f"{block}.conv2", 1) for block in blocks},
    )


def _minilm(folder: Path) -> Subject:
    text = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{40,110}\.", text)))
    sentences = random.Random(0).sample(sentences, SAMPLES)
    (folder / "sentences.jsonl").write_text("".join(f"{json.dumps({'text': one})}\n" for one in sentences))
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    undone_by = {}
    for layer in range(6):
        query, key, value = (f"/encoder/layer.{layer}/attention/self/{x}/MatMul" for x in ("query", "key", "value"))
        undone_by |= {query: (key, 1), key: (query, 1)}
        undone_by[value] = f"/encoder/layer.{layer}/attention/output/dense/MatMul", 0
    flags = ["--dataset", folder / "sentences.jsonl", "--tokenizer", path, "--metric", "cosine"]
    return Subject("minilm", onnx.load(minilm()), [], flags, undone_by)
