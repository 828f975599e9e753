"""Train a digit classifier, quantise it, and save 540 pictures that it has not seen, all in the current folder.

The digits are the UCI data set "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak (CC BY 4.0),
as scikit-learn ships it.
"""

import logging
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

GRAPH = """<ir_version: 10, opset_import: ["" : 17]>
digits (float[1,1,8,8] pixels) => (float[1,10] logits) {
    [flatten] flat = Flatten(pixels)
    [fc1] sum1 = Gemm(flat, w1, b1)
    [relu1] hidden1 = Relu(sum1)
    [fc2] sum2 = Gemm(hidden1, w2, b2)
    [relu2] hidden2 = Relu(sum2)
    [fc3] logits = Gemm(hidden2, w3, b3)
}"""
logging.disable(logging.WARNING)  # the quantiser's advice on preprocessing


class Calibration(CalibrationDataReader):
    def __init__(self):
        self.rest = iter(training[:200])

    def get_next(self):
        return next(({"pixels": np.float32(picture / 255).reshape(1, 1, 8, 8)} for picture in self.rest), None)


def save(name, weights):
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(x), key) for key, x in weights.items())
    onnx.save(model, name)


pictures, labels = load_digits(return_X_y=True)
pictures = np.round(pictures * 255 / 16).astype(np.uint8)
training, held_out, known, right = train_test_split(pictures, labels, test_size=540, random_state=0)
for number, (picture, label) in enumerate(zip(held_out, right, strict=True)):
    Path(f"val/{label}").mkdir(parents=True, exist_ok=True)
    Image.fromarray(picture.reshape(8, 8)).save(f"val/{label}/{number}.png")

net = MLPClassifier((48, 32), learning_rate_init=0.01, tol=0.01, random_state=0).fit(training / 255, known)
weights = {f"{kind}{n}": x for kind, xs in (("w", net.coefs_), ("b", net.intercepts_)) for n, x in enumerate(xs, 1)}
# One weight is made huge. It reads a corner that is always blank, so the float model gives the same answers. But with
# one scale for all of that layer's weights, the others are left few steps.
weights["w1"][0, 0] = 30
save("float.onnx", weights)
quantize_static("float.onnx", "int8.onnx", Calibration(), reduce_range=True)
quantize_static("float.onnx", "mixed.onnx", Calibration(), reduce_range=True, nodes_to_exclude=["fc1"])
