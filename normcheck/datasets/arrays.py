"""Arrays whose first axis counts the samples, from `.npz`, `.npy` and `.safetensors`. They are read as streams."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import IO

import numpy as np

from normcheck.datasets.files import Files, open_zip, reading, suffix_of
from normcheck.datasets.source import Chunks, Column, Source, column_named, stretches
from normcheck.errors import InputError
from normcheck.runtimes.values import from_bfloat16_bits
from normcheck.signature import Array

SUFFIXES = (".npz", ".npy", ".safetensors")
_NAMES = ("classes", "class_names", "label_names", "target_names")
_SAFETENSORS = {
    "BOOL": "?", "U8": "u1", "I8": "i1", "U16": "<u2", "I16": "<i2", "U32": "<u4", "I32": "<i4", "U64": "<u8",
    "I64": "<i8", "F16": "<f2", "BF16": "V2", "F32": "<f4", "F64": "<f8",
}  # fmt: skip
_MOST_HEADER_BYTES = _PIECE_BYTES = 2**22
# Of one sample, or of an array in Fortran's order, whose samples are spread over all of it.
_MOST_WHOLE_BYTES = 2**30


@dataclass(frozen=True)
class _Stored:
    """Where an array's values lie."""

    open: Callable[[], AbstractContextManager[IO[bytes]]]
    start: int
    dtype: np.dtype
    shape: tuple[int, ...]
    fortran: bool = False

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape[1:])


