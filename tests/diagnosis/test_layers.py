"""Which layers hurt, through whole runs: with a metric, and after a mismatch."""

import time

import numpy as np
import onnx
import openvino
import pytest

from normcheck import Options, verify
from normcheck.diagnosis.ranking import Source
from normcheck.diagnosis.remedy import Score, attempts, find_remedy
from support import digits, models, quantising, tflite_models
from support.tflite_models import Operator, Tensor, constant


def diagnosed(model, originals, target="onnxruntime:cpu", **files):
    options = Options(time=0, checks=["first_run"], metrics=files.pop("metrics", []))
    [run] = verify(model, target, reference_model=originals, options=options, **files).runs
    assert run.outcome == "mismatch", run.message
    return run.diagnosis


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    """A net with an outlier channel in `conv2`, its quantised form, and the options of a run on its samples."""
    folder = tmp_path_factory.mktemp("net")
    original = quantising.net(folder / "float.onnx", quantising.with_outlier())
    on_samples = {"dataset": models.npz(folder / "samples.npz", x=quantising.SAMPLES), "metrics": ["cosine"]}
    return quantising.static(original, folder / "int8.onnx"), original, on_samples


def test_the_advice_brings_its_gain_when_the_quantiser_is_given_it(tmp_path):
    import onnxruntime

    weights = digits.weights()
    for name, place, factor in (("w2", np.s_[:, 3], 300), ("b2", 3, 300), ("w3", 3, 1 / 300)):
        weights[name][place] *= factor
    original = digits.model(tmp_path / "float.onnx", None, weights)
    feed = {"pixels": digits.training()[0][:200, None].astype(np.float32)}
    model = quantising.static(original, tmp_path / "int8.onnx", feed=feed)
    found = diagnosed(model, original, dataset=digits.npz(tmp_path / "digits.npz"))
    remedy, (pictures, labels) = found.remedy, digits.held_out()
    assert (found.cause, found.step, found.layers[0].node) == ("precision", "int8.onnx", "fc2")
    assert (remedy.metric, remedy.samples, remedy.enough) == ("top1", digits.HELD_OUT, True)
    assert ("fc1" in remedy.nodes_to_exclude, f"nodes_to_exclude={remedy.nodes_to_exclude}" in found.message) == (
        False,
        True,
    )

    def top1(path):
        [logits] = onnxruntime.InferenceSession(path).run(None, {"pixels": pictures[:, None].astype(np.float32)})
        return np.mean(logits.argmax(1) == labels)

    mended = quantising.static(original, tmp_path / "mended.onnx", remedy.nodes_to_exclude, feed=feed)
    assert top1(original) - top1(model) == pytest.approx(remedy.drop_before, abs=0.002)
    assert top1(original) - top1(mended) == pytest.approx(remedy.drop_after, abs=0.002)


def test_a_mismatch_gets_the_same_ranking_without_a_data_set(net):
    found = diagnosed(*net[:2], inputs={"x": quantising.SAMPLES})
    remedy = found.remedy
    assert (found.cause, found.layers[0].node, found.layers[0].operator) == ("precision", "conv2", "Conv")
    assert (remedy.metric, remedy.nodes_to_exclude, remedy.enough) == ("l2_rel", ["conv2", "conv3"], False)
    assert remedy.drop_after < remedy.drop_before / 5


def test_an_original_from_before_an_equalisation_still_gives_the_layer_with_a_warning(net, tmp_path):
    found = diagnosed(net[0], quantising.net(tmp_path / "earlier.onnx"), **net[2])
    assert (found.layers[0].node, found.remedy.nodes_to_exclude) == ("conv2", ["conv2", "conv3"])
    assert "inflates" in found.message


def test_a_bug_in_a_quantised_layer_is_still_found_as_one(tmp_path):
    wrong = quantising.net(tmp_path / "wrong.onnx", change=("<pads=[1,1,1,1]>(a3", "<pads=[0,0,2,2]>(a3"))
    found = diagnosed(quantising.static(wrong, tmp_path / "int8.onnx"), quantising.net(tmp_path / "float.onnx"))
    assert (found.cause, found.nodes, found.layers) == ("node", ["conv2"], [])


@pytest.mark.parametrize(("quantised", "word"), [(True, "retraining"), (False, "neither quantised")])
def test_a_retrained_model_has_no_layer_to_blame(quantised, word, net, tmp_path):
    model = quantising.net(tmp_path / "other.onnx", quantising.weights(1))
    found = diagnosed(quantising.static(model, tmp_path / "int8.onnx") if quantised else model, net[1], **net[2])
    assert (found.cause, found.nodes, found.layers, found.remedy, word in found.message) == (
        "unknown",
        [],
        [],
        None,
        True,
    )


def test_an_overflow_counts_as_clipping(tmp_path):
    text = """(float[4,8] x) => (float[4,8] y) { a = Tanh(x) \n b = Mul(a, large) \n c = Mul(b, b) \n d = Sqrt(c)
              e = Div(d, large) \n y = Add(e, a) }"""
    original = models.save(tmp_path / "float.onnx", text, {"large": np.float32(400)})
    x = np.linspace(-2, 2, 32, dtype=np.float32).reshape(4, 8)
    found = diagnosed(quantising.half(original, tmp_path / "f16.onnx"), original, "onnx:cpu", inputs={"x": x})
    assert (found.cause, found.nodes, found.layers[0].node) == ("precision", ["n2"], "n2")
    assert found.layers[0].clipped == pytest.approx(np.mean((400 * np.tanh(x)) ** 2 > 65504))
    assert (found.remedy.nodes_to_exclude, found.remedy.enough) == (["n2", "n3"], True)
    assert "node_block_list" in found.message


