"""Mixes of a quantised model and its original, held against what ONNX Runtime's own quantisers write."""

from functools import partial

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType

from normcheck.formats.onnx.mixing import write_gauged, write_mix, write_switched
from normcheck.formats.onnx.proto import outline
from normcheck.formats.onnx.rounded_layers import Choice, UnmixableError, layers_between
from support import quantising
from support.quantising import outputs, static

FORMS = {
    "QDQ": static,
    "with its batch norm": partial(static, fold=False),
    "per channel": partial(static, per_channel=True, activation_type=QuantType.QUInt8),
    "with its Relu": partial(static, extra_options={"ActivationSymmetric": True}),
    "16-bit": partial(static, activation_type=QuantType.QUInt16),
    "only Conv": partial(static, op_types_to_quantize=["Conv"]),
    "a pair for each reader": partial(static, extra_options={"DedicatedQDQPair": True, "AddQDQPairToWeight": True}),
    "forced": partial(static, extra_options={"ForceQuantizeNoInputCheck": True}),
    "QOperator": quantising.operators,
    "dynamic": quantising.dynamic,
    "MatMulNBits": quantising.four_bits,
    "4-bit QDQ": partial(quantising.four_bits, quant_format=QuantFormat.QDQ),
    "f16": quantising.half,
}


def layers_of(model, original):
    return layers_between(*(outline(path, path.name) for path in (model, original)), model.parent, {"x": "x", "y": "y"})


def apart(got, right):
    return np.linalg.norm(got - right) / np.linalg.norm(right)


def alone(layers, folder):
    """Each layer's error at the output, and its reading."""
    switches = write_switched(layers, path := folder / "switched.onnx", [])
    right = outputs(path, **switches(Choice()))
    errors = {layer.name: apart(outputs(path, **switches(layer.alone)), right) for layer in layers.layers}
    _, read = write_gauged(layers, path)
    return errors, dict(zip(errors, read(outputs(path)), strict=True))


@pytest.mark.parametrize("form", FORMS)
def test_a_mix_is_what_the_quantiser_writes_when_it_excludes_those_nodes(form, tmp_path):
    original = quantising.net(tmp_path / "float.onnx", quantising.with_outlier())
    layers = layers_of(FORMS[form](original, tmp_path / "small.onnx"), original)
    names, right = [layer.name for layer in layers.layers], outputs(original)
    assert not layers.changed
    for excluded in ([], names[-1:], [name for name in names if name in ("conv2", "conv3")]):
        write_mix(layers, layers.excluding(excluded), tmp_path / "mix.onnx")
        real = outputs(FORMS[form](original, tmp_path / "real.onnx", excluded))
        assert apart(outputs(tmp_path / "mix.onnx"), real) <= apart(real, right) / 10 + 1e-6


@pytest.mark.parametrize(
    ("tensor", "layer", "factor"),
    [("x", "conv1", 0.1), ("b1", "conv2", 0.1), ("c0", "conv3", 60), ("c2", "skip", 60), ("d2", "dense", 0.02)],
)
def test_a_bad_range_is_blamed_on_the_layer_that_makes_the_tensor(tensor, layer, factor, tmp_path):
    original = quantising.net(tmp_path / "float.onnx")
    bounds = {"rmin": np.float32(-4 * factor * (tensor not in ("b1", "c2"))), "rmax": np.float32(4 * factor)}
    overrides = {tensor: [{key: np.array(bound) for key, bound in bounds.items()}]}
    model = static(original, tmp_path / "small.onnx", extra_options={"TensorQuantOverrides": overrides})
    errors, readings = alone(layers_of(model, original), tmp_path)
    assert errors.pop(layer) > 3 * max(errors.values())
    assert [name for name, reading in readings.items() if reading.clipped > 0.01] == [layer] * (factor < 1)
    assert min(readings, key=lambda name: readings[name].signal / readings[name].noise) == layer
    if tensor == "x":
        assert readings[layer].clipped == pytest.approx(np.mean(np.abs(quantising.SAMPLES) > 0.4), abs=0.005)


