"""The frames in which a host and a board's agent share one stream in each direction."""

import json
import struct
import threading
from collections.abc import Iterator
from enum import IntEnum
from typing import IO

# The agent's first line. A login script on the board may print anything before it.
GREETING = b"\x1enormcheck board\n"
# Files go in parts, so that signs of life get through between them on a slow link too.
PART_BYTES = 2**16
BEAT_SECONDS = 0.5
_HEADER = struct.Struct(">BI")
_MOST_BYTES = 2**26


class Kind(IntEnum):
    # A request to the agent, and its answer, in JSON.
    CALL = 1
    ANSWER = 2
    # A part of a file. An empty one ends the file.
    PART = 3
    # The child's requests or its replies, what it prints, and its exit code.
    CHILD = 4
    LOG = 5
    EXIT = 6
    # A sign of life. The agent's has the child's resident MiB.
    BEAT = 7
    # The agent's last frame: why it gives up, or nothing if it was told to end.
    END = 8


class Writer:
    """Writes whole frames, from any thread."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._lock = stream, threading.Lock()

    def send(self, kind: Kind, content: bytes = b"") -> None:
        with self._lock:
            self._stream.write(_HEADER.pack(kind, len(content)) + content)
            self._stream.flush()

    def send_json(self, kind: Kind, content: object) -> None:
        self.send(kind, json.dumps(content).encode())


def read_frames(stream: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Each frame's kind and content, until the stream ends or holds something else."""
    while len(header := stream.read(_HEADER.size)) == _HEADER.size:
        kind, size = _HEADER.unpack(header)
        if size > _MOST_BYTES or len(content := stream.read(size)) < size:
            return
        yield kind, content
