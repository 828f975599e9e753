"""What is done to a picture before a model sees it, from the `--image` flags and a `preprocessor_config.json`."""

import re
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from normcheck.errors import InputError, explain, quoted
from normcheck.schema.options import ImageOptions, Side
from normcheck.schema.spec import JobSpec, Locate

# A width and a height, in Pillow's order.
Size: TypeAlias = tuple[int, int]
CONFIG_NAME = "preprocessor_config.json"
MOST_CONFIG_BYTES = 2**20
# By Pillow's numbers, which the configs use.
FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
# The families of transformers that read a bare `size` as the shorter side, and those that crop but read it as a square.
_BY_SHORTER_SIDE, _BY_SQUARE = "convnext|clip|^bit|mobilenet|mobilevit|detr|yolos|levit|poolformer", "deit|beit"
# These pad only to make a batch of unlike pictures, and such pictures go in separate batches here.
_PAD_BATCHES = "detr|yolos|dino"
# Switches that bear on no pixel of a picture that is converted to the model's channels anyway.
_HARMLESS = {"do_convert_rgb", "do_convert_annotations"}
_UNKNOWN_STEPS = ("keep_aspect_ratio", "min_pixels", "max_pixels", "image_grid_pinpoints")


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop the centre, order the channels, and then compute (pixel - mean) * scale / std."""

    # A picture is resized to `size`, or else until its shorter side is `shorter` or its longer one `longer`.
    size: Size | None = None
    shorter: int | None = None
    longer: int | None = None
    # Sides that follow from the picture's own are rounded down to a multiple of this.
    multiple: int = 1
    crop: Size | None = None
    filter: str = "bilinear"
    order: str = "rgb"
    mean: tuple[float, ...] = (0,)
    scale: tuple[float, ...] = (1,)
    std: tuple[float, ...] = (1,)
    # Whether the mean is subtracted after the scaling, as in torchvision.
    scale_first: bool = False
    # Whether a mask's class 0 is to be ignored, and the others numbered from 0, as ADE20K's models want.
    reduce_labels: bool = False

    @property
    def keeps_values(self) -> bool:
        return not any(self.mean) and {*self.scale, *self.std} == {1}

    def resized(self, size: Size) -> Size:
        """The size to which a picture of this one is resized. It is rounded as torchvision rounds it."""
        if self.size or not (self.shorter or self.longer):
            return self.size or size
        short, long = sorted(size)
        sides = (self.shorter, int(self.shorter * long / short)) if self.shorter else None
        if self.longer and (not sides or sides[1] > self.longer):
            sides = round(self.longer * short / long), self.longer
        assert sides
        short, long = (max(self.multiple, side - side % self.multiple) for side in sides)
        return (short, long) if size[0] <= size[1] else (long, short)

    def fitted(self, options: ImageOptions, model_size: Size | None, *, may_crop: bool = True) -> Self:
        """These steps with the flags over them, and ending at the model's size if it has one."""
        wanted, own = options.size or model_size, self.crop or self.size
        if options.resize:
            crop = wanted or own or (options.resize, options.resize)
            steps = replace(self, size=None, shorter=options.resize, longer=None, multiple=1, crop=crop)
        elif own and wanted and own != wanted and not options.size:
            raise InputError(
                f"the preprocessor's config makes pictures of {_spelt(own)}, and the model takes {_spelt(wanted)}. "
                f"Give the model's own with --preprocessor, or add --image-size {_spelt(wanted)}."
            )
        elif self.crop and options.size:  # the crop keeps its share of the picture
            x, y = (new / old for new, old in zip(options.size, self.crop, strict=True))
            size = self.size and (round(self.size[0] * x), round(self.size[1] * y))
            steps = replace(self, size=size, shorter=self.shorter and round(self.shorter * max(x, y)), crop=wanted)
        else:
            steps = replace(self, size=wanted) if wanted and not self.crop else self
        if steps.crop and not may_crop:
            steps = replace(steps, size=wanted or own, crop=None)
        order = options.order if options.overrides("order") else self.order
        if self.order == "bgr" != order:  # the config's values are in its own order
            steps = replace(steps, mean=self.mean[::-1], std=self.std[::-1])
        return replace(steps._with_values(options), filter=options.filter or self.filter, order=order)

    def _with_values(self, options: ImageOptions) -> Self:
        has_mean = options.overrides("mean")
        mean = tuple(options.mean) if has_mean else self.mean
        scale = tuple(options.scale) if options.overrides("scale") else None
        has_small_mean = max(map(abs, mean)) <= 1
        if options.std and has_small_mean and max(options.std) <= 1:
            scale = scale or (self.scale if self.scale_first else (1 / 255,))
            return replace(self, mean=mean, scale=scale, std=tuple(options.std), scale_first=True)
        if self.scale_first and not options.std and (has_small_mean or not has_mean):
            return replace(self, mean=mean, scale=scale or self.scale)
        if not has_mean and any(mean) and self.scale_first:  # the config's, in the units of pixels
            mean = tuple(value / self.scale[0] for value in mean)
        # With a scale or a deviation of their own, flags in the units of pixels say all.
        if scale or (options.std and max(options.std) > 1):
            return replace(self, mean=mean, scale=scale or (1,), std=tuple(options.std or (1,)), scale_first=False)
        return replace(self, mean=mean, std=tuple(options.std or self.std), scale_first=False)

    def __str__(self) -> str:
        sides = [f"{name} side {side}" for name, side in (("shorter", self.shorter), ("longer", self.longer)) if side]
        rounded = f", in steps of {self.multiple}" if self.multiple > 1 and not self.size else ""
        size = _spelt(self.size) if self.size else " or ".join(sides)
        steps = [f"resized to {size}{rounded} ({self.filter})" if size else "not resized"]
        steps += [f"centre crop {_spelt(self.crop)}"] if self.crop else []
        steps += ["BGR"] if self.order == "bgr" else []
        steps += ["mask classes lowered by 1"] if self.reduce_labels else []
        return ", ".join([*steps, "pixels from 0 to 255 as they are" if self.keeps_values else self._formula()])

    def _formula(self) -> str:
        def spelt(values: tuple[float, ...]) -> str:
            words = ["1/255" if abs(value * 255 - 1) < 1e-9 else f"{value:.9g}" for value in values]
            return words[0] if len(set(words)) == 1 else f"[{', '.join(words)}]"

        times = f" * {spelt(self.scale)}" if set(self.scale) != {1} else ""
        over = f" / {spelt(self.std)}" if set(self.std) != {1} else ""
        if not any(self.mean):
            return f"pixel{times}{over}"
        minus = f" - {spelt(self.mean)}"
        return f"(pixel{times}{minus}){over}" if self.scale_first else f"(pixel{minus}){times}{over}"


