"""Where each model's f32 file comes from. A builder writes it to the path that it is given."""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

Builder: TypeAlias = Callable[[Path], object]
PIPER_VOICE = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


def from_hub(repository: str, name: str) -> Builder:
    return lambda path: shutil.copyfile(hf_hub_download(repository, name), path)


def from_wheel(requirement: str, member: str) -> Builder:
    return lambda path: path.write_bytes(read_from_wheel(requirement, member))


def read_from_wheel(requirement: str, member: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        download = ["pip", "download", "--quiet", "--no-deps", "--only-binary", ":all:", "--dest", folder, requirement]
        subprocess.run([sys.executable, "-m", *download], check=True)
        [wheel] = Path(folder).iterdir()
        with zipfile.ZipFile(wheel) as archive:
            return archive.read(member)


def random_forest(path: Path) -> None:
    from sklearn.datasets import load_digits
    from sklearn.ensemble import RandomForestClassifier

    _fit_and_export(RandomForestClassifier(30, random_state=0), *load_digits(return_X_y=True), path)


def gradient_boosting(path: Path) -> None:
    from sklearn.datasets import load_breast_cancer
    from sklearn.ensemble import GradientBoostingClassifier

    data = load_breast_cancer()
    _fit_and_export(GradientBoostingClassifier(random_state=0), data.data, data.target_names[data.target], path)


def _fit_and_export(estimator: Any, features: np.ndarray, labels: np.ndarray, path: Path) -> None:
    """skl2onnx's default export gives a label, and a sequence of maps from each class to its probability."""
    from skl2onnx import to_onnx

    features = features.astype(np.float32)
    onnx.save(to_onnx(estimator.fit(features, labels), features[:1]), path)


def dinov2(path: Path) -> None:
    import torch
    from transformers import AutoModel

    _export(
        AutoModel.from_pretrained("facebook/dinov2-small"),
        lambda model, pixels: model(pixels).last_hidden_state,
        {"pixel_values": (torch.zeros(2, 3, 224, 224), {0: "batch_size"})},
        {"last_hidden_state": {0: "batch_size"}},
        path,
    )


def whisper_encoder(path: Path) -> None:
    import torch
    from transformers import WhisperModel

    # Optimum leaves every axis free, although the model takes only 80 features and 3,000 frames.
    free = {0: "batch_size", 1: "feature_size", 2: "encoder_sequence_length"}
    _export(
        WhisperModel.from_pretrained("openai/whisper-tiny").encoder,
        lambda model, features: model(features).last_hidden_state,
        {"input_features": (torch.zeros(1, 80, 3000), free)},
        {"last_hidden_state": {0: "batch_size", 1: "encoder_sequence_length / 2"}},
        path,
    )


def cross_encoder(path: Path) -> None:
    import torch
    from transformers import AutoModelForSequenceClassification

    names, ones = ("input_ids", "attention_mask", "token_type_ids"), torch.ones(2, 8, dtype=torch.int64)
    _export(
        AutoModelForSequenceClassification.from_pretrained("cross-encoder/ms-marco-MiniLM-L6-v2"),
        lambda model, *values: model(**dict(zip(names, values, strict=True))).logits,
        {name: (ones.clone(), {0: "batch_size", 1: "sequence_length"}) for name in names},
        {"logits": {0: "batch_size"}},
        path,
    )


def distilgpt2(path: Path) -> None:
    """With a cache, and with the names that Optimum gives its tensors and their axes."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    def step(model: Any, tokens: Any, *rest: Any) -> tuple[Any, ...]:
        *past, mask, positions = rest
        cache = DynamicCache(config=model.config)
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        logits = model(tokens, past_key_values=cache, attention_mask=mask, position_ids=positions).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    parts = [f"{layer}.{part}" for layer in range(6) for part in ("key", "value")]
    new, before, after = {0: "batch_size", 1: "sequence_length"}, "past_sequence_length", "past_sequence_length + 1"
    _export(
        AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"),
        step,
        {
            "input_ids": (torch.ones(2, 3, dtype=torch.int64), new),
            **{f"past_key_values.{part}": (torch.zeros(2, 12, 5, 64), {0: "batch_size", 2: before}) for part in parts},
            "attention_mask": (torch.ones(2, 8, dtype=torch.int64), {0: "batch_size", 1: after}),
            "position_ids": (torch.arange(5, 8).repeat(2, 1), new),
        },
        {"logits": new, **{f"present.{part}": {0: "batch_size", 2: after} for part in parts}},
        path,
    )


def _export(
    model: Any,
    call: Callable[..., Any],
    inputs: dict[str, tuple[Any, dict[int, str]]],
    outputs: dict[str, dict[int, str]],
    path: Path,
) -> None:
    """Trace `call(model, *inputs)`. Each input has a value and, like each output, the names of its free axes."""
    import torch

    class Traced(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *values: Any) -> Any:
            return call(self.model, *values)

    torch.onnx.export(
        Traced().eval(),
        tuple(value for value, _ in inputs.values()),
        str(path),
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes={name: axes for name, (_, axes) in inputs.items()} | outputs,
        opset_version=18,
        dynamo=False,
    )


def resnet18(path: Path) -> None:
    """timm's weights, with the graph written out here so that torch is not needed."""
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    nodes = _resnet18_nodes()
    used = {name for node in nodes for name in node.input}
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 224, 224])],
        [helper.make_tensor_value_info("fc", TensorProto.FLOAT, [1, 1000])],
        [numpy_helper.from_array(array, name) for name, array in weights.items() if name in used],
    )
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)]), path)


def _resnet18_nodes() -> list[onnx.NodeProto]:
    nodes = []

    def add(operator: str, name: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def convolve(x: str, conv: str, norm: str, size: int, stride: int) -> str:
        x = add("Conv", conv, x, f"{conv}.weight", kernel_shape=[size] * 2, strides=[stride] * 2, pads=[size // 2] * 4)
        parts = (f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        return add("BatchNormalization", norm, x, *parts)

    x = add("Relu", "act1", convolve("image", "conv1", "bn1", 7, 2))
    x = add("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for layer in range(1, 5):
        for block in range(2):
            name, stride = f"layer{layer}.{block}", 2 if layer > 1 and block == 0 else 1
            y = add("Relu", f"{name}.act1", convolve(x, f"{name}.conv1", f"{name}.bn1", 3, stride))
            y = convolve(y, f"{name}.conv2", f"{name}.bn2", 3, 1)
            if stride == 2:
                x = convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", 1, 2)
            x = add("Relu", f"{name}.act2", add("Add", f"{name}.add", y, x))
    x = add("Flatten", "flatten", add("GlobalAveragePool", "pool", x))
    add("Gemm", "fc", x, "fc.weight", "fc.bias", transB=1)
    return nodes
