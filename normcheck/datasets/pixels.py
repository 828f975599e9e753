"""An input from pictures, and the labels that are pictures too and so must be cut alike."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from normcheck.datasets.coco import Coco
from normcheck.datasets.files import OverLimitError
from normcheck.datasets.pictures import MOST_PIXELS, open_picture
from normcheck.datasets.samples import Samples
from normcheck.datasets.slots import Filler, Prepared, Slot, array_of, layout_by_channels, usable
from normcheck.datasets.source import Chunk
from normcheck.errors import InputError
from normcheck.formats.base import ModelInfo
from normcheck.schema.spec import JobSpec
from normcheck.signature import Array, Dimension
from normcheck.tensors.image import MODES, as_type, centre, decoding, levels, mapped, shaped, with_channels
from normcheck.tensors.preprocessing import Preprocessing, Size

# The class of a mask's pixels that count for nothing.
_IGNORED = 255


class PictureFiller(Filler):
    """An input from a column of pictures, or from levels from 0 to 255: in arrays, or each in its own column."""

    def __init__(
        self,
        data: Samples,
        slot: Slot,
        columns: list[str],
        first: Any,
        spec: JobSpec,
        config: Preprocessing,
        model: ModelInfo,
    ) -> None:
        """`first` is the first cell that can be read."""
        self.slots, self.columns, self._slot, self._data, column = [slot], columns, slot, data, columns[0]
        self._stated_layout = slot.stated_layout
        self._flat_size: Size | None = None
        is_flat = not isinstance(first, bytes | str) and array_of(first, column).ndim == 1
        self.first_size = (0, 0) if is_flat else self._opened(first, column).size
        size = self._read_shape(model, spec.image.size or config.crop or config.size or self.first_size)
        self._flat_size = size
        if spec.image.size and size and spec.image.size != size:
            raise InputError(f"--image-size is not the size of input {slot.name!r}, {slot.info}. Leave it out.")
        self.steps = config.fitted(spec.image, size, may_crop=not isinstance(data.source, Coco))
        self.said = f"{'grey' if self._channels == 1 else 'colour'} pictures, {self.steps}"
        self._levels = levels(self.steps, self._channels)
        self.peak = float(np.mean(np.abs(self._levels[:, 255] - self._levels[:, 0])))
        self._table = self._typed_levels()
        outputs = model.signature.outputs
        made = (outputs[0].shape or ())[-3:] if outputs else ()
        channels = made[0 if slot.layout == "NCHW" else 2] if len(made) == 3 else None
        self._label_channels = channels if isinstance(channels, int) and channels in MODES else self._channels

    def _read_shape(self, model: ModelInfo, own: Size) -> Size | None:
        """Find the input's batch axis and channels, and give its width and height if it fixes them."""
        info, layout = self._slot.info, self._slot.layout
        shape = (None,) * 4 if info.shape is None else info.shape
        refusal = InputError(f"the data set has pictures, and input {info.name!r} is {info}, which takes none.")
        # Whether a sample is one row of values, or has no axis for its one channel.
        self._flat, self._grey = False, False
        sides: Sequence[Dimension]
        first_output = (model.signature.outputs[0].shape or (None,))[0] if model.signature.outputs else None
        if len(shape) == 4 or (len(shape) == 3 and shape[0 if layout == "NCHW" else 2] in MODES):
            channels, *sides = shape[-3:] if layout == "NCHW" else (shape[-1], *shape[-3:-1])
            # [1, H, W] is as well a batch of one grey picture, and then the output starts with 1 too.
            self._grey = len(shape) == 3 and shape[0] == first_output == 1 and layout == "NCHW"
            self.batched = len(shape) == 4 or self._grey
        elif len(shape) == 3 or (len(shape) == 2 and shape[::-1] == own and own[1] > 1):
            channels, sides, self.batched, self._grey = 1, shape[-2:], len(shape) == 3, True
        elif len(shape) in (1, 2) and isinstance(count := shape[-1], int):
            side = math.isqrt(count)
            channels, sides = (count // math.prod(own), own[::-1]) if math.prod(own) in (count, count / 3) else (1, ())
            if not (sides := sides or ((side, side) if side**2 == count else ())):
                raise InputError(f"input {info.name!r} is {info}, which is flat. Give its picture's --image-size.")
            self.batched, self._flat = len(shape) == 2, True
        else:
            raise refusal
        self._channels = channels if isinstance(channels, int) else 3
        if self._channels not in MODES or self._slot.dtype in ("str", "bool"):
            raise refusal
        height, width = (side if isinstance(side, int) else None for side in sides)
        return (width or own[0], height or own[1]) if width or height else None

    def _typed_levels(self) -> Array:
        slot = self._slot
        if slot.quantised:
            (scale, zero), limits = slot.quantised, np.iinfo(slot.dtype)
            # An input whose real values stay far below 255 wants them normalised. Its integers then are the levels.
            if self.steps.keeps_values and limits.bits == 8 and (limits.max - zero) * scale < 128:
                self.said = f"{self.said}, spread over the quantised input's range"
                return (self._levels + limits.min).astype(slot.dtype)
        elif (table := as_type(self._levels, slot.dtype)) is None:
            raise InputError(
                f"pictures become values from {self._levels.min():g} to {self._levels.max():g}, which do not fit "
                f"input {slot.name!r}, {slot.info}. Change --image-mean and --image-scale."
            )
        elif table.dtype.kind != "f":
            if np.ptp(self._levels) < 16:
                raise InputError(
                    f"input {slot.name!r} is {slot.dtype}, and so takes pixels that are not normalised. "
                    'Leave out the --image flags, and give a --preprocessor with "do_rescale": false.'
                )
            return table
        return slot.cast(self._levels)

    def fill(self, chunk: Chunk, into: Prepared) -> None:
        source, column, count = self._data.source, self.columns[0], len(into.places)
        pixels: list[Any] = [None] * count
        file_sizes: list[Size | None] = [None] * count
        fed_sizes, elements = file_sizes.copy(), 0
        cells = chunk[column] if len(self.columns) == 1 else zip(*(chunk[key] for key in self.columns), strict=True)
        for at, (cell, place) in enumerate(zip(cells, into.places.tolist(), strict=True)):
            try:
                stated = source.stated_size(place)
                picture = self._opened(cell, column, stated)
                # COCO's boxes are in the size that it states, even if the pictures have been shrunk since.
                file_sizes[at] = stated or picture.size
                pixels[at] = array = self._shaped(picture, self._channels, self.steps)
                fed_sizes[at] = array.shape[1], array.shape[0]
                source.files.hold("the number of elements in a batch", elements := elements + array.size)
            except OverLimitError:
                raise
            except InputError as error:
                into.failed.setdefault(at, str(error))
        into.file_sizes, into.fed_sizes = file_sizes, fed_sizes
        if len(set(fed_sizes)) == 1 and not into.failed:
            into.inputs[self._slot.name] = self._values(np.array(pixels), self._table)
        else:
            into.inputs[self._slot.name] = [p if p is None else self._values(p[None], self._table)[0] for p in pixels]

    def _shaped(self, picture: Image.Image, channels: int, steps: Preprocessing) -> Array:
        if (size := steps.resized(picture.size)) != picture.size or steps.crop:
            # A long, thin picture grows without bound as its shorter side does.
            largest = max(math.prod(size), math.prod(steps.crop or ()))
            self._data.source.files.hold("the number of elements in a resized picture", largest * channels)
            if largest > MOST_PIXELS:
                raise InputError(f"it is {picture.width}x{picture.height}, and would grow to {largest:,} pixels.")
        with decoding():
            return np.asarray(shaped(with_channels(picture, channels), steps))

    def _values(self, pixels: Array, table: Array) -> Array:
        count, height, width = pixels.shape[:3]
        values = mapped(pixels.reshape(count, height, width, -1), table, self.steps.order, self._slot.layout)
        if self._flat or (self._grey and len(table) == 1):
            return values.reshape((count, -1) if self._flat else (count, height, width))
        return values

    def _opened(self, cell: Any, column: str, stated: Size | None = None) -> Image.Image:
        if isinstance(cell, bytes | str) and self._data.source.columns[column].kind == "picture":
            return open_picture(self._data.source.files, cell, stated)
        array, layout = array_of(cell, column), "NHWC"
        if array.dtype != np.uint8 and ((array < 0) | (array > 255) | (array % 1 != 0)).any():
            raise InputError(
                f"its {column!r} is {array.dtype} values that are no pixels from 0 to 255. "
                "For inputs that are already prepared, leave out the --image flags."
            )
        if array.ndim == 1 and self._flat_size and array.size == math.prod(self._flat_size) * self._channels:
            width, height = self._flat_size
            array = array.reshape((height, width, -1) if self._stated_layout == "NHWC" else (-1, height, width))
            layout = self._stated_layout or "NCHW"
        else:
            layout = self._stated_layout or layout_by_channels(array.shape) or layout
        array = array.transpose(1, 2, 0) if array.ndim == 3 and layout == "NCHW" else array
        if array.ndim == 1 and len(self.columns) > 1:
            raise InputError(f"its {len(array)} columns of numbers do not fill {self._slot.name!r}, {self._slot.info}.")
        if array.ndim not in (2, 3) or not array.size or (array.ndim == 3 and array.shape[2] not in MODES):
            raise InputError(f"its {column!r} is {list(array.shape)}, which is no picture for the --image flags.")
        return Image.fromarray((array[..., 0] if array.shape[2:] == (1,) else array).astype(np.uint8, copy=False))

    def clean_picture(self, cell: Any, column: str, file_size: Size) -> Array:
        """A label that is a picture, prepared as the input is. One that is larger stays larger by the same factor."""
        picture = self._opened(cell, column)
        x, y = (own / its for own, its in zip(picture.size, file_size, strict=True))
        (width, height), crop = self.steps.resized(file_size), self.steps.crop
        size, crop = (round(width * x), round(height * y)), crop and (round(crop[0] * x), round(crop[1] * y))
        pixels = self._shaped(picture, self._label_channels, replace(self.steps, size=size, crop=crop))
        table = self._levels if len(self._levels) == self._label_channels else self._levels[[0] * self._label_channels]
        clean: Array = self._values(pixels[None], table.astype(np.float32))[0]
        return clean

    def mask_as_fed(self, mask: Array, file_size: Size) -> Array:
        """The part of a mask that the model sees. One that is not cropped keeps its own resolution."""
        if self.steps.reduce_labels:
            mask = np.where((mask == 0) | (mask == _IGNORED), _IGNORED, mask.astype(np.int32) - 1)
        if not self.steps.crop:
            return mask
        size = self.steps.resized(file_size)
        # Pillow fills with 0 what a crop lacks, so the classes are moved to make that the ignored one.
        moved = Image.fromarray(mask.astype(np.int32) - _IGNORED).resize(size, Image.Resampling.NEAREST)
        cropped: Array = np.asarray(moved.crop(centre(size, self.steps.crop))) + _IGNORED
        return cropped


def read_mask(data: Samples, cell: Any, column: str) -> Array:
    """A class for each pixel, as [H, W]."""
    if data.source.columns[column].kind == "picture":
        mask = np.asarray(open_picture(data.source.files, usable(cell, column)))
        if mask.ndim == 3 and mask.shape[2] > 2 and (mask[..., 1:3] != mask[..., :1]).any():
            raise InputError(
                "it is in colours. Save each pixel's class as its grey level, or as its place in a palette."
            )
        mask = mask[..., 0] if mask.ndim == 3 else mask
        mask = mask == 255 if data.labels.binary and mask.dtype != bool else mask
    else:
        mask = array_of(cell, column)
        mask = mask.squeeze(0 if len(mask) == 1 else -1) if mask.ndim == 3 and 1 in mask.shape[::2] else mask
    if mask.ndim != 2 or (mask.dtype.kind == "f" and (mask % 1 != 0).any()):
        raise InputError(f"it is {mask.dtype}{list(mask.shape)}, and no whole number for each pixel.")
    return mask.astype(np.int32) if mask.dtype.kind in "bf" else mask
