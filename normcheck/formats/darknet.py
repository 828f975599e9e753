"""Darknet nets: a cfg, and its weights. The files name no layer, so the names are those that OpenCV gives."""

import math
import struct
from dataclasses import dataclass, field
from pathlib import Path

from normcheck.errors import InputError
from normcheck.formats.base import Format, ModelInfo
from normcheck.runtimes.prototext import read_text
from normcheck.signature import Signature, TensorInfo

_Shape = tuple[int, int, int]
_STEMS = {
    "convolutional": "conv", "connected": "fullyConnected", "maxpool": "pool", "dropout": "identity",
    "cost": "identity",
}  # fmt: skip


@dataclass
class _Section:
    kind: str
    settings: dict[str, str] = field(default_factory=dict)

    def number(self, key: str, default: int | None = None) -> int:
        text = self.settings.get(key, str(default)).partition("#")[0]
        if not text.lstrip("-").isdecimal():
            raise ValueError(f"a [{self.kind}] section needs a whole number for {key!r}")
        return int(text)

    def sources(self, place: int) -> list[int]:
        """The sections that this one reads; -1 is the input."""
        named = self.settings.get("layers" if self.kind == "route" else "from", "").partition("#")[0]
        places = [int(text) + (place if int(text) < 0 else 0) for text in named.split(",") if text]
        if not all(0 <= other < place for other in places) or (self.kind == "route" and not places):
            raise ValueError(f"a [{self.kind}] section names no layer before it: {named!r}")
        return places if self.kind == "route" else [place - 1, *places]


def read_cfg(path: Path, config: Path | None) -> ModelInfo:
    return _describe(path, config)


def read_weights(path: Path, config: Path | None) -> ModelInfo:
    if config is None:
        raise InputError("it holds only a Darknet net's weights. Give its .cfg file with --config.")
    try:
        return _describe(config, path)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"its --config is not a readable Darknet cfg ({error}). Give the net's own.") from None


def _describe(cfg: Path, weights: Path | None) -> ModelInfo:
    net, *sections = _sections(cfg)
    shapes = {-1: (net.number("channels", 3), net.number("height", 416), net.number("width", 416))}
    inner: list[str] = []
    unread: dict[int, str] = {}
    floats = counter = 0
    for place, section in enumerate(sections):
        sources = section.sources(place)
        shapes[place] = _shape(section, [shapes[source] for source in sources])
        floats += _weight_count(section, shapes[sources[0]], shapes[place][0])
        names, counter = _names(section, len(sources), counter)
        inner += names
        unread = {other: name for other, name in unread.items() if other not in sources} | {place: names[-1]}
    if weights:
        _check_weights(weights, floats)
    return ModelInfo(
        Signature(
            (TensorInfo("data", "float32", (1, *shapes[-1]), "NCHW"),),
            tuple(TensorInfo(name, "float32") for name in unread.values()),
        ),
        inner={name: TensorInfo(name, "float32") for name in inner},
        config_bytes=0 if weights else 4 * floats,
        shapes_are_defaults=True,
    )


def _sections(path: Path) -> list[_Section]:
    """The sections of a cfg file.

    `configparser` cannot read them: sections repeat, and Darknet drops every space.
    """
    sections: list[_Section] = []
    for number, spaced in enumerate(read_text(path).split("\n"), 1):
        line = "".join(spaced.split())
        if not line or line[0] in "#;":
            continue
        if line[0] == "[" and "]" in line:
            sections.append(_Section(line[1 : line.index("]")]))
        elif "=" in line and sections:
            key, _, value = line.partition("=")
            if value:
                sections[-1].settings[key] = value
        else:
            raise ValueError(f"line {number} is neither a [section] nor a key=value in one")
    if len(sections) < 2 or sections[0].kind != "net":
        raise ValueError("it needs a [net] section and then a layer")
    return sections


