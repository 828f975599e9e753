"""How the value of each kind of flag is typed: from a person's text to a field's value, and back."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from normcheck.errors import InputError, suggest
from normcheck.signature import COMPARABLE, CONTAINERS, TensorInfo

SHA256 = r"^[0-9a-f]{64}$"


@dataclass(frozen=True)
class Codec:
    """The two ways between what is typed after a flag and the value of its field. By default they are the same."""

    # Takes the flag, for error messages, and what was typed. None leaves the field at its default.
    read: Callable[[str, Any], Any] = lambda flag, typed: typed
    write: Callable[[Any], Any] = lambda value: value
    # The type of what is typed, where the field's own type does not imply it.
    typed: type | None = None
    # Gives an item's name, for a repeatable flag whose items a job file overrides name by name.
    item_name: Callable[[str], str] | None = None
    # What a job file's list of values is joined with, and what an empty list stands for.
    separator: str = ","
    empty: str = ""


def split_named(flag: str, texts: Iterable[str], default: str | None) -> Iterator[tuple[str, str]]:
    """Split each `NAME=VALUE` at its last `=`, since a tensor's name may hold one. `default` is for a missing name."""
    seen: dict[str, str] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.rpartition("="))
        if not name and default is None:
            raise InputError(f"{flag} {text} needs a name: write {flag} NAME={value}.")
        name = name or default or ""
        if seen.setdefault(name, value) != value:
            raise InputError(f"{flag} is given twice, as {seen[name]} and {value}. Keep one.")
        yield name, value


def split_label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise InputError(f"write the label {text!r} as KEY=VALUE.")
    return key, value


def before_first_equals(text: str) -> str:
    return text.partition("=")[0]


def before_last_equals(text: str) -> str:
    return text.rpartition("=")[0]