def test_a_float_model_on_a_target_with_16_bits_is_simulated(tmp_path):
    text = "(float[n,8] x) => (float[n,8] y) { a = Tanh(x) \n b = Add(a, large) \n c = Sub(b, large) \n y = Sin(c) }"
    model = models.save(tmp_path / "float.onnx", text, {"large": np.float32(200)})
    samples = models.npz(tmp_path / "samples.npz", x=quantising.SAMPLES[:, 0, 0])
    found = diagnosed(model, None, "planted:cpu,precision=bf16", dataset=samples, metrics=["cosine"])
    assert (found.step, sorted(found.remedy.nodes_to_exclude)) == ("planted:cpu,precision=bf16", ["n1", "n2"])
    assert "simulation" in found.message


@pytest.mark.parametrize("in_a_chain", [False, True])
def test_an_ir_is_ranked_by_its_inner_tensors_or_by_its_source(in_a_chain, net, tmp_path):
    model, original, on_samples = net
    openvino.save_model(openvino.convert_model(model), tmp_path / "int8.xml", compress_to_fp16=False)
    found = diagnosed(tmp_path / "int8.xml", [model, original][1 - in_a_chain :], "openvino:cpu", **on_samples)
    assert (found.step, found.layers[0].node[:5]) == ("int8.onnx" if in_a_chain else "int8.xml", "conv2")
    assert (found.remedy is None, "not run" in found.message) == (not in_a_chain, not in_a_chain)


def test_a_tflite_models_integers_are_compared_as_what_they_stand_for(tmp_path):
    random, shape = np.random.default_rng(0), (1, 32)
    weights = [np.round(random.normal(0, 22, (32, 32))).astype("int8") for _ in range(3)]
    layers = [Operator("FULLY_CONNECTED", [f"a{n}", f"w{n}", None], [f"a{n + 1}"]) for n in range(3)]
    floats = {f"a{n}": Tensor(shape) for n in range(4)} | {
        f"w{n}": constant(w / np.float32(128)) for n, w in enumerate(weights)
    }
    original = tflite_models.save(tmp_path / "float.tflite", floats, layers, ["a0"], ["a3"])
    tensors = {f"a{n}": Tensor(shape, "int8", (1 / 200 if n == 2 else 1 / 30, 3)) for n in range(4)}
    tensors |= {f"w{n}": constant(w, (1 / 128, 0)) for n, w in enumerate(weights)} | dict.fromkeys("xy", Tensor(shape))
    layers = [Operator("QUANTIZE", ["x"], ["a0"]), *layers, Operator("DEQUANTIZE", ["a3"], ["y"])]
    model = tflite_models.save(tmp_path / "int8.tflite", tensors, layers, ["x"], ["y"])
    samples = models.npz(tmp_path / "samples.npz", x=random.standard_normal((32, 32), np.float32))
    worst = diagnosed(model, original, "litert:cpu", dataset=samples, metrics=["cosine"]).layers[0]
    assert (worst.node, worst.clipped > 0.2) == ("a2", True)


def test_a_detector_is_watched_before_it_picks_its_rows(tmp_path):
    picking = "[head] s = Gemm<transB=1>(d4, w5, b5) \n k = Greater(s, bar) \n i = NonZero(k) \n y = Cast<to=1>(i)"
    weights = quantising.with_outlier() | {"bar": np.float32(0.5)}
    original = quantising.net(tmp_path / "float.onnx", weights, ("[head] y = Gemm<transB=1>(d4, w5, b5)", picking))
    model = onnx.load(original)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    onnx.save(model, original)
    found = diagnosed(quantising.static(original, tmp_path / "int8.onnx"), original, inputs={"x": quantising.SAMPLES})
    assert (found.layers[0].node, found.layers[0].l2_rel > 2 * found.layers[1].l2_rel) == ("conv2", True)


class _Endless:
    clock = staticmethod(time.monotonic)

    def seconds_left(self):
        return 1e9


@pytest.mark.parametrize(
    ("drops", "names", "enough"),
    [([9, 0.9, 0.5, 0.2], "abc", True), ([0.7, 0.6, 0.5, 0.2], "a", True), ([9, 3, 2.9, 2.8], "abc", False)],
)
def test_the_remedy_is_the_shortest_list_that_is_enough_or_else_the_best_few(drops, names, enough):
    sources = [Source(4, ("a",)), Source(3, ("b", "c")), Source(1, ("c",)), *(Source(0.5, (n,)) for n in "def")]
    ladder = attempts(sources)
    assert ["".join(one.names) for one in ladder] == ["a", "abc", "abcd", "abcde"]

    def run(tried):
        drop = drops[[one.names for one in ladder].index(tried)]
        return Score(drop, drop <= 1)

    found, score = find_remedy(ladder, 10, 1, run, _Endless())
    assert ("".join(found), score.is_enough) == (names, enough)