def _shape(section: _Section, taken: list[_Shape]) -> _Shape:
    channels, height, width = taken[0]

    def windowed(channels: int, size: int, padding: int, stride: int) -> _Shape:
        return channels, (height + padding - size) // stride + 1, (width + padding - size) // stride + 1

    if any(section.number(key, 1) < 1 for key in ("stride", "groups")):
        raise ValueError(f"a [{section.kind}] section has a stride or groups below 1")
    match section.kind:
        case "convolutional":
            size = section.number("size")
            padding = size // 2 if section.number("pad", 0) else section.number("padding", 0)
            return windowed(section.number("filters"), size, 2 * padding, section.number("stride", 1))
        case "maxpool":
            size = section.number("size", 2)
            return windowed(channels, size, section.number("padding", size - 1), section.number("stride", 2))
        case "connected":
            return section.number("output", 1), 1, 1
        case "avgpool":
            return channels, 1, 1
        case "crop":
            return channels, section.number("crop_height"), section.number("crop_width")
        case "route":
            return sum(shape[0] for shape in taken) // section.number("groups", 1), height, width
        case "reorg":
            stride = section.number("stride", 2)
            return channels * stride**2, height // stride, width // stride
        case "upsample":
            return channels, height * section.number("stride", 1), width * section.number("stride", 1)
        case "scale_channels":
            return taken[-1]
    return taken[0]


def _weight_count(section: _Section, taken: _Shape, channels: int) -> int:
    if section.kind == "convolutional":
        each = taken[0] // section.number("groups", 1) * section.number("size") ** 2
    elif section.kind == "connected":
        each = math.prod(taken)
    else:
        return 0
    # A bias, and for batch normalisation a scale, a mean and a variance.
    return channels * (each + (4 if section.number("batch_normalize", 0) == 1 else 1))


def _names(section: _Section, sources: int, counter: int) -> tuple[list[str], int]:
    """The section's layers, and the count by which OpenCV numbers the next one."""
    steps = [[_STEMS.get(section.kind, section.kind)]]
    if section.kind in ("convolutional", "connected") and section.number("batch_normalize", 0) == 1:
        steps[0].append("bn")
    elif section.kind in ("region", "yolo"):
        steps[0].insert(0, "permute")
    elif section.kind == "crop" and not section.number("noadjust", 0):
        steps.append(["adjust_crop"])
    elif section.kind == "route":
        steps = [["slice"]] * sources if section.number("groups", 1) > 1 else []
        steps = [*steps, ["concat"]] if sources > 1 else steps or [["identity"]]
    names = [
        "detection_out" if stem == "region" else f"{stem}_{number}"
        for number, stems in enumerate(steps, counter)
        for stem in stems
    ]
    counter += len(steps)
    if (activation := section.settings.get("activation", "linear")) != "linear":
        names.append(f"{activation}_{counter}")
    return names, counter


def _check_weights(path: Path, floats: int) -> None:
    """Refuse a weights file that is too short for the net.

    OpenCV reads past its end, and computes with whatever was in memory.
    """
    with path.open("rb") as file:
        major, minor = struct.unpack("<2i", file.read(8).ljust(8, b"\0"))
    if not (0 <= major <= 1000 and 0 <= minor <= 1000):
        raise InputError("the weights file does not begin as Darknet's do. Download it again.")
    # The header's count of images seen grew from four bytes to eight in version 0.2.
    needed = (20 if major * 10 + minor >= 2 else 16) + 4 * floats
    if (size := path.stat().st_size) < needed:
        raise InputError(
            f"the weights file has {size:,} bytes and the cfg needs {needed:,}: it is truncated, or belongs to "
            "another cfg. Give the pair that was published together."
        )


_REFERENCES = ("opencv:cpu,optimize=false",)
FORMATS = (
    Format("darknet", "Darknet", (".weights",), read_weights, _REFERENCES, ".cfg", by_content=False),
    Format("darknet", "Darknet", (".cfg",), read_cfg, _REFERENCES, ".weights", by_content=False),
)
