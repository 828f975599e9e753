"""A picture as a model's input."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from normcheck.errors import InputError
from normcheck.schema.spec import ImageOptions
from normcheck.signature import Array, TensorInfo

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".ppm", ".pgm", ".webp")
DECODERS = ("PNG", "JPEG", "BMP", "PPM", "WEBP")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read_image(path: Path, info: TensorInfo, layout: str, options: ImageOptions) -> Array:
    """Read a picture as (pixel - mean) * scale, as OpenCV's blobFromImage does.

    `layout` is the input's, NCHW or NHWC.
    """
    shape = info.shape or (None,) * 4
    if len(shape) not in (3, 4):
        raise InputError(f"it is a picture, and input {info.name!r} is {info}.")
    layout = layout[-len(shape) :]
    sizes = {axis: size for axis, size in zip(layout, shape, strict=True) if isinstance(size, int)}
    channels = sizes.get("C", 3)
    if channels not in _MODES:
        raise InputError(f"it is a picture, and input {info.name!r} ({info}, {layout}) has {channels} channels.")
    try:
        with Image.open(path, formats=DECODERS) as opened:
            if opened.mode.startswith(("I", "F")):
                raise ValueError("it has more than 8 bits a channel; save the tensor as .npy")
            picture = ImageOps.exif_transpose(opened).convert(_MODES[channels])
    except Exception as error:  # decoders fail on damaged bytes in every way there is
        reason = "its format is not known" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"it is not a readable picture: {reason}.") from None
    size = options.size or (sizes.get("W", picture.width), sizes.get("H", picture.height))
    pixels = np.asarray(picture.resize(size, Image.Resampling.BILINEAR), np.float64).reshape(size[1], size[0], channels)
    if options.order == "bgr" and channels > 1:
        pixels = pixels[..., [2, 1, 0, 3][:channels]]
    if not {len(options.mean), len(options.scale)} <= {1, channels}:
        raise InputError(f"--image-mean and --image-scale take one number, or one for each of {channels} channels.")
    values = (pixels - options.mean) * options.scale
    with np.errstate(all="ignore"):
        array = (values if (info.dtype or "float").startswith("float") else values.round()).astype(info.dtype or "f4")
    if not np.allclose(array, values, rtol=1e-2, atol=0.5):
        raise InputError(f"after --image-mean and --image-scale its values do not fit {info.dtype}.")
    array = array.transpose(["HWC".index(axis) for axis in layout.removeprefix("N")])
    return np.repeat(array[None], sizes.get("N", 1), axis=0) if "N" in layout else np.ascontiguousarray(array)