class Arrays(Source):
    def __init__(self, name: str, files: Files, member: str) -> None:
        super().__init__(name, files)
        self._member = member
        try:
            with reading(member):
                found = {".npz": self._npz, ".npy": self._npy, ".safetensors": self._safetensors}[suffix_of(member)]()
        except InputError:
            raise
        except Exception as error:  # parsers fail on damaged bytes in every way there is
            raise InputError(f"{self.name} is not a readable {suffix_of(member)} file: {error}.") from None
        self._arrays = {key: stored for key, stored in found.items() if stored.shape}
        for key, stored in self._arrays.items():
            whole = stored.row_bytes * (stored.shape[0] if stored.fortran else 1)
            files.hold(f"the number of elements in {key!r} that are read at once", whole // stored.dtype.itemsize)
            if whole > _MOST_WHOLE_BYTES:
                fix = "is in Fortran's order. Save numpy.ascontiguousarray of it" if stored.fortran else "is too large"
                raise InputError(f"{self.name}: {key!r}, {list(stored.shape)}, {fix}.")
        if (named := column_named(self._arrays, _NAMES)) and self._arrays[named].dtype.kind in "SU":
            listed = self._arrays.pop(named)
            files.hold(f"the number of bytes in {named!r}", listed.shape[0] * listed.row_bytes)
            with reading(self.name), _reader(listed) as read:
                names = read(np.arange(min(listed.shape[0], 2**20))).ravel().tolist()
            self.class_names = dict.fromkeys(self._arrays, names)
        if len(lengths := {stored.shape[0] for stored in self._arrays.values()}) > 1:
            shapes = ", ".join(f"{key!r} is {list(stored.shape)}" for key, stored in list(self._arrays.items())[:8])
            raise InputError(f"in {self.name} the first axis of each array must count the same samples, but {shapes}.")
        self._count(lengths.pop() if lengths else 0)
        self.columns = {key: _column(stored) for key, stored in self._arrays.items()}

    def read(self, places: Array, columns: Sequence[str], steps: Iterator[int]) -> Chunks:
        with reading(self.name), ExitStack() as stack:
            readers = {key: stack.enter_context(_reader(self._arrays[key])) for key in columns}
            for stretch in stretches(places, steps):
                yield {key: read(stretch) for key, read in readers.items()}

    def members(self) -> tuple[list[str], Iterable[str]]:
        return [self._member], ()

    def sample_name(self, place: int) -> str:
        return f"sample {place}"

    def _npz(self) -> dict[str, _Stored]:
        @contextmanager
        def member(name: str) -> Iterator[IO[bytes]]:
            with self.files.open(self._member, seekable=True) as file, open_zip(self.name, file).open(name) as content:
                yield content

        found = {}
        with self.files.open(self._member, seekable=True) as file, open_zip(self.name, file) as archive:
            # Reaching a late sample means unpacking all before it.
            unpacked = sum(info.file_size for info in archive.infolist())
            self.files.unpack(self.name, unpacked, self.files.size(self._member))
            for info in (info for info in archive.infolist() if info.filename.endswith(".npy")):
                key = info.filename.removesuffix(".npy")
                with archive.open(info) as content:
                    found[key] = self._header(key, content, info.file_size, partial(member, info.filename))
        return found

    def _npy(self) -> dict[str, _Stored]:
        opener = partial(self.files.open, self._member, seekable=True)
        with opener() as file:
            return {"arr_0": self._header("arr_0", file, self.files.size(self._member), opener)}

    def _header(
        self, key: str, file: IO[bytes], size: int, opener: Callable[[], AbstractContextManager[IO[bytes]]]
    ) -> _Stored:
        is_first = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read(file)
        if dtype.hasobject:
            raise InputError(f"{self.name}: {key!r} holds Python objects. Save plain arrays, as with .astype(str).")
        if not dtype.itemsize or (dtype.kind not in "biufSU" and dtype != "V2"):
            raise InputError(f"{self.name}: {key!r} is {dtype}, which no model takes. Save numbers or strings.")
        return _whole(key, _Stored(opener, file.tell(), dtype, shape, fortran and len(shape) > 1), size)

    def _safetensors(self) -> dict[str, _Stored]:
        """The library maps the whole file, and what it has read then stays resident. So only its format is used."""
        opener = partial(self.files.open, self._member, seekable=True)
        with opener() as file:
            if (length := int.from_bytes(file.read(8), "little")) > _MOST_HEADER_BYTES:
                raise ValueError("it has no header")
            header = json.loads(file.read(length))
        found = {}
        for key, entry in header.items():
            if key != "__metadata__":
                if entry["dtype"] not in _SAFETENSORS:
                    raise InputError(f"{self.name}: {key!r} is {entry['dtype']}. Save it as F32.")
                start, dtype = 8 + length + abs(int(entry["data_offsets"][0])), np.dtype(_SAFETENSORS[entry["dtype"]])
                stored = _Stored(opener, start, dtype, tuple(map(int, entry["shape"])))
                found[key] = _whole(key, stored, self.files.size(self._member))
        return found


@contextmanager
def _reader(stored: _Stored) -> Iterator[Callable[[Array], Array]]:
    """Give a function that reads the rows at some places."""

    def read(places: Array) -> Array:
        starts = [0, *(np.flatnonzero(np.diff(places) != 1) + 1).tolist(), len(places)]
        runs = [(int(places[start]), end - start) for start, end in pairwise(starts) if end]
        return _values(file, stored, runs).reshape(len(places), *stored.shape[1:])

    with stored.open() as file:
        if stored.fortran:
            whole = _values(file, stored, [(0, stored.shape[0])]).reshape(stored.shape, order="F")
        yield (lambda places: np.ascontiguousarray(whole[places])) if stored.fortran else read


def _whole(key: str, stored: _Stored, size: int) -> _Stored:
    if min(stored.shape, default=0) < 0 or stored.start + stored.dtype.itemsize * math.prod(stored.shape) > size:
        raise ValueError(f"it ends before {key!r}, {list(stored.shape)}, does")
    return stored


def _values(file: IO[bytes], stored: _Stored, runs: list[tuple[int, int]]) -> Array:
    """The flat values of some runs of rows, each given by its first row and its length."""
    content, filled = bytearray(stored.row_bytes * sum(count for _, count in runs)), 0
    for first, count in runs:
        file.seek(stored.start + first * stored.row_bytes)
        end = filled + count * stored.row_bytes
        while filled < end:
            if not (piece := file.read(min(end - filled, _PIECE_BYTES))):
                raise EOFError
            content[filled : filled + len(piece)] = piece
            filled += len(piece)
    values = np.frombuffer(content, stored.dtype)
    if stored.dtype.kind == "V":  # numpy writes bfloat16 as two bytes of no type
        return from_bfloat16_bits(values)
    if stored.dtype.kind == "S":
        return np.strings.decode(values, errors="replace")
    return values.astype(stored.dtype.newbyteorder("="), copy=False)


def _column(stored: _Stored) -> Column:
    dtype, shape = "float32" if stored.dtype.kind == "V" else stored.dtype.name, stored.shape[1:]
    return Column("array" if shape else "text" if stored.dtype.kind in "SU" else "number", dtype, shape)
