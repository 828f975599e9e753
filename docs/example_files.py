"""Write the files that guide.md uses into a new temporary folder, and print its path."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

random = np.random.default_rng(0)
WEIGHTS = {"w": random.normal(0, 0.06, (256, 256)), "b": random.normal(0, 0.1, 256)}
LAYER = "product = MatMul(x, w) \n total = Add(product, b) \n"
# Each round trip changes nothing, and costs time.
DETOUR = "".join(f"up{n} = Sinh(step{n}) \n step{n + 1} = Asinh(up{n}) \n" for n in range(20))
MODELS = {
    "net.onnx": LAYER + "y = Tanh(total)",
    "rewritten.onnx": "total = Gemm(x, w, b) \n y = Tanh(total)",
    "broken.onnx": "product = MatMul(x, w) \n total = Sub(product, b) \n y = Tanh(total)",
    "slow.onnx": LAYER + "step0 = Tanh(total) \n" + DETOUR + "y = Identity(step20)",
}


def save_model(path, nodes):
    header = '<ir_version: 9, opset_import: ["" : 17]> net (float[8,256] x) => (float[8,256] y)'
    model = onnx.parser.parse_model(f"{header} {{ {nodes} }}")
    for node in model.graph.node:
        node.name = node.output[0]
    for name, values in WEIGHTS.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), name))
    onnx.save(model, path)


if __name__ == "__main__":
    folder = Path(tempfile.mkdtemp(prefix="normcheck-guide-"))
    for name, nodes in MODELS.items():
        save_model(folder / name, nodes)
    # numpy stands in for the framework that the model was trained in.
    x = np.float32(random.normal(size=(8, 256)))
    np.savez(folder / "inputs.npz", x=x)
    np.savez(folder / "outputs.npz", y=np.float32(np.tanh(x @ WEIGHTS["w"] + WEIGHTS["b"])))
    print(folder)