def read_number(flag: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{flag} takes numbers such as 0.001 or 1e-3, not {text!r}.") from None


def some_of(noun: str, known: Sequence[str]) -> Codec:
    """Make the codec of a list of words out of `known`, which may also be typed as `all` or `none`."""

    def read(flag: str, text: str) -> list[str]:
        words = text.lower().replace("-", "_").replace(",", " ").split()
        if words in (["none"], ["all"]):
            return [] if words == ["none"] else list(known)
        for word in words or [""]:
            if word not in known:
                raise InputError(f"{flag}: unknown {noun} {word!r}: {suggest(word, known)}; or 'none' alone.")
        return words

    return Codec(read, lambda words: ",".join(words) or "none", str, empty="none")


def _by_name(item: Codec, default: str | None = None) -> Codec:
    """Make the codec of a dictionary that is typed as one `NAME=VALUE` for each entry."""
    return Codec(
        lambda flag, texts: {name: item.read(flag, text) for name, text in split_named(flag, texts, default)},
        lambda values: [f"{name}={item.write(value)}" for name, value in values.items()],
        item_name=before_last_equals,
        separator=item.separator,
    )


def _joined(values: Iterable[float], separator: str = "x") -> str:
    return separator.join(map(str, values))


def _read_shape(flag: str, text: str) -> list[int]:
    sizes = [size.strip() for size in re.split("[xX,\N{MULTIPLICATION SIGN}]", text.strip("[]()"))] if text else []
    if not all(re.fullmatch("0*[0-9]{1,9}", size) for size in sizes):
        raise InputError(f"{flag} takes sizes such as 224x224, not {text!r}.")
    return [int(size) for size in sizes]


def _read_sides(flag: str, text: str) -> list[int] | None:
    sides = _read_shape(flag, text)
    return sides * 2 if len(sides) == 1 else sides or None


def _read_range(flag: str, text: str) -> tuple[float, float]:
    low, colon, high = text.partition(":")
    if not colon:
        raise InputError(f"{flag} takes LOW:HIGH, such as 0:255, not {text!r}.")
    return read_number(flag, low), read_number(flag, high)


def _read_share(flag: str, text: str) -> float | None:
    if not text:
        return None
    text = text.strip()
    share = read_number(flag, text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if share > 1 and not text.endswith("%"):
        raise InputError(f"{flag} {text} would allow {share:.0%}. Write {share / 100:g} or {text}%; or {share:.0%}.")
    return share


def _read_fractions(flag: str, text: str) -> list[float] | None:
    fractions = (word.partition("/") for word in text.strip("[]()").replace(",", " ").split())
    return [
        read_number(flag, above) / ((read_number(flag, below) or math.nan) if below else 1)
        for above, _, below in fractions
    ] or None


def _read_sweep(flag: str, texts: list[str]) -> list[dict[str, list[int]]]:
    """Give every combination of the named values."""
    axes = {
        name: [_read_shape(flag, value) for value in dict.fromkeys(re.split(r"[,;\s]+", text.strip(",; ")))]
        for name, text in split_named(flag, texts, None)
    }
    if (count := math.prod(map(len, axes.values()))) > 64:
        raise InputError(f"{flag} gives {count} combinations, and 64 is the most.")
    return [dict(zip(axes, point, strict=True)) for point in product(*axes.values())]


def _write_sweep(points: list[dict[str, list[int]]]) -> list[str]:
    names = dict.fromkeys(name for point in points for name in point)
    return [f"{name}={','.join(dict.fromkeys(_joined(p[name]) for p in points if name in p))}" for name in names]


def _read_declaration(name: str, text: str) -> TensorInfo:
    """Read `float32[batch,3,224,?]:NCHW`, as `inspect` shows it. Each of the three parts may be left out."""
    match = re.fullmatch(r"(\w*)\s*(?:\[([\w\s,?.]*)\])?(?:\s*:\s*([A-Za-z]+))?", text, re.ASCII)
    if not match:
        raise InputError(f"write the declaration of {name!r} like float32[1,3,224,224]:NCHW, not {text!r}.")
    dtype, sizes, layout = match[1].lower(), match[2], match[3]
    if dtype and dtype not in (known := COMPARABLE | CONTAINERS | {"bfloat16"}):
        raise InputError(f"unknown type {dtype!r} for {name!r}: {suggest(dtype, sorted(known))}")
    shape = None
    if sizes not in (None, "..."):
        words = re.split(r"[\s,]+|(?<=\d)x(?=\d)", sizes.strip())
        shape = tuple(
            int(word) if word.isdecimal() and len(word) < 19 else None if word == "?" else word
            for word in words
            if word
        )
    return TensorInfo(name, dtype or None, shape, layout and layout.upper())


def _read_sha256(flag: str, text: str) -> str:
    if not re.fullmatch(SHA256, text.lower()):
        raise InputError(f"{flag} takes 64 hexadecimal digits, not {text!r}.")
    return text.lower()


AS_TYPED = Codec()
# A switch that turns its field off.
NEGATED = Codec(lambda flag, typed: not typed, lambda value: not value)
# CI variables that are not set arrive empty, and then count as not given.
UNLESS_EMPTY = Codec(lambda flag, text: text or None)
LOWER_CASE = Codec(lambda flag, text: text.lower() or None)
SHARE = Codec(_read_share, lambda share: f"{share * 100:.12g}%", str)
METRICS = Codec(lambda flag, texts: [word for text in texts for word in text.replace(",", " ").split()] or None)
SIDES = Codec(_read_sides, _joined, str)
FRACTIONS = Codec(_read_fractions, lambda numbers: _joined(numbers, ","), str)
SHAPES = _by_name(Codec(_read_shape, _joined))
RANGES = _by_name(Codec(_read_range, lambda ends: _joined(ends, ":"), separator=":"), "*")
LAYOUTS = _by_name(Codec(lambda flag, text: text.upper()), "*")
SWEEP = Codec(_read_sweep, _write_sweep)
TENSORS = Codec(
    lambda flag, texts: [_read_declaration(*pair) for pair in split_named(flag, texts, None)],
    lambda infos: [f"{info.name}={info.with_layout()}" for info in infos],
)
LABELS = Codec(
    lambda flag, texts: dict(map(split_label, texts)),
    lambda labels: [f"{key}={value}" for key, value in labels.items()],
    item_name=before_first_equals,
)
FILENAMES = Codec(write=lambda files: [file.filename for file in files] if isinstance(files, list) else files.filename)
# It is checked against a file and not kept apart from it, so a job has none to write.
CHECKSUM = Codec(_read_sha256, lambda file: None)