def configured(spec: JobSpec, locate: Locate) -> Preprocessing:
    """The steps of the job's `--preprocessor`, or none at all."""
    if not spec.preprocessor:
        return Preprocessing()
    with locate(spec.preprocessor).open("rb") as file:
        return read_config(spec.preprocessor.filename, file.read(MOST_CONFIG_BYTES))


class _Sides(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    height: Side | None = None
    width: Side | None = None
    shortest_edge: Side | None = None
    longest_edge: Side | None = None


_Positive: TypeAlias = Annotated[float, Field(gt=0)]


class _Config(BaseModel):
    """The keys of transformers' image processors, and of the feature extractors that came before them."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    image_processor_type: str = ""
    feature_extractor_type: str = ""
    do_resize: bool = True
    size: Side | tuple[Side, Side] | _Sides | None = None
    max_size: Side | None = None
    default_to_square: bool | None = None
    resample: Annotated[int, Field(ge=0, lt=len(FILTERS))] | str = 2
    size_divisor: Side = 1
    do_center_crop: bool | None = None
    crop_size: Side | tuple[Side, Side] | _Sides | None = None
    crop_pct: Annotated[float, Field(ge=0.1, le=2)] | None = None
    do_pad: bool = False
    pad_size: Any = None
    do_rescale: bool = True
    rescale_factor: _Positive = 1 / 255
    rescale_offset: bool = False
    do_normalize: bool | None = None
    image_mean: float | Annotated[list[float], Field(min_length=1)] | None = None
    image_std: _Positive | Annotated[list[_Positive], Field(min_length=1)] | None = None
    include_top: bool = False
    do_flip_channel_order: bool = False
    do_flip_channels: bool = False
    do_reduce_labels: bool = False
    reduce_labels: bool = False

    def is_of(self, families: str) -> bool:
        return bool(re.search(families, (self.image_processor_type or self.feature_extractor_type).lower()))


def read_config(filename: str, content: bytes) -> Preprocessing:
    """Read a `preprocessor_config.json`. A step that cannot be done is refused, since its model needs it."""
    try:
        keys = from_json(content.decode("utf-8-sig"))
        keys = _without_nulls(keys.get("image_processor", keys) if isinstance(keys, dict) else None)
        if not isinstance(keys, dict) or keys.keys().isdisjoint(("size", "crop_size", "image_mean", "do_rescale")):
            raise InputError("it says nothing of pictures")
        config = _Config.model_validate(keys)
        switches = {key for key in keys if key.startswith("do_")} - _Config.model_fields.keys() - _HARMLESS
        unknown = [key for key in (*sorted(switches), *_UNKNOWN_STEPS) if keys.get(key)]
        steps = _with_values(_geometry(config), config)
        unknown += ["do_pad"] if config.do_pad and (config.pad_size or not config.is_of(_PAD_BATCHES)) else []
        unknown += ["size_divisor"] if any(side % config.size_divisor for side in steps.size or (1,)) else []
        if unknown:
            raise InputError(f"it asks for {quoted(unknown)}, which normcheck cannot do")
        return steps
    except ValidationError as error:
        problem = explain(error.errors()[-1:])
    except ValueError as error:
        problem = str(error) if isinstance(error, InputError) else f"it is not JSON in UTF-8 ({error})"
    raise InputError(f"{filename}: {problem}. Give another with --preprocessor, or the prepared inputs as .npz.")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return value


def _geometry(config: _Config) -> Preprocessing:
    crops = bool(config.crop_size) if config.do_center_crop is None else config.do_center_crop
    crop = _exact(config.crop_size or config.size) if crops else None
    if crops and not crop:
        raise InputError("it crops, and 'crop_size' has no height and width")
    name = config.resample.lower() if isinstance(config.resample, str) else FILTERS[config.resample]
    if name not in FILTERS:
        raise InputError(f"its 'resample' is none of {quoted(FILTERS)}")
    steps = Preprocessing(crop=crop, filter=name, multiple=16 if config.is_of("yolos") else 1)
    if not (config.do_resize and config.size):
        return steps
    size, shorter, longer = _exact(config.size), None, config.max_size
    if isinstance(config.size, _Sides):
        shorter, longer = config.size.shortest_edge, config.size.longest_edge or longer
    elif isinstance(config.size, int):
        by_family = config.is_of(_BY_SHORTER_SIDE) or config.crop_pct or (crops and not config.is_of(_BY_SQUARE))
        if by_family if config.default_to_square is None else not config.default_to_square:
            size, shorter = None, config.size
    if not (size or shorter or longer):
        raise InputError("its 'size' has neither a height and a width nor a 'shortest_edge'")
    if shorter and not crop and (config.crop_pct or config.is_of("convnext")):
        # ConvNeXt's processor, which ResNets use too, crops only below this size.
        if shorter >= 384:
            return replace(steps, size=(shorter, shorter))
        return replace(steps, shorter=int(shorter / (config.crop_pct or 224 / 256)), crop=(shorter, shorter))
    if share := config.crop_pct or (224 / 256 if shorter and config.is_of("levit") else None):
        if size and size[0] != size[1]:
            return replace(steps, size=(int(size[0] / share), int(size[1] / share)))
        if side := size[0] if size else shorter:
            return replace(steps, shorter=int(side / share), crop=crop or (side, side))
    return replace(steps, size=size) if size else replace(steps, shorter=shorter, longer=longer)


def _exact(size: int | tuple[int, int] | _Sides | None) -> Size | None:
    if isinstance(size, _Sides):
        return (size.width, size.height) if size.width and size.height else None
    return (size, size) if isinstance(size, int) else size and (size[1], size[0])


def _with_values(steps: Preprocessing, config: _Config) -> Preprocessing:
    mean, std = (tuple(one) if isinstance(one, list) else (one,) for one in (config.image_mean, config.image_std))
    means, deviations = (tuple(value for value in values if value is not None) for values in (mean, std))
    if not (bool(means) if config.do_normalize is None else config.do_normalize):
        means, deviations = (0,), (1,)
    elif not (means and deviations):
        raise InputError("it normalises, and lacks 'image_mean' or 'image_std'")
    # EfficientNet's processor can subtract 1 after the scaling, and divide by the deviation twice.
    means = tuple(value + (config.rescale_offset and config.do_rescale) for value in means)
    deviations = tuple(value**2 if config.include_top else value for value in deviations)
    flips = config.do_flip_channel_order or config.do_flip_channels
    return replace(
        steps,
        order="bgr" if flips else "rgb",
        mean=means[:: -1 if flips else 1],
        scale=(config.rescale_factor if config.do_rescale else 1,),
        std=deviations[:: -1 if flips else 1],
        scale_first=True,
        reduce_labels=config.do_reduce_labels or config.reduce_labels,
    )


def _spelt(size: Size) -> str:
    return f"{size[0]}x{size[1]}"
