"""Read a few fields of a protocol buffer by number, for formats whose schema ships only with a framework."""

from collections import defaultdict
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet


class Message:
    def __init__(self, data: bytes) -> None:
        self._fields: dict[int, list[Any]] = defaultdict(list)
        fields: Any = UnknownFieldSet(Empty.FromString(data))
        for field in fields:
            self._fields[field.field_number].append(field.data)

    def messages(self, number: int) -> list["Message"]:
        return [Message(data) for data in self._fields[number]]

    def message(self, number: int) -> "Message":
        return Message(self._fields[number][-1] if self._fields[number] else b"")

    def strings(self, number: int) -> list[str]:
        return [data.decode() for data in self._fields[number]]

    def string(self, number: int) -> str:
        return "".join(self.strings(number)[-1:])

    def integer(self, number: int) -> int:
        value: int = self._fields[number][-1] if self._fields[number] else 0
        return value - 2**64 if value >= 2**63 else value

    def has(self, number: int) -> bool:
        return bool(self._fields[number])
