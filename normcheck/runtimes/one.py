"""Samsung ONE's runtime, through its C API: the wheel's Python API cannot register a custom operator."""

import ctypes
import json
import math
import os
from ctypes import byref, c_int, c_int32, c_size_t, c_uint32, c_void_p
from functools import cache
from pathlib import Path
from typing import ClassVar

import numpy as np

from normcheck.runtimes.base import Adapter, DeviceType, Hardware, Observation, Option, Setup
from normcheck.runtimes.native import libraries_exporting
from normcheck.runtimes.tflite_file import expose, read_graph
from normcheck.signature import Array, Signature, TensorInfo, Tensors

_BACKENDS = ("cpu", "ruy")
# By their numbers in `nnfw.h`.
_DTYPES = ("float32", "int32", "uint8", "bool", "uint8", "int64", "int8", "int16")
_STATUSES = {1: "ERROR", 2: "UNEXPECTED_NULL", 3: "INVALID_STATE", 4: "OUT_OF_MEMORY"}
_OUTPUT_TOO_SMALL, _VERSION_INFO, _MOST_AXES = 5, 0, 6
# Elements, for an output whose size is not known before the run.
_FIRST_ROOM = 4096


class _Info(ctypes.Structure):
    _fields_ = (("dtype", c_int), ("rank", c_int32), ("dims", c_int32 * _MOST_AXES))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.dims[: self.rank])


class One(Adapter):
    module = "onert"
    devices: ClassVar = {"cpu": DeviceType("cpu", "cpu", extra="one")}
    formats = frozenset({"tflite", "circle"})
    # No `threads`: the cpu back end's convolutions use every core, whatever NUM_THREADS says.
    options: ClassVar = {"backend": Option(_BACKENDS, default="cpu")}
    forkable = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.backend = setup.options.get("backend", "cpu")
        self.graph = graph = read_graph(Path(setup.model), setup.format)
        self.input_names = graph.names(graph.inputs)
        model, self.output_names = expose(Path(setup.model), graph, setup.outputs, Path(f"exposed.{setup.format}"))
        self.package = _package(model, setup.format)
        self.kernels = {
            name: ctypes.cast(ctypes.CDLL(path)[f"{name}Eval"], c_void_p)
            for name, path in libraries_exporting(setup, "{name}Eval").items()
        }
        self._refuse_what_would_crash()

    def _refuse_what_would_crash(self) -> None:
        for name, has_options in self.graph.custom_ops.items():
            if not has_options:
                raise NotImplementedError(
                    f"ONE cannot load the custom operator {name!r}, which has no custom_options in the file. "
                    "Export it with some, even an empty map."
                )
        ports = {*self.input_names, *self.output_names}
        for info in self.graph.tensors:
            if info.name in ports and len(self.setup.shapes.get(info.name) or info.shape or ()) > _MOST_AXES:
                raise NotImplementedError(f"{info.name!r} has more than the {_MOST_AXES} axes that ONE's API carries")

    @classmethod
    def version(cls) -> str:
        """The runtime's own version, which is not the wheel's."""
        packed = c_uint32()
        _call("nnfw_query_info_u32", None, _VERSION_INFO, byref(packed))
        return f"{packed.value >> 24}.{packed.value >> 8 & 0xFFFF}.{packed.value & 0xFF}"

    @classmethod
    def probe(cls, device: str) -> list[Hardware]:
        return [Hardware()]

    def load(self) -> None:
        self.session = c_void_p()
        _call("nnfw_create_session", byref(self.session))
        for name, kernel in self.kernels.items():
            # The argument is a structure that holds only the function.
            _call("nnfw_register_custom_op_info", self.session, name.encode(), byref(kernel))
        _call("nnfw_load_model_from_file", self.session, bytes(self.package))

    def prepare(self) -> None:
        self._compile([tuple(self.setup.shapes[name]) for name in self.input_names])

    def _compile(self, shapes: list[tuple[int, ...]]) -> None:
        _call("nnfw_set_available_backends", self.session, self.backend.encode())
        self.input_types = []
        for place, (info, shape) in enumerate(zip(self._infos("input"), shapes, strict=True)):
            if info.shape != shape:
                _call("nnfw_set_input_tensorinfo", self.session, place, byref(_Info(info.dtype, len(shape), shape)))
            self.input_types.append(info.dtype)
        try:
            _call("nnfw_prepare", self.session)
        except RuntimeError as error:
            # Only now, since ONE has kernels of its own for a few custom operators, such as Erf.
            if lacking := [name for name in self.graph.custom_ops if name not in self.kernels]:
                flags = " ".join(f"--custom-op {name}=FILE" for name in lacking)
                symbols = ", ".join(f"{name}Eval" for name in lacking)
                raise NotImplementedError(f"{error} No library of this job exports {symbols}: give {flags}.") from None
            if self.backend == "ruy":
                raise NotImplementedError(f"{error} backend=ruy runs only CONV_2D and FULLY_CONNECTED.") from None
            raise
        self.shapes = shapes
        self._give_room(_FIRST_ROOM)

    def _give_room(self, least: int) -> None:
        """Give ONE buffers of our own for the outputs.

        In those that ONE can allocate, later nodes overwrite an output that they also read.
        """
        self.room = least
        self.buffers: list[Array] = []
        for place, info in enumerate(self._infos("output")):
            buffer = np.zeros(max(least, math.prod(max(size, 0) for size in info.shape)), _DTYPES[info.dtype])
            _call("nnfw_set_output", self.session, place, info.dtype, *_memory(buffer))
            self.buffers.append(buffer)

    def _infos(self, side: str) -> list[_Info]:
        count = c_uint32()
        _call(f"nnfw_{side}_size", self.session, byref(count))
        infos = [_Info() for _ in range(count.value)]
        for place, info in enumerate(infos):
            _call(f"nnfw_{side}_tensorinfo", self.session, place, byref(info))
        return infos

    def signature(self) -> Signature:
        # The API lists no names, and keeps the file's order.
        sides = (("input", self.input_names), ("output", self.output_names))
        return Signature(
            *(tuple(_describe(*pair) for pair in zip(names, self._infos(side), strict=True)) for side, names in sides)
        )

    def run(self, inputs: Tensors) -> Tensors:
        # ONE keeps only the addresses, so this list must outlive the run.
        feed = [np.asarray(inputs[name], order="C") for name in self.input_names]
        if (shapes := [array.shape for array in feed]) != self.shapes:
            # Resized after `nnfw_prepare`, a custom kernel would still be told the old shapes, and overrun.
            self.close()
            self.load()
            self._compile(shapes)
        for place, (array, dtype) in enumerate(zip(feed, self.input_types, strict=True)):
            _call("nnfw_set_input", self.session, place, dtype, *_memory(array))
        # Where values decide an output's size, ONE says that there is too little room, but not how much it needs.
        while (status := _library().nnfw_run(self.session)) == _OUTPUT_TOO_SMALL:
            self._give_room(self.room * 4)
        _check("nnfw_run", status)
        return {name: self._output(self.output_names.index(name)) for name in self.setup.outputs}

    def _output(self, place: int) -> Array:
        info = _Info()
        _call("nnfw_output_tensorinfo", self.session, place, byref(info))
        shape = info.shape
        return self.buffers[place][: math.prod(shape)].reshape(shape)

    def observe(self) -> Observation:
        """Report the back ends that can have run.

        Each is a library that ONE opens when it needs it, so they are the open ones.
        """
        opened = [name for name in _BACKENDS if _is_open(f"libbackend_{name}.so")]
        device = "cpu" if opened == [self.backend] else f"ONE's back end {' and '.join(opened) or 'of another name'}"
        # Neither back end has a precision to set.
        return Observation(device, "f32", {device: self.graph.node_names()})

    def close(self) -> None:
        _call("nnfw_close_session", self.session)


