"""Read a job's tensor files, match their tensors with the model's, and group them into sets."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

import numpy as np

from normcheck.errors import InputError, quoted, suggest
from normcheck.formats import refuse_placeholder
from normcheck.runtimes.values import from_bfloat16_bits
from normcheck.schema.spec import JobSpec, Locate, TensorFile
from normcheck.signature import CONTAINERS, Array, Dimension, TensorInfo, Tensors
from normcheck.tensors import image, pickled, text
from normcheck.tensors.preprocessing import configured
from normcheck.tensors.read import READERS, Entry, position_in_name, read_container, read_tensors

_RAW_SUFFIXES = (".bin", ".raw")
_SUFFIXES = (*READERS, *pickled.SUFFIXES, *text.SUFFIXES, *_RAW_SUFFIXES, *image.SUFFIXES)
EVERY_TENSOR = "*"


class Unshaped(NamedTuple):
    """An expected output from text or raw bytes, whose shape only the runtime knows."""

    # The model's axes, in the order in which the file has them.
    axes: tuple[int, ...] | None = None

    def shaped_like(self, values: Array, got: Array) -> Array:
        if values.size != got.size:
            return values
        axes = self.axes if self.axes and len(self.axes) == got.ndim else tuple(range(got.ndim))
        return values.reshape([got.shape[axis] for axis in axes]).transpose(np.argsort(axes))


@dataclass
class SetReader:
    spec: JobSpec
    locate: Locate
    side: Literal["inputs", "expected"]
    # Every tensor that a file may name, and those that a position stands for.
    known: Mapping[str, TensorInfo]
    ordered: Sequence[str]
    # How the model's four-dimensional tensors lie, where it does not say.
    usual_layout: str
    # Shapes to try for a file that has none, where the model leaves sizes open.
    default_shapes: Mapping[str, tuple[Dimension, ...]] = field(default_factory=dict)
    # All that the model returns, where `ordered` may be a selection.
    returned: Sequence[str] = ()
    unshaped: dict[str, Unshaped] = field(default_factory=dict)
    # The names of each set's files, once they are read.
    files: list[tuple[str, ...]] = field(default_factory=list)

    def read(self) -> list[Tensors]:
        """Read the files into sets. Files fill one set until a name comes again or the folder changes.

        A tensor that matches none of the model's keeps its own name, and the caller decides what that means.
        """
        sets: list[Tensors] = []
        last_folder = None
        for file in getattr(self.spec, self.side):
            for tensors in self._read_file(file):
                folder = PurePosixPath(file.filename).parent
                if folder != last_folder or not tensors.keys().isdisjoint(sets[-1]):
                    sets.append({})
                    self.files.append(())
                sets[-1].update(tensors)
                self.files[-1] += (file.filename,)
                last_folder = folder
        return sets

    def _read_file(self, file: TensorFile) -> Iterator[Tensors]:
        path = self.locate(file)
        refuse_placeholder(file.filename, path)
        if file.suffix not in _SUFFIXES:
            raise InputError(f"{file.filename} is not a tensor file that normcheck reads: {', '.join(_SUFFIXES)}.")
        if file.suffix not in (*READERS, *pickled.SUFFIXES):
            name = self._name(file, file.name, None if file.name else position_in_name(file))
            if name not in self.known:
                raise InputError(f"--{self.side}: the model has no tensor {name!r}: {suggest(name, self.ordered)}")
            try:
                yield {name: self._read_bare(file, path, self.known[name])}
            except InputError as error:
                raise InputError(f"{file.filename}: {error}") from None
            return
        if container := self._read_container(file, path):
            yield container
            return
        from_torch = file.suffix in pickled.SUFFIXES
        orders = (self.returned, self.ordered)
        for entries in [pickled.read(file, path, self.known, orders)] if from_torch else read_tensors(file, path):
            tensors = dict(self._in_model_layout(file, entry) for entry in entries)
            if len(tensors) < len(entries):
                raise InputError(f"{file.filename} holds one tensor twice; name each array after its tensor.")
            yield tensors

    def _read_container(self, file: TensorFile, path: Path) -> Tensors | None:
        """A `.pb` file does not say what it holds, so the output that it stands for must."""
        if file.suffix != ".pb" or CONTAINERS.isdisjoint(info.dtype for info in self.known.values()):
            return None
        try:
            name = self._name(file, file.name, None if file.name else position_in_name(file))
        except InputError:  # a tensor may still name itself
            return None
        kind = self.known.get(name, TensorInfo(name)).dtype
        array = read_container(file, path, kind) if kind and kind in CONTAINERS else None
        return None if array is None else {name: array}

    def _name(self, file: TensorFile, name: str | None, position: int | None) -> str:
        stem = PurePosixPath(file.filename).stem
        if (name or stem) in (self.known if name else self.ordered):
            return name or stem
        if position is not None and position < len(self.ordered):
            return self.ordered[position]
        if name or (position is not None and file.suffix == ".pb"):
            return name or stem
        if len(self.ordered) == 1:
            return self.ordered[0]
        raise InputError(
            f"{file.filename} does not say which tensor it holds, and the model has {quoted(self.ordered)}. "
            f"Write --{self.side} NAME={file.filename}, or name the file after its tensor."
        )

    def _in_model_layout(self, file: TensorFile, entry: Entry) -> tuple[str, Array]:
        name = self._name(file, entry.name, entry.position)
        axes = self._file_axes(self.known.get(name, TensorInfo(name)))
        if axes and entry.array.ndim == len(axes):
            return name, np.ascontiguousarray(entry.array.transpose(np.argsort(axes)))
        return name, entry.array

    def _file_axes(self, info: TensorInfo) -> tuple[int, ...] | None:
        """The model's axes in the order in which the user's files have them, if that is another."""
        layouts = self.spec.layouts
        stated, own = layouts.get(info.name) or layouts.get(EVERY_TENSOR), image.layout_of(info, self.usual_layout)
        return tuple(map(own.index, stated)) if stated and stated != own else None

    def _read_bare(self, file: TensorFile, path: Path, info: TensorInfo) -> Array:
        """Read a file that holds only values. The model says what they mean."""
        if info.name in self.spec.shapes:
            info = replace(info, shape=tuple(self.spec.shapes[info.name]))
        if file.suffix in image.SUFFIXES:
            default = self.default_shapes.get(info.name)
            # A default batch is for training; one picture is one picture.
            info = replace(info, shape=(None, *default[1:])) if default and len(default) == 4 else info
            layout, config = image.layout_of(info, self.usual_layout), configured(self.spec, self.locate)
            return image.read_image(path, info.as_held(), layout, self.spec.image, config)
        if info.dtype == "str":
            raise InputError(f"{info.name!r} holds strings. Give them as .npy or .pb.")
        is_bfloat16, info = info.dtype == "bfloat16", info.as_held()
        dtype, count = np.dtype(info.dtype or "float32"), _count(info.shape)
        if file.suffix in text.SUFFIXES:
            # Expected values keep the digits that they were written with.
            wide = np.dtype(np.float64) if self.side == "expected" and info.dtype is None else dtype
            values = text.read_text(path, wide, count)
        elif is_bfloat16 and path.stat().st_size % 2 == 0:
            values = from_bfloat16_bits(np.fromfile(path, "<u2").astype(np.uint16))
        elif path.stat().st_size % dtype.itemsize:
            raise InputError(f"its {path.stat().st_size:,} bytes are no whole number of {dtype} values.")
        else:
            values = np.fromfile(path, dtype.newbyteorder("<")).astype(dtype, copy=False)
        shape, axes = self._shape_for(info, values.size), self._file_axes(info)
        if shape is None:
            self.unshaped[info.name] = Unshaped(axes)
            return values
        return np.asarray(Unshaped(axes).shaped_like(values, np.broadcast_to(0, shape)), order="C")

    def _shape_for(self, info: TensorInfo, size: int) -> tuple[int, ...] | None:
        if self.side == "expected" and _count(info.shape) is None:
            return None
        default = self.default_shapes.get(info.name)
        for shape in (info.shape, default, default and (None, *default[1:])):
            open_axes = [axis for axis, length in enumerate(shape or ()) if not isinstance(length, int)]
            fixed = math.prod(length for length in shape or () if isinstance(length, int))
            if shape is not None and (size == fixed or (len(open_axes) == 1 and fixed and size % fixed == 0)):
                return tuple(length if isinstance(length, int) else size // fixed for length in shape)
        wanted = replace(info, shape=default or info.shape)
        count = _count(wanted.shape)
        if count is None:
            raise InputError(f"its {size:,} values do not decide the shape of {info.name!r}, {wanted}. Give --shape.")
        padded = " It may be padded from three channels to four: remove the padding." if size * 3 == count * 4 else ""
        raise InputError(f"it has {size:,} values, and {info.name!r} is {wanted}, which takes {count:,}.{padded}")


def _count(shape: tuple[Dimension, ...] | None) -> int | None:
    sizes = [size for size in shape or () if isinstance(size, int)]
    return math.prod(sizes) if shape is not None and len(sizes) == len(shape) else None
