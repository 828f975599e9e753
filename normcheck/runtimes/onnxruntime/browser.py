"""onnxruntime-web on WebGPU, in Chromium. The page's side is `browser.js`."""

import json
import os
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from normcheck.runtimes.base import Adapter, DeviceType, Hardware, Observation, UnavailableError
from normcheck.runtimes.onnxruntime import chromium
from normcheck.runtimes.onnxruntime.builds import PROBE_MODEL, placement_in
from normcheck.signature import Array, Signature, TensorInfo, Tensors

_SETTING = "NORMCHECK_ORT_WEB"


class Browser(Adapter):
    module = "playwright"
    devices: ClassVar = {"webgpu": DeviceType("gpu", "webgpu", extra="browser", keeps_types=True)}
    formats = frozenset({"onnx"})
    switches = frozenset({"optimize"})

    @classmethod
    def codebase(cls) -> str:
        return "onnxruntime"

    @classmethod
    def environment(cls, device: str, precision: str) -> dict[str, str]:
        folder = os.environ.get(_SETTING)
        return chromium.environment() | ({_SETTING: str(Path(folder).expanduser().absolute())} if folder else {})

    @classmethod
    def version(cls) -> str:
        import_module("playwright.sync_api")
        return str(json.loads((_package() / "package.json").read_bytes())["version"])

    @classmethod
    def probe(cls, device: str) -> list[Hardware]:
        return [_open()[1]]

    def load(self) -> None:
        self.page = _open()[0]
        self.fed: Tensors | None = None
        model = Path(self.setup.model)
        locations = self.setup.external_data
        self.page.files["model"] = model
        self.page.files.update({f"data{n}": model.parent / location for n, location in enumerate(locations)})
        self.page.call("load", locations=locations, optimize=self.setup.optimize)

    def prepare(self) -> None:
        self.page.call("prepare")

    def signature(self) -> Signature:
        inputs, outputs = self.page.call("signature")
        return Signature(tuple(map(_describe, inputs)), tuple(map(_describe, outputs)))

    def run(self, inputs: Tensors) -> Tensors:
        if inputs is not self.fed:
            self.page.call("feed", inputs=[self._send(n, *named) for n, named in enumerate(inputs.items())])
            self.fed = inputs
        reply = self.page.call("run", names=self.setup.outputs)
        self.page_ms = round(float(reply["ms"]), 6)
        return {name: self._receive(n, reply["outputs"][n]) for n, name in enumerate(self.setup.outputs)}

    def last_run_ms(self) -> float:
        return self.page_ms

    def observe(self) -> Observation:
        placement, operators = self._placement
        device = "webgpu" if placement.get("webgpu") or not placement else "wasm"
        # WebGPU converts nothing: it computes in the model's own types.
        return Observation(device, self.setup.model_precision, placement, operators)

    @cached_property
    def _placement(self) -> tuple[dict[str, list[str]], dict[str, str]]:
        """Each device's nodes, and their operators. What WebGPU leaves to the "CPU" runs as WebAssembly."""
        placement, operators = placement_in(self.page.call("verboseLog"))
        return {"wasm" if device == "cpu" else device: nodes for device, nodes in placement.items()}, operators

    def _send(self, number: int, name: str, array: Array) -> dict[str, Any]:
        if array.dtype.kind == "U":
            return {"name": name, "shape": list(array.shape), "type": "string", "strings": array.ravel().tolist()}
        self.page.files[f"input{number}"] = array.astype(array.dtype.name, copy=False).tobytes()
        return {"name": name, "shape": list(array.shape), "type": array.dtype.name}

    def _receive(self, number: int, tensor: dict[str, Any]) -> Array:
        if tensor["type"] == "string":
            return np.array(tensor["strings"], str).reshape(tensor["shape"])
        content = self.page.files.pop(f"output{number}")
        assert isinstance(content, bytes)
        return np.frombuffer(content, tensor["type"]).reshape(tensor["shape"])


def _package() -> Path:
    folder = os.environ.get(_SETTING)
    if folder and all(Path(folder, name).is_file() for name in ("package.json", "dist/ort.webgpu.min.mjs")):
        return Path(folder)
    problem = f"{folder} is not the onnxruntime-web package" if folder else "onnxruntime-web's folder is not given"
    raise UnavailableError(
        f"{problem}; run `npm install onnxruntime-web`, and set {_SETTING} to node_modules/onnxruntime-web"
    )


@cache
def _open() -> tuple[chromium.Page, Hardware]:
    scripts = {file.name: file for file in (_package() / "dist").iterdir() if file.is_file()}
    page = chromium.Page(Path(__file__).with_suffix(".js"), scripts)
    page.files["probe"] = PROBE_MODEL
    try:
        adapter = page.call("probe")
    except RuntimeError as error:
        raise UnavailableError(
            f"WebGPU does not start in Chromium {page.version} ({error}); "
            "it needs a current browser, with a GPU driver or its own SwiftShader"
        ) from None
    return page, Hardware(adapter["name"], driver=f"Chromium {page.version}", software=adapter["software"])


def _describe(value: dict[str, Any]) -> TensorInfo:
    dtype = "str" if value["type"] == "string" else value["type"]
    # A scalar and a tensor of unknown rank both show an empty shape, and an unnamed open size shows as -1.
    shape = tuple(None if size in ("", -1, 2**32 - 1) else size for size in value["shape"] or ())
    return TensorInfo(value["name"], dtype, shape or None)
