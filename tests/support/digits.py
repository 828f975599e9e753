"""Real labelled digits, and a small classifier that is trained on the spot.

The digits are the UCI data set "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak (CC BY 4.0),
as scikit-learn ships it.
"""

from functools import cache
from importlib.metadata import distribution

import numpy as np
import onnx
from onnx import numpy_helper, parser
from PIL import Image

HELD_OUT = 540
# The nodes that have weights, in order.
LAYERS = ("fc1", "fc2", "fc3")
_GRAPH = """<ir_version: 10, opset_import: ["" : 17]>
digits (float[{batch},1,8,8] pixels) => (float[{batch},10] logits) {{
    [flatten] flat = Flatten(pixels)
    [fc1] sum1 = Gemm(flat, w1, b1)
    [relu1] hidden1 = Relu(sum1)
    [fc2] sum2 = Gemm(hidden1, w2, b2)
    [relu2] hidden2 = Relu(sum2)
    [fc3] logits = Gemm(hidden2, w3, b3)
}}"""


@cache
def _shuffled():
    # This is the file that `load_digits` reads. Importing scikit-learn would take longer than the training does.
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.random.default_rng(0).permutation(np.loadtxt(path, np.int64, delimiter=","))
    return np.round(table[:, :64] * 255 / 16).astype(np.uint8).reshape(-1, 8, 8), table[:, 64]


def held_out():
    """The 540 pictures that the model has not seen, as uint8 [N,8,8] from 0 to 255, and their classes."""
    return tuple(array[:HELD_OUT].copy() for array in _shuffled())


def training():
    """The other 1,257, in the same form."""
    return tuple(array[HELD_OUT:].copy() for array in _shuffled())


def npz(path, count=HELD_OUT, *, labelled=True):
    """The first held-out samples as the model takes them, under `pixels` and `label`."""
    pictures, labels = (array[:count] for array in held_out())
    np.savez(path, pixels=pictures[:, None].astype(np.float32), **{"label": labels} if labelled else {})
    return path


def class_folders(folder, count=HELD_OUT, names="0123456789"):
    """The first held-out samples as `CLASS/NUMBER.png`, where the number is the place in `held_out`."""
    for number, (picture, label) in enumerate(zip(*(array[:count] for array in held_out()), strict=True)):
        (folder / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / names[label] / f"{number:03}.png")
    return folder


def weights(seed=0, steps=200):
    """`w1`, `b1` to `w3`, `b3`. By default they get about 96% of the held-out samples right; fewer steps get less."""
    return {name: array.copy() for name, array in _trained(seed, steps).items()}


@cache
def _trained(seed, steps):
    """Gradient descent with momentum on the cross-entropy."""
    random, (pictures, labels) = np.random.default_rng(seed), training()
    inputs = pictures.reshape(-1, 64) / 255
    sizes = (64, 48), (48, 32), (32, 10)
    matrices = [random.normal(0, (2 / rows) ** 0.5, (rows, columns)) for rows, columns in sizes]
    biases = [np.zeros(columns) for _, columns in sizes]
    speeds = {id(array): np.zeros_like(array) for array in (*matrices, *biases)}
    for step in range(steps):
        chosen = random.integers(len(inputs), size=128)
        layers = [inputs[chosen]]
        for matrix, bias in zip(matrices, biases, strict=True):
            layers.append(np.maximum(layers[-1] @ matrix + bias, -np.inf if matrix is matrices[-1] else 0))
        odds = np.exp(layers[-1] - layers.pop().max(axis=1, keepdims=True))
        error = (odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[labels[chosen]]) / len(chosen)
        for matrix, bias, read in reversed(list(zip(matrices, biases, layers, strict=True))):
            slopes, error = (read.T @ error, error.sum(axis=0)), error @ matrix.T * (read > 0)
            for array, slope in zip((matrix, bias), slopes, strict=True):
                speeds[id(array)] = 0.9 * speeds[id(array)] + slope
                array -= 0.15 * (1 - step / steps) * speeds[id(array)]
    matrices[0] /= 255
    named = {f"{kind}{n}": a for kind, arrays in (("w", matrices), ("b", biases)) for n, a in enumerate(arrays, 1)}
    return {name: array.astype(np.float32) for name, array in named.items()}


def model(path, batch=1, tensors=None):
    """Save the classifier: `pixels` [batch,1,8,8] from 0 to 255 give `logits` [batch,10].

    A batch of None is open. `tensors` take the place of the usual `weights()`.
    """
    proto = parser.parse_model(_GRAPH.format(batch=batch or "batch"))
    proto.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in (tensors or weights()).items())
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(proto, path)
    return path


def logits(pictures, tensors=None):
    """What the classifier gives for these pictures, worked out with numpy."""
    tensors, values = tensors or weights(), pictures.reshape(-1, 64).astype(np.float32)
    for layer in "123":
        values = (values if layer == "1" else np.maximum(values, 0)) @ tensors[f"w{layer}"] + tensors[f"b{layer}"]
    return values
