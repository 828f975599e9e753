"""Read a few fields of a flatbuffer by their place in the schema. The format readers and the child both use this.

The child may have no flatbuffers package, so it uses `struct`. A `kind` is one of that module's format characters.
"""

import mmap
import struct


class Table:
    """The flatbuffer table that the reference at `place` points to. Reading outside the file raises."""

    def __init__(self, data: bytes | mmap.mmap, place: int = 0) -> None:
        self._data = data
        self._start = place + self._read(place, "I")
        self._fields = self._start - self._read(self._start, "i")

    def _read(self, place: int, kind: str) -> int:
        if not 0 <= place <= len(self._data) - struct.calcsize(kind):
            raise ValueError("it refers to bytes that it does not have")
        return int(struct.unpack_from(f"<{kind}", self._data, place)[0])

    def place(self, field: int) -> int:
        """Where the field lies in the file, or 0 if it is left out."""
        slot = 4 + 2 * field
        offset = self._read(self._fields + slot, "H") if slot < self._read(self._fields, "H") else 0
        return offset and self._start + offset

    def number(self, field: int, kind: str = "i", default: int = 0) -> int:
        return self._read(place, kind) if (place := self.place(field)) else default

    def span(self, field: int, step: int = 1) -> range:
        """Where the elements of a vector lie, each `step` bytes long."""
        return self._span_at(place, step) if (place := self.place(field)) else range(0)

    def _span_at(self, place: int, step: int) -> range:
        start = place + self._read(place, "I") + 4
        stop = start + step * self._read(start - 4, "I")
        if stop > len(self._data):
            raise ValueError("it ends in the middle of a list")
        return range(start, stop, step)

    def integers(self, field: int, kind: str = "i") -> tuple[int, ...]:
        span = self.span(field, struct.calcsize(kind))
        return struct.unpack_from(f"<{len(span)}{kind}", self._data, span.start)

    def floats(self, field: int) -> tuple[float, ...]:
        span = self.span(field, 4)
        return struct.unpack_from(f"<{len(span)}f", self._data, span.start)

    def string(self, field: int) -> str:
        return self._string_at(place) if (place := self.place(field)) else ""

    def strings(self, field: int) -> list[str]:
        return [self._string_at(place) for place in self.span(field, 4)]

    def _string_at(self, place: int) -> str:
        span = self._span_at(place, 1)
        self._read(span.stop, "B")  # a whole string ends with a zero
        return self._data[span.start : span.stop].decode()

    def table(self, field: int) -> "Table":
        if not (place := self.place(field)):
            raise ValueError("a table is missing")
        return Table(self._data, place)

    def tables(self, field: int) -> list["Table"]:
        return [Table(self._data, place) for place in self.span(field, 4)]
