"""Faithful exports of trained PyTorch models. Each must pass against its `.pt2` with no flags.

Making the files needs torch, onnxscript and transformers. They are kept in the cache.
"""

import tempfile
import time
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download

from normcheck import Options, verify
from normcheck.cache import cache_folder


class Original(NamedTuple):
    """A module in eval mode, with what an export needs."""

    module: Any
    # In the order of the module's arguments.
    inputs: dict[str, Any]
    # The free sizes, each with its largest value. They are the first axes of every input.
    sizes: dict[str, int]

    @property
    def example(self) -> tuple[Any, ...]:
        return tuple(self.inputs.values())

    @property
    def dynamic_shapes(self) -> tuple[Any, ...]:
        from torch.export import Dim

        axes = dict(enumerate(Dim(name, min=1, max=most) for name, most in self.sizes.items()))
        return (axes,) * len(self.inputs)


def resnet18() -> Original:
    import torch
    from safetensors.torch import load_file
    from torch import nn

    class Block(nn.Module):
        def __init__(self, inputs: int, width: int) -> None:
            super().__init__()
            stride = width // inputs
            self.conv1, self.bn1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
            self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
            narrower = [nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)]
            self.downsample = nn.Sequential(*(narrower if stride > 1 else []))

        def forward(self, x: Any) -> Any:
            y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
            y += self.downsample(x)
            return y.relu_()

    model = nn.Sequential()
    model.conv1, model.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    model.act1, model.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    for number, (inputs, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        model.add_module(f"layer{number}", nn.Sequential(Block(inputs, width), Block(width, width)))
    model.pool, model.flatten, model.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return Original(model.eval(), {"image": torch.randn(2, 3, 224, 224)}, {"batch": 64})


def dinov2() -> Original:
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small")
    return Original(_of_one(model), {"pixel_values": torch.randn(2, 3, 224, 224)}, {"batch": 64})


def distilbert() -> Original:
    import torch
    from transformers import AutoModel

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModel.from_pretrained("distilbert/distilbert-base-uncased")

        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            return self.model(input_ids=input_ids, attention_mask=attention_mask)

    # With no padding in the example, transformers may leave the mask out of the graph.
    inputs = {"input_ids": torch.randint(30000, (2, 8)), "attention_mask": torch.tensor([[1] * 8, [1] * 5 + [0] * 3])}
    return Original(Encoder().eval(), inputs, {"batch": 64, "sequence": 512})


def whisper_encoder() -> Original:
    import torch
    from transformers import WhisperModel

    model = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return Original(_of_one(model), {"input_features": torch.randn(2, 80, 3000)}, {"batch": 64})


def _of_one(model: Any) -> Any:
    """A model of transformers without its optional arguments, which a tracer would fill in by position."""
    import torch

    class OfOne(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, x: Any) -> Any:
            return self.model(x)

    return OfOne().eval()


def to_pt2(original: Original, path: Path) -> None:
    import torch

    program = torch.export.export(original.module, original.example, dynamic_shapes=original.dynamic_shapes)
    torch.export.save(program, path)


def by_dynamo(original: Original, path: Path) -> None:
    import torch

    torch.onnx.export(
        original.module,
        original.example,
        path,
        dynamic_shapes=original.dynamic_shapes,
        external_data=False,
        verbose=False,
    )


def by_tracing(original: Original, path: Path) -> None:
    import torch

    axes = {name: dict(enumerate(original.sizes)) for name in original.inputs}
    torch.onnx.export(original.module, original.example, path, input_names=list(axes), dynamic_axes=axes, dynamo=False)


def by_openvino(original: Original, path: Path) -> None:
    """OpenVINO leaves every axis free, and stores the weights in f16."""
    import openvino

    openvino.save_model(openvino.convert_model(original.module, example_input=original.example), path)


def in_f16(original: Original, path: Path) -> None:
    import onnx
    import onnxruntime
    from trained.conversions import to_f16

    with tempfile.TemporaryDirectory() as folder:
        by_tracing(original, source := Path(folder, "f32.onnx"))
        # DINOv2 resizes its table of positions, on which the WebGPU provider raises. The other exporter shows
        # that to be a constant, so it can be folded.
        if any(node.op_type == "Resize" for node in onnx.load(source).graph.node):
            by_dynamo(original, source)
            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
            options.optimized_model_filepath = str(folded := Path(folder, "folded.onnx"))
            onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
            source = folded
        to_f16(source, path)


ORIGINALS = {builder.__name__: builder for builder in (resnet18, dinov2, distilbert, whisper_encoder)}
# Each file's exporter, and the targets on which it is run.
EXPORTS: dict[str, tuple[Callable[[Original, Path], None], list[str]]] = {
    "original.pt2": (to_pt2, ["torch:cpu"]),
    "dynamo.onnx": (by_dynamo, ["onnxruntime:cpu", "openvino:cpu"]),
    "traced.onnx": (by_tracing, ["onnxruntime:cpu", "openvino:cpu"]),
    "openvino.xml": (by_openvino, ["openvino:cpu"]),
    "f16.onnx": (in_f16, ["onnxruntime:webgpu,precision=f16"]),
}


def exported(model: str) -> Path:
    """The folder that holds all of `EXPORTS` for one of `ORIGINALS`."""
    folder, original = cache_folder("benchmarks") / "exports" / model, cache(ORIGINALS[model])
    folder.mkdir(parents=True, exist_ok=True)
    for name, (export, _) in EXPORTS.items():
        if not (folder / name).exists():
            # An export that is interrupted must leave no file that looks whole. An IR's .bin comes before its .xml.
            with tempfile.TemporaryDirectory(dir=folder) as partial:
                export(original(), Path(partial, name))
                for file in sorted(Path(partial).iterdir()):
                    file.replace(folder / file.name)
    return folder


def faithful(models: Collection[str] = ()) -> bool:
    """Run each export of these models, or of all, and print a line for each run. True if all pass."""
    passed = []
    for model in models or ORIGINALS:
        folder = exported(model)
        for name, (_, targets) in EXPORTS.items():
            original = None if name == "original.pt2" else folder / "original.pt2"
            for target in targets:
                # The only f16 device that is always at hand is emulated, and lacks some operators.
                emulated = "webgpu" in target
                options, started = Options(time=0, allow_software=emulated, allow_fallback=emulated), time.monotonic()
                [run] = verify(folder / name, target, reference_model=original, options=options).runs
                passed.append(run.outcome == "pass")
                judged = [output for check in run.checks for output in check.outputs if output.floors is not None]
                worst = max(judged, key=lambda output: output.floors / output.limits["floors"], default=None)
                floors = f"{worst.floors:6.2f} floors of {worst.limits['floors']:<3g}" if worst else "no floors"
                line = f"{model:16} {name:13} {target:33} {run.outcome:9} {floors} {time.monotonic() - started:4.0f} s"
                print(line if passed[-1] else f"{line}  {run.message}", flush=True)
    print(f"{sum(passed)} of {len(passed)} faithful exports pass")
    return all(passed)
