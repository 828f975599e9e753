"""Transposing and widening weights once. With its optimiser off, a runtime would do that at each step."""

from collections import Counter
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper

from normcheck.formats.onnx.proto import attribute, graphs_in
from normcheck.signature import Array

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)
_PART_ELEMENTS = 2**22


def fold_weights(model: ModelProto, file: Path) -> None:
    """Replace each such node by a weight in `file`, beside which the model's external data lies. No value changes."""
    graph = model.graph
    stored = {one.name: one for one in graph.initializer if one.external_data and one.data_type in _FLOATS}
    final = {value.name for value in (*graph.input, *graph.output)}
    with file.open("wb", buffering=0) as folded:
        for node in list(graph.node):
            widens = node.op_type == "Cast" and attribute(node, "to", 0) == TensorProto.FLOAT
            if (widens or node.op_type == "Transpose") and node.input[0] in stored and node.output[0] not in final:
                order = next((one.ints[:] for one in node.attribute if one.name == "perm"), None)
                array = _mapped(stored[node.input[0]], file.parent)
                array, dtype = (array, np.dtype(np.float32)) if widens else (array.transpose(order), array.dtype)
                made = graph.initializer.add(name=node.output[0], dims=array.shape, data_location=TensorProto.EXTERNAL)
                made.data_type = helper.np_dtype_to_tensor_dtype(dtype)
                # Runtimes map a weight only if it starts on a page.
                start = folded.seek(-(-folded.tell() // 4096) * 4096)
                place = {"location": file.name, "offset": start, "length": array.size * dtype.itemsize}
                for key, value in place.items():
                    made.external_data.add(key=key, value=str(value))
                for part in np.array_split(np.atleast_1d(array), -(-array.size // _PART_ELEMENTS) or 1):
                    np.ascontiguousarray(part, dtype).tofile(folded)
                stored[made.name] = made
                graph.node.remove(node)
    uses = Counter(name for part in (graph, *graphs_in(graph.node)) for node in part.node for name in node.input)
    for name, weight in stored.items():
        if not (uses[name] or name in final):
            graph.initializer.remove(weight)


def _mapped(weight: TensorProto, folder: Path) -> Array:
    place = {pair.key: pair.value for pair in weight.external_data}
    dtype = helper.tensor_dtype_to_np_dtype(weight.data_type)
    return np.memmap(folder / place["location"], dtype, "r", int(place.get("offset", 0)), tuple(weight.dims))
