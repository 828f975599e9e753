"""A picture as a model's input."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from normcheck.errors import InputError
from normcheck.schema.options import ImageOptions
from normcheck.signature import Array, TensorInfo
from normcheck.tensors.preprocessing import Preprocessing, Size

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".ppm", ".pgm", ".webp")
DECODERS = ("PNG", "JPEG", "BMP", "PPM", "WEBP")
MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read_image(path: Path, info: TensorInfo, layout: str, options: ImageOptions, config: Preprocessing) -> Array:
    """Read a picture as (pixel - mean) * scale, as OpenCV's blobFromImage does, or as `config` says.

    `layout` is the input's, NCHW or NHWC.
    """
    shape = info.shape or (None,) * 4
    if len(shape) not in (3, 4):
        raise InputError(f"it is a picture, and input {info.name!r} is {info}.")
    layout = layout[-len(shape) :]
    sizes = {axis: size for axis, size in zip(layout, shape, strict=True) if isinstance(size, int)}
    channels = sizes.get("C", 3)
    if channels not in MODES:
        raise InputError(f"it is a picture, and input {info.name!r} ({info}, {layout}) has {channels} channels.")
    with decoding(), Image.open(path, formats=DECODERS) as opened:
        picture = with_channels(ImageOps.exif_transpose(opened), channels)
    fixed = (sizes.get("W", picture.width), sizes.get("H", picture.height)) if sizes.keys() & {"W", "H"} else None
    steps = config.fitted(options, fixed)
    pixels = np.asarray(shaped(picture, steps))
    values = mapped(pixels.reshape(1, *pixels.shape[:2], channels), levels(steps, channels), steps.order, layout)[0]
    if (array := as_type(values, info.dtype or "float32")) is None:
        raise InputError(f"after --image-mean and --image-scale its values do not fit {info.dtype}.")
    return np.repeat(array[None], sizes.get("N", 1), axis=0) if "N" in layout else array


def layout_of(info: TensorInfo, usual: str) -> str:
    """How a tensor holds pictures: NCHW or NHWC. `usual` is that of the model's format."""
    if info.layout in ("NCHW", "NHWC"):
        return info.layout
    # A picture's channels give the layout away.
    if info.shape and len(info.shape) >= 3 and (info.shape[-3] == 3) != (info.shape[-1] == 3):
        return "NCHW" if info.shape[-3] == 3 else "NHWC"
    return usual


@contextmanager
def decoding() -> Iterator[None]:
    """Turn whatever a decoder raises into the reason why a picture cannot be read."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # decoders fail on damaged bytes in every way there is
        reason = "its format is not known" if isinstance(error, UnidentifiedImageError) else str(error).rstrip(".")
        raise InputError(f"it is not a readable picture: {reason}.") from None


def with_channels(picture: Image.Image, channels: int) -> Image.Image:
    if picture.mode.startswith(("I", "F")):
        raise ValueError("it has more than 8 bits a channel; save the tensor as .npy")
    picture.load()
    if channels < 4:  # it is dropped in any case, and Pillow would warn of that
        picture.info.pop("transparency", None)
    return picture if picture.mode == MODES[channels] else picture.convert(MODES[channels])


def shaped(picture: Image.Image, steps: Preprocessing) -> Image.Image:
    """Resize and crop as torchvision does it with Pillow. What a crop lacks is black."""
    if (size := steps.resized(picture.size)) != picture.size:
        picture = picture.resize(size, Image.Resampling[steps.filter.upper()])
    return picture.crop(centre(size, steps.crop)) if steps.crop and steps.crop != size else picture


def centre(size: Size, crop: Size) -> tuple[int, int, int, int]:
    """The box of a centre crop, with torchvision's rounding."""
    spare = (whole - kept for whole, kept in zip(size, crop, strict=True))
    left, top = (round(room / 2) if room >= 0 else -(-room // 2) for room in spare)
    return left, top, left + crop[0], top + crop[1]


def levels(steps: Preprocessing, channels: int) -> Array:
    """The value that each of the 256 levels becomes, in a row for each of the model's channels."""
    # A config for grey pictures often repeats one number three times.
    numbers = [one[:1] if channels == 1 and len(set(one)) == 1 else one for one in (steps.mean, steps.scale, steps.std)]
    if not set(map(len, numbers)) <= {1, channels}:
        raise InputError(
            f"--image-mean, --image-scale and --image-std take one number, or one for each of {channels} channels."
        )
    mean, scale, std = (np.array(one, np.float64)[:, None] for one in numbers)
    pixels = np.broadcast_to(np.arange(256.0), (channels, 256))
    table: Array = (pixels * scale - mean if steps.scale_first else (pixels - mean) * scale) / std
    return table


def mapped(pixels: Array, table: Array, order: str, layout: str) -> Array:
    """Look up pictures of one size, each [H, W, C], in a table of `levels`, and lay them out as NCHW or NHWC."""
    count, height, width, channels = pixels.shape
    is_planar = layout.endswith("CHW")
    values = np.empty((count, channels, height, width) if is_planar else pixels.shape, table.dtype)
    sources = (2, 1, 0, 3)[:channels] if order == "bgr" and channels > 1 else range(channels)
    # A lookup widens each level to eight bytes, and is three times as quick if those stay in the processor's cache.
    step = max(1, 2**15 // (height * width))
    for some in (slice(start, start + step) for start in range(0, count, step)):
        for channel, taken in enumerate(sources):
            plane = values[some, channel] if is_planar else values[some, ..., channel]
            np.take(table[channel], pixels[some, ..., taken], out=plane, mode="clip")
    return values


def as_type(values: Array, dtype: str) -> Array | None:
    """The values in another type, or None if they do not fit it."""
    with np.errstate(all="ignore"):
        array = (values if dtype.startswith("float") else values.round()).astype(dtype)
    return array if np.allclose(array, values, rtol=1e-2, atol=0.5) else None
