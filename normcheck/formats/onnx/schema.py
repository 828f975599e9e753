"""ONNX's message classes without the rest of its package, whose import takes longer than a whole small run."""

from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from normcheck.signature import Array

# By `TensorProto.DataType`.
_NATIVE = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool",
    10: "float16", 11: "float64", 12: "uint32", 13: "uint64",
}  # fmt: skip
_OWN_FIELDS = {"float32": "float_data", "float64": "double_data", "int32": "int32_data", "int64": "int64_data"}


def _load() -> ModuleType:
    """Protobuf makes one class for each message, so a later `import onnx` gets the same ones."""
    package = find_spec("onnx")
    assert package
    assert package.origin
    spec = spec_from_file_location("onnx.onnx_ml_pb2", Path(package.origin).with_name("onnx_ml_pb2.py"))
    assert spec
    assert spec.loader
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as schema
else:
    schema = _load()
__all__ = ["dtype_name", "schema", "to_array"]


def dtype_name(code: int) -> str:
    """Numpy's name for it, or `str`."""
    if code in _NATIVE or code == schema.TensorProto.STRING:
        return _NATIVE.get(code, "str")
    from onnx.helper import tensor_dtype_to_np_dtype

    return tensor_dtype_to_np_dtype(code).name


def to_array(tensor: "schema.TensorProto") -> Array:
    name = _NATIVE.get(tensor.data_type)
    if name and tensor.HasField("raw_data"):
        return np.frombuffer(tensor.raw_data, np.dtype(name).newbyteorder("<")).reshape(tensor.dims)
    if name in _OWN_FIELDS:
        return np.array(getattr(tensor, _OWN_FIELDS[name]), name).reshape(tensor.dims)
    from onnx import numpy_helper

    return numpy_helper.to_array(tensor)
