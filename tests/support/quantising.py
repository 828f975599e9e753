"""A tiny convolutional net, and its quantised and 16-bit forms as ONNX Runtime's own tools write them."""

import logging

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

_NET = """<ir_version: 10, opset_import: ["" : 17]>
net (float[batch,3,8,8] x) => (float[batch,10] y) {
    [conv1] a0 = Conv<pads=[1,1,1,1]>(x, w1)
    [norm1] a1 = BatchNormalization(a0, gain, shift, mean, variance)
    [relu1] a2 = Relu(a1)
    [pool] a3 = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a2)
    [conv2] b0 = Conv<pads=[1,1,1,1]>(a3, w2, b2)
    [relu2] b1 = Relu(b0)
    [conv3] c0 = Conv<pads=[1,1,1,1]>(b1, w3, b3)
    [skip] c1 = Add(c0, a3)
    [relu3] c2 = Relu(c1)
    [rows] d0 = Reshape(c2, shape)
    [dense] d1 = MatMul(d0, w4)
    [bias] d2 = Add(d1, b4)
    [tanh] d3 = Tanh(d2)
    [flatten] d4 = Flatten(d3)
    [head] y = Gemm<transB=1>(d4, w5, b5)
}"""
SAMPLES = np.random.default_rng(1).standard_normal((32, 3, 8, 8), np.float32)


def weights(seed=0):
    random = np.random.default_rng(seed)
    sizes = {"w1": (8, 3, 3, 3), "w2": (8, 8, 3, 3), "w3": (8, 8, 3, 3), "w4": (16, 16), "w5": (10, 128)}
    found = {name: random.normal(0, np.prod(shape[1:]) ** -0.5, shape) for name, shape in sizes.items()}
    sizes = {"shift": 8, "mean": 8, "b2": 8, "b3": 8, "b4": 16, "b5": 10}
    found |= {name: random.normal(0, 0.2, size) for name, size in sizes.items()}
    found |= {name: random.uniform(0.5, 2, 8) for name in ("gain", "variance")}
    return {name: array.astype(np.float32) for name, array in found.items()} | {"shape": np.int64([0, 8, 16])}


def with_outlier(factor=300):
    """Weights that compute the same, with one channel of `conv2` that much larger."""
    found = weights()
    found["w2"][0] *= factor
    found["b2"][0] *= factor
    found["w3"][:, 0] /= factor
    return found


def net(path, tensors=None, change=("", "")):
    assert change[0] in _NET
    model = parser.parse_model(_NET.replace(*change))
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in (tensors or weights()).items())
    onnx.save(model, path)
    return path


def outputs(path, **more):
    """For `SAMPLES`, with the optimiser off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options).run(None, {"x": SAMPLES, **more})[0]


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self._feeds = iter([feed])

    def get_next(self):
        return next(self._feeds, None)


def static(source, path, exclude=(), *, fold=True, feed=None, **options):
    """Weights have 7 bits, so that no processor's integer sums saturate."""
    if fold:
        quantization.quant_pre_process(source, source := path.with_suffix(".folded.onnx"), skip_symbolic_shape=True)
    options = {"reduce_range": True, "nodes_to_exclude": list(exclude)} | options
    logging.disable()
    try:
        quantization.quantize_static(source, path, _Reader(feed or {"x": SAMPLES}), **options)
    finally:
        logging.disable(logging.NOTSET)
    return path


def operators(source, path, exclude=()):
    return static(source, path, exclude, quant_format=QuantFormat.QOperator, activation_type=QuantType.QUInt8)


def dynamic(source, path, exclude=()):
    quantization.quantize_dynamic(source, path, weight_type=QuantType.QUInt8, nodes_to_exclude=list(exclude))
    return path


def four_bits(source, path, exclude=(), **options):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=16, nodes_to_exclude=list(exclude), **options)
    quantiser.process()
    onnx.save(quantiser.model.model, path)
    return path


def half(source, path, exclude=()):
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True, node_block_list=list(exclude))
    model.topological_sort()
    onnx.save(model.model, path)
    return path
