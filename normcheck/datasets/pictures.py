"""Which files are pictures, and how they are decoded."""

import io
from functools import cache
from typing import IO

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from normcheck.datasets.files import MOST_BYTES, Files, suffix_of
from normcheck.errors import InputError
from normcheck.tensors.image import DECODERS, decoding

# Pillow only recognises these, or hands them to another program or decoder. No upload may start Ghostscript.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "PDF", "WMF"}
# Pictures all the same, so they count as samples that cannot be read.
_UNREAD_SUFFIXES = {".heic", ".heif", ".jxl"}
# Pillow's own bound, above which it only warns.
MOST_PIXELS = 2**30 // 12
_COMMON_SUFFIXES = {".png", ".jpg", ".jpeg"}


@cache
def _decoders() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in dict.fromkeys((*DECODERS, *Image.ID)) if name in Image.OPEN.keys() - _NOT_DECODED)


@cache
def _suffixes() -> set[str]:
    known = {suffix for suffix, name in Image.registered_extensions().items() if name in (*_decoders(), "MPO")}
    return known | _UNREAD_SUFFIXES


def has_picture_suffix(name: str) -> bool:
    suffix = suffix_of(name)
    return suffix in _COMMON_SUFFIXES or suffix in _suffixes()


def starts_as_picture(files: Files, name: str) -> bool:
    try:
        if files.size(name) > MOST_BYTES:  # some decoders read all of a file at once
            return False
        with files.open(name) as file, _opened(file):
            return True
    except Exception:  # decoders fail on other bytes in every way there is
        return False


def open_picture(files: Files, cell: bytes | str, stated: tuple[int, int] | None = None) -> Image.Image:
    """Decode a sample's picture, and turn it upright unless it has the `stated` size only as it lies."""

    with decoding():
        try:
            content = files.read(cell) if isinstance(cell, str) else cell
        except OSError as error:
            raise InputError(f"its file cannot be read: {error.strerror or error}.") from None
        picture = _opened(io.BytesIO(content))
        files.hold("the number of pixels in a picture", pixels := picture.width * picture.height)
        files.unpack("a picture", pixels, len(content))
        if pixels > MOST_PIXELS:
            raise ValueError(f"it has {pixels:,} pixels")
        picture.load()  # a PNG may have its orientation behind its pixels
        if "exif" in picture.info or "xmp" in picture.info:
            turn = picture.getexif().get(ExifTags.Base.Orientation, 1)
            if turn != 1 and not (turn > 4 and picture.size == stated and picture.width != picture.height):
                return ImageOps.exif_transpose(picture)
        return picture


def _opened(file: IO[bytes]) -> Image.Image:
    try:
        # Loading all of Pillow's other decoders takes as long as five hundred small pictures do.
        return Image.open(file, formats=DECODERS[:2])
    except UnidentifiedImageError:
        return Image.open(file, formats=_decoders())
