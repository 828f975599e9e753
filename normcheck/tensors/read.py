"""Readers of the files that say what shape and type their tensors have. Nothing is ever unpickled."""

import base64
import io
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from onnx import MapProto, OptionalProto, SequenceProto, TensorProto, numpy_helper
from safetensors.numpy import load_file

from normcheck.errors import InputError, quoted
from normcheck.runtimes.values import as_array, from_bfloat16_bits
from normcheck.schema.spec import TensorFile
from normcheck.signature import Array

_CONTAINERS: dict[str, tuple[Any, Callable[[Any], object]]] = {
    "map": (MapProto, numpy_helper.to_dict),
    "optional": (OptionalProto, numpy_helper.to_optional),
    "sequence": (SequenceProto, numpy_helper.to_list),
}


@dataclass(frozen=True)
class Entry:
    """One tensor of a file, with what the file says of its place."""

    array: Array
    name: str | None = None
    position: int | None = None


def read_tensors(file: TensorFile, path: Path) -> list[list[Entry]]:
    """The file's sets. Only Polygraphy's files hold more than one."""
    try:
        sets = [[replace(one, array=_native(one.array)) for one in found] for found in READERS[file.suffix](file, path)]
    except InputError:
        raise
    except Exception as error:  # parsers fail on damaged bytes in every way there is
        if re.search("pickle|Python objects", str(error)):
            error = ValueError("it holds Python objects, or is no numpy file; save plain arrays")
        raise InputError(f"{file.filename} is not a readable {file.suffix} file: {error}") from None
    if not (sets and all(sets)):
        raise InputError(f"{file.filename} holds no tensor.")
    if file.name and file.suffix != ".json":
        if len(sets[0]) > 1:
            raise InputError(f"{file.filename} holds {len(sets[0])} tensors; give it without '{file.name}='.")
        sets = [[Entry(sets[0][0].array, file.name)]]
    return sets


def read_container(file: TensorFile, path: Path, kind: str) -> Array | None:
    """The sequence, map or optional in a `.pb` file. None if it holds none, but perhaps a tensor."""
    message, convert = _CONTAINERS[kind]
    try:
        proto = message.FromString(path.read_bytes())
        is_typed = proto.key_type and proto.HasField("values") if kind == "map" else proto.elem_type
        # A tensor's bytes may parse as anything, but then leave fields that are unknown.
        return as_array(convert(proto)) if is_typed and not UnknownFieldSet(proto) else None
    except (DecodeError, LookupError, TypeError, ValueError):
        return None


def position_in_name(file: TensorFile) -> int | None:
    """The number in a name such as `input_0.pb`. ONNX's test layout numbers tensors in the model's order."""
    return _number(r"(?:input|output)_(\d+)", PurePosixPath(file.filename).stem.lower())


def _native(array: Array) -> Array:
    if array.dtype.kind in "OS":
        return array.astype(str)
    # numpy writes bfloat16 into its files as two bytes of no type.
    if array.dtype.name in ("bfloat16", "void16"):
        return from_bfloat16_bits(array)
    return np.asarray(array, dtype=array.dtype.newbyteorder("="), order="C")


def _read_numpy(file: TensorFile, path: Path) -> list[list[Entry]]:
    content = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(content, np.ndarray):
        return [[Entry(content)]]
    with content:
        # np.savez(file, a, b) names its arrays arr_0 and arr_1.
        return [[Entry(np.asarray(content[key]), key, _number(r"arr_(\d+)", key)) for key in content.files]]


def _read_onnx(file: TensorFile, path: Path) -> list[list[Entry]]:
    tensor = TensorProto.FromString(path.read_bytes())
    if tensor.data_location == tensor.EXTERNAL:
        raise ValueError("its data lies in another file; save it with the data inside")
    return [[Entry(numpy_helper.to_array(tensor), tensor.name or None, position_in_name(file))]]


def _read_safetensors(file: TensorFile, path: Path) -> list[list[Entry]]:
    return [[Entry(array, name) for name, array in load_file(path).items()]]


def _read_polygraphy(file: TensorFile, path: Path) -> list[list[Entry]]:
    """Read the JSON that Polygraphy saves.

    `--save-inputs` writes a list of sets. `--save-outputs` writes one such list for each runner.
    """
    content = json.loads(path.read_bytes())
    try:
        if isinstance(content, dict) and "lst" in content:
            runners = dict(content["lst"])
            chosen = [name for name in runners if name.startswith(file.name or "")]
            if len(chosen) != 1:
                raise InputError(
                    f"{file.filename} holds the outputs of {quoted(runners)}. "
                    f"Choose one by the start of its name: RUNNER={file.filename}."
                )
            sets = [{name: lazy["values"] for name, lazy in one["outputs"].items()} for one in runners[chosen[0]]]
        else:
            sets = content if isinstance(content, list) else [content]
        return [[Entry(_decode(tensor), name) for name, tensor in tensors.items()] for tensors in sets]
    except (KeyError, TypeError, AttributeError):
        raise ValueError("it is not what Polygraphy's --save-inputs or --save-outputs writes") from None


def _decode(tensor: dict[str, Any]) -> Array:
    array: Array = np.lib.format.read_array(io.BytesIO(base64.b64decode(tensor["array"])), allow_pickle=False)
    return array


def _number(pattern: str, text: str) -> int | None:
    match = re.fullmatch(pattern, text)
    return int(match[1]) if match else None


READERS: dict[str, Callable[[TensorFile, Path], list[list[Entry]]]] = {
    ".npy": _read_numpy,
    ".npz": _read_numpy,
    ".pb": _read_onnx,
    ".safetensors": _read_safetensors,
    ".json": _read_polygraphy,
}
