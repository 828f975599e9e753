"""How much a tensor file will unpack to, found without unpacking it. A few kilobytes can hold gigabytes."""

import math
import zipfile
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from normcheck.errors import InputError
from normcheck.schema.spec import File
from normcheck.tensors import image, pickled, text

# Parsing text takes some twenty times its size in memory.
_MOST_TEXT_BYTES = 128 * 2**20
# What counts as one element, of strings or where only a size is known. No number takes more in a file.
_WIDEST = 16


def least_elements(file: File, path: Path) -> int:
    """The fewest elements that a tensor file can hold.

    The count is exact for numpy's files of numbers. A damaged file counts as empty, and its reader says what is wrong.
    """
    size = path.stat().st_size
    if file.suffix in (*text.SUFFIXES, ".json"):
        if size > _MOST_TEXT_BYTES:
            raise InputError(f"{file.filename} is over {_MOST_TEXT_BYTES >> 20} MiB of text. Save it as .npy or .npz.")
        return 0
    if file.suffix in image.SUFFIXES:
        return math.prod(picture_size(path))
    try:
        if file.suffix in (".npy", ".npz") or pickled.is_plain(file, path):
            return _in_numpy_file(file, path)
    except InputError:
        raise
    except Exception:  # parsers fail on damaged bytes in every way there is
        return 0
    # Less a header's worth.
    return max(0, size - 2**16) // _WIDEST


def picture_size(path: Path) -> tuple[int, int]:
    try:
        with Image.open(path, formats=image.DECODERS) as picture:
            return picture.size
    except Exception:  # its reader fails in the same way, and says why
        return 0, 0


def _in_numpy_file(file: File, path: Path) -> int:
    with path.open("rb") as stream:
        # As numpy does, this goes by the content.
        if stream.read(2) != b"PK":
            stream.seek(0)
            return _in_array(stream, path.stat().st_size)
        total = 0
        with zipfile.ZipFile(stream) as archive:
            for member in archive.infolist():
                # Python holds only these two to the size that the archive states.
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise InputError(f"{file.filename} is not packed as numpy packs. Save it with numpy.savez.")
                try:
                    with archive.open(member) as content:
                        total += _in_array(content, member.file_size)
                except Exception:  # it may be no array, and numpy then reads it whole
                    total += member.file_size
        return total


def _in_array(stream: IO[bytes], size: int) -> int:
    first = np.lib.format.read_magic(stream) == (1, 0)
    shape, _, _ = (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(stream)
    return max(math.prod(shape), (size - stream.tell()) // _WIDEST)
