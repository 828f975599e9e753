"""Find and write the embedded messages of a protocol buffer. The child may have no protobuf package."""

from collections.abc import Iterator
from mmap import mmap


def fields(data: mmap, number: int, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Where each embedded message or string with this number has its key, its first byte and its end."""
    while at < end:
        begin = at
        key, at = read_varint(data, at)
        if key & 7 in (1, 5):
            at += 8 if key & 7 == 1 else 4
            continue
        size, at = read_varint(data, at)
        if key & 7 == 2:
            if key >> 3 == number:
                yield begin, at, at + size
            at += size


def field(number: int, content: bytes) -> bytes:
    return head(number, len(content)) + content


def head(number: int, size: int) -> bytes:
    """What goes before an embedded message of this many bytes."""
    return _varint(number << 3 | 2) + _varint(size)


def integer(number: int, value: int) -> bytes:
    return _varint(number << 3) + _varint(value)


def read_varint(data: mmap, at: int) -> tuple[int, int]:
    """The number that starts here, and where it ends."""
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1


def _varint(value: int) -> bytes:
    low = bytearray()
    while value > 0x7F:
        low.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*low, value])