def _package(model: Path, format_name: str) -> Path:
    """Wrap the model in an nnpackage.

    Only a model in an nnpackage gets the registered kernels. A bare file with a custom operator segfaults.
    """
    package, name = Path("nnpackage").absolute(), f"model.{format_name}"
    (package / "metadata").mkdir(parents=True, exist_ok=True)
    (package / name).unlink(missing_ok=True)
    (package / name).symlink_to(model.absolute())
    versions = {"major-version": "1", "minor-version": "0", "patch-version": "0"}
    manifest = versions | {"models": [name], "model-types": [format_name]}
    (package / "metadata" / "MANIFEST").write_text(json.dumps(manifest))
    return package


def _describe(name: str, info: _Info) -> TensorInfo:
    return TensorInfo(name, _DTYPES[info.dtype], tuple(size if size >= 0 else None for size in info.shape))


def _memory(array: Array) -> tuple[c_void_p, c_size_t]:
    return c_void_p(array.ctypes.data), c_size_t(array.nbytes)


@cache
def _library() -> ctypes.CDLL:
    import onert

    return ctypes.CDLL(str(Path(onert.__file__).parent / "native" / "libonert.so"))


def _call(name: str, *arguments: object) -> None:
    _check(name, getattr(_library(), name)(*arguments))


def _check(name: str, status: int) -> None:
    if status:
        raise RuntimeError(f"{name} gave the status {_STATUSES.get(status, status)}; the log has ONE's reason.")


def _is_open(library: str) -> bool:
    try:
        ctypes.CDLL(library, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return True
