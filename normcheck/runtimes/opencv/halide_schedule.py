"""Checks of a Halide schedule. OpenCV ignores a missing file, and every entry for a layer that the net lacks."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from normcheck.errors import InputError, quoted, suggest
from normcheck.runtimes.prototext import read_text

_DIRECTIVES = (
    "split", "reorder", "fuse", "parallel", "unroll", "vectorize", "store_at", "compute_at", "compute_root",
    "gpu_blocks", "gpu_threads",
)  # fmt: skip
_LISTS = ("reorder", "gpu_blocks", "gpu_threads")
# Halide functions that layers define beside their own.
_STAGE_SUFFIXES = ("_constant_exterior", "_padded_sq")
_STAGES = {"dilated_input", "expInput", "sq"}
# For these, the format's reader knows the names that OpenCV gives the layers.
_NAMED_FORMATS = {"caffe", "darknet", "torch7"}


def check_file(path: Path, model_format: str, layers: Collection[str]) -> None:
    """Refuse a schedule that is malformed, or made for another net. This runs in the parent."""
    import yaml

    try:
        document = yaml.safe_load(_body(path))
    except yaml.YAMLError as error:
        raise InputError(f"it is not YAML ({' '.join(str(error).split())}). Correct the schedule.") from None
    entries = document.get("scheduling") if isinstance(document, dict) else None
    if not (entries and isinstance(entries, dict)):
        raise InputError("it has no 'scheduling' section with an entry for a layer, so it is no Halide schedule.")
    if model_format in _NAMED_FORMATS:
        check_names(map(str, entries), layers)
    patterns = document.get("patterns")
    for name, entry in entries.items():
        _check_entry(name, entry, patterns if isinstance(patterns, dict) else {})


def check_names(entries: Iterable[str], layers: Collection[str]) -> None:
    known = {*layers, *_STAGES, *(layer + suffix for layer in layers for suffix in _STAGE_SUFFIXES)}
    if foreign := [name for name in entries if name not in known]:
        raise InputError(
            f"the schedule names {quoted(foreign, 3)}, which this net does not have, and OpenCV would ignore that. "
            f"Use the net's own schedule, or correct {foreign[0]!r}: {suggest(foreign[0], sorted(layers))}"
        )


def for_opencv(path: Path) -> str:
    """The file's text with the first line by which OpenCV tells its syntax."""
    body = _body(path)
    return body.lstrip() if body.lstrip().startswith("{") else "%YAML:1.0\n" + body


def _body(path: Path) -> str:
    """The schedule's text without its comments and `%YAML:1.0`.

    That line is not YAML, and OpenCV takes a comment for part of a value before it.
    """
    return re.sub(r"(^%YAML|^#|[ \t]+#).*", "", read_text(path), flags=re.MULTILINE)


def _check_entry(name: str, entry: Any, patterns: dict[str, Any]) -> None:
    where = f"the entry {name!r}"
    if isinstance(entry, dict) and "pattern" in entry:
        pattern = str(entry["pattern"])
        if pattern not in patterns:
            raise InputError(f"{where} uses the undefined pattern {pattern!r}: {suggest(pattern, map(str, patterns))}")
        where, entry = f"the pattern {pattern!r}", patterns[pattern]
    if not (entry and isinstance(entry, dict)):
        raise InputError(f"{where} has no directives. Give it some, or remove it.")
    for directive, value in entry.items():
        if directive not in _DIRECTIVES:
            raise InputError(f"{where} has the unknown directive {directive!r}: {suggest(str(directive), _DIRECTIVES)}")
        if directive in _LISTS and not isinstance(value, list):
            raise InputError(f"{where} has '{directive}: {value}', where OpenCV needs a list. Write [{value}].")
