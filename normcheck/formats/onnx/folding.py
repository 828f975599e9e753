"""Transposing and widening weights once. With its optimiser off, a runtime would do that at each step."""

import math
from collections import Counter
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper

from normcheck.formats.onnx.proto import attribute, graphs_in
from normcheck.signature import Array

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)


def fold_weights(model: ModelProto, file: Path) -> None:
    """Replace each such node by a weight in `file`, beside which the model's external data lies. No value changes."""
    graph = model.graph
    stored = {one.name: one for one in graph.initializer if one.external_data and one.data_type in _FLOATS}
    final = {value.name for value in (*graph.input, *graph.output)}
    with file.open("wb", buffering=0) as folded:
        for node in list(graph.node):
            widens = node.op_type == "Cast" and attribute(node, "to", 0) == TensorProto.FLOAT
            if (widens or node.op_type == "Transpose") and node.input[0] in stored and node.output[0] not in final:
                array = _read(stored[node.input[0]], file.parent)
                order = next((one.ints[:] for one in node.attribute if one.name == "perm"), None)
                array = array.astype(np.float32) if widens else array.transpose(order)
                made = graph.initializer.add(name=node.output[0], dims=array.shape, data_location=TensorProto.EXTERNAL)
                made.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
                # Runtimes map a weight only if it starts on a page.
                start = folded.seek(-(-folded.tell() // 4096) * 4096)
                for key, value in {"location": file.name, "offset": start, "length": array.nbytes}.items():
                    made.external_data.add(key=key, value=str(value))
                np.ascontiguousarray(array).tofile(folded)
                stored[made.name] = made
                graph.node.remove(node)
    uses = Counter(name for part in (graph, *graphs_in(graph.node)) for node in part.node for name in node.input)
    for name, weight in stored.items():
        if not (uses[name] or name in final):
            graph.initializer.remove(weight)


def _read(weight: TensorProto, folder: Path) -> Array:
    place = {pair.key: pair.value for pair in weight.external_data}
    dtype, count = helper.tensor_dtype_to_np_dtype(weight.data_type), math.prod(weight.dims)
    return np.fromfile(folder / place["location"], dtype, count, offset=int(place.get("offset", 0))).reshape(
        weight.dims
    )
