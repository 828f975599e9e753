"""Calls with bfloat16 tensors. ONNX Runtime's binding converts neither to nor from them, so they go as raw memory."""

import ctypes
from collections.abc import Collection
from typing import Any

import numpy as np

from normcheck.runtimes.values import from_bfloat16_bits, to_bfloat16_bits
from normcheck.signature import Array, Tensors

_BFLOAT16 = 16  # of TensorProto.DataType


def names_in(session: Any) -> set[str]:
    return {value.name for value in (*session.inputs_meta, *session.outputs_meta) if value.type == "tensor(bfloat16)"}


def run(session: Any, inputs: Tensors, outputs: list[str], narrow: Collection[str]) -> Tensors:
    """Infer, with the `narrow` tensors as float32 on this side."""
    from onnxruntime.capi._pybind_state import OrtDevice, OrtValue

    host = OrtDevice(OrtDevice.cpu(), OrtDevice.default_memory(), 0)
    # The runtime's values do not keep these alive.
    arrays = {name: to_bfloat16_bits(x) if name in narrow else np.asarray(x, order="C") for name, x in inputs.items()}
    feed = {
        name: OrtValue.ortvalue_from_numpy_with_onnx_type(array, _BFLOAT16)
        if name in narrow
        else OrtValue.ortvalue_from_numpy(array, host)
        for name, array in arrays.items()
    }
    values = zip(outputs, session.run_with_ort_values(feed, outputs, None), strict=True)
    return {name: _widened(value) if name in narrow else np.array(value.numpy()) for name, value in values}


def _widened(value: Any) -> Array:
    content = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return from_bfloat16_bits(np.frombuffer(content, np.uint16).reshape(value.shape()))
