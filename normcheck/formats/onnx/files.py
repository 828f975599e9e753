"""The files that an ONNX model names. They must lie in its folder, as a runtime opens them with its user's rights."""

from pathlib import PurePosixPath, PureWindowsPath

from onnx import ModelProto, NodeProto, TensorProto

from normcheck.errors import InputError
from normcheck.formats.onnx.proto import parts

# These attributes of ONNX Runtime's EPContext nodes hold a compiled model, or the path to one.
_CONTEXT_PATHS = ("ep_cache_context", "onnx_model_filename")


def external_data(model: ModelProto) -> dict[str, int]:
    """Each file of external data, and the bytes that the model needs of it."""
    needed: dict[str, int] = {}
    for part in parts(model):
        if isinstance(part, NodeProto) and part.op_type == "EPContext":
            _check_context(part)
        if isinstance(part, TensorProto) and part.data_location == part.EXTERNAL:
            entry = {pair.key: pair.value for pair in part.external_data}
            # Runtimes need not agree with this on which of two entries counts.
            if len(entry) < len(part.external_data) or entry.get("basepath"):
                raise InputError(f"it names more than one place for the data of {part.name!r}. Save it again.")
            location = _inside(entry["location"])
            end = int(entry.get("offset", 0)) + int(entry.get("length", 0))
            needed[location] = max(end, needed.get(location, 0))
    return needed


def _check_context(node: NodeProto) -> None:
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