def test_a_relu_that_was_folded_behind_a_pooling_comes_back_without_its_quantiser(tmp_path):
    pooling = "MaxPool<kernel_shape=[2,2], strides=[2,2]>"
    change = (
        f"[relu1] a2 = Relu(a1)\n    [pool] a3 = {pooling}(a2)",
        f"[pool] a2 = {pooling}(a1)\n [relu1] a3 = Relu(a2)",
    )
    original = quantising.net(tmp_path / "float.onnx", change=change)
    layers = layers_of(static(original, tmp_path / "small.onnx"), original)
    write_mix(layers, Choice(), tmp_path / "mix.onnx")
    assert apart(outputs(tmp_path / "mix.onnx"), outputs(original)) < 1e-5
    assert max(alone(layers, tmp_path)[0].values()) < 0.1


def test_the_share_of_weights_that_a_range_clips(tmp_path):
    original, limit = quantising.net(tmp_path / "float.onnx"), np.array(0.1, np.float32)
    options = {"TensorQuantOverrides": {"w3": [{"rmin": -limit, "rmax": limit}]}}
    layers = layers_of(static(original, tmp_path / "small.onnx", reduce_range=False, extra_options=options), original)
    clipped = {layers.names[block][0]: check.clipped for block, check in layers.checks.items() if check.clipped}
    assert clipped == {"conv3": pytest.approx(np.mean(np.abs(quantising.weights()["w3"]) > limit), abs=0.02)}


@pytest.mark.parametrize(
    ("form", "weight", "change", "layer"),
    [
        ("QDQ", "w1", None, "conv1"),
        ("QDQ", "b2", None, "conv2"),
        ("QDQ", None, ("<pads=[1,1,1,1]>(b1", "<pads=[0,0,2,2]>(b1"), "conv3"),
        ("a pair for each reader", "w3", None, "conv3"),
        ("QOperator", "w5", None, "head"),
        ("dynamic", "w4", None, "dense"),
        ("MatMulNBits", "w4", None, "dense"),
        ("4-bit QDQ", "w4", None, "dense"),
        ("f16", "b3", None, "conv3"),
        ("f16", None, ("Tanh", "Softsign"), "tanh"),
        ("f16", None, ("Add(c0, a3)", "Add(c0, b1)"), "skip"),
        ("f16", None, ("MaxPool<", "MaxPool<ceil_mode=1, "), "pool"),
        (
            "dynamic",
            None,
            ("[relu2] b1 = Relu(b0)\n    [conv3] c0 = Conv<pads=[1,1,1,1]>(b1", "[conv3] c0 = Conv<pads=[1,1,1,1]>(b0"),
            "conv3",
        ),
    ],
)
def test_a_layer_that_differs_by_more_than_rounding_is_not_ranked(form, weight, change, layer, tmp_path):
    weights = quantising.weights() | ({weight: quantising.weights(1)[weight]} if weight else {})
    model = FORMS[form](quantising.net(tmp_path / "other.onnx", weights, change or ("", "")), tmp_path / "small.onnx")
    layers = layers_of(model, quantising.net(tmp_path / "float.onnx"))
    assert [layers.names[block] for block in layers.changed] == [[layer]]
    assert layer not in [one.name for one in layers.layers]


def test_nodes_pair_by_their_own_names_where_tensors_have_others(tmp_path):
    original = quantising.net(tmp_path / "float.onnx", quantising.with_outlier())
    model = onnx.load(path := static(original, tmp_path / "small.onnx"))
    inner = {name for node in model.graph.node for name in node.output} - {"y"}
    for node in model.graph.node:
        for side in (node.input, node.output):
            side[:] = [f"t/{name}/t" if name in inner else name for name in side]
    onnx.save(model, path)
    errors, _ = alone(layers_of(path, original), tmp_path)
    assert max(errors, key=errors.get) == "conv2"
    for node in model.graph.node:
        node.name = ""
    onnx.save(model, path)
    with pytest.raises(UnmixableError):
        layers_of(path, original)


def test_products_of_constants_leave_a_model_mixable(tmp_path):
    """DETR's decoder starts from learnt queries, whose attention depends on no input."""
    chain = "".join(f"[query{n}] q{n + 1} = MatMul(q{n}, w4)\n" for n in range(6))
    tensors = quantising.weights() | {"q0": np.ones((8, 16), np.float32)}
    original = quantising.net(tmp_path / "float.onnx", tensors, ("[bias] d2 = Add(d1, b4)", f"{chain}d2 = Add(d1, q6)"))
    layers = layers_of(quantising.dynamic(original, tmp_path / "small.onnx"), original)
    assert {"conv2", "dense"} <= {layer.name for layer in layers.layers}
