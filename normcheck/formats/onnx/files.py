"""The files that an ONNX model names. A runtime would open them with its user's rights."""

from collections.abc import Iterator
from pathlib import PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING, Any

from normcheck.errors import InputError

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

# In ONNX Runtime's nodes that hold a compiled model, or the path to one.
_CONTEXT_PATHS = ("ep_cache_context", "onnx_model_filename")


def external_data(model: "ModelProto") -> dict[str, int]:
    """The bytes that it needs of each file."""
    from normcheck.formats.onnx.schema import schema

    needed: dict[str, int] = {}
    for part in _parts(model):
        if isinstance(part, schema.NodeProto) and part.op_type == "EPContext":
            _check_context(part)
        if isinstance(part, schema.TensorProto) and part.data_location == part.EXTERNAL:
            entry = {pair.key: pair.value for pair in part.external_data}
            # Runtimes need not agree with this on which of two entries counts.
            if len(entry) < len(part.external_data) or entry.get("basepath"):
                raise InputError(f"it names more than one place for the data of {part.name!r}. Save it again.")
            location = _inside(entry["location"])
            end = int(entry.get("offset", 0)) + int(entry.get("length", 0))
            needed[location] = max(end, needed.get(location, 0))
    return needed


def _parts(message: Any) -> Iterator[Any]:
    """By the schema, so that none is missed: in subgraphs, functions, their defaults, or sparse tensors."""
    yield message
    if message.DESCRIPTOR.name not in ("TensorProto", "ValueInfoProto"):
        for field, value in message.ListFields():
            if field.message_type:
                for part in value if field.is_repeated else [value]:
                    yield from _parts(part)


def _check_context(node: "NodeProto") -> None:
    embedded = all(one.i == 1 for one in node.attribute if one.name == "embed_mode")
    for attribute in node.attribute:
        if attribute.name in _CONTEXT_PATHS[embedded:] and (attribute.s or attribute.ref_attr_name):
            _inside(attribute.s.decode(errors="replace"))


def _inside(location: str) -> str:
    as_windows = PureWindowsPath(location)
    # ONNX Runtime takes a location that starts with "*/" as leave to read its own memory.
    special = location.startswith("*/") or "\0" in location
    if special or as_windows.anchor or ".." in as_windows.parts or not PurePosixPath(location).parts:
        raise InputError(
            f"its external data {location!r} lies outside the model's folder. "
            "Save the model again with its data beside it."
        )
    return location
