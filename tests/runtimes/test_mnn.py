"""What is MNN's own: its files, its converter, its packed tensors and its silences."""

import subprocess
import sys

import flatbuffers
import numpy as np
import pytest

from normcheck import Rule
from normcheck.errors import InputError
from normcheck.formats import read_model
from normcheck.runtimes import mnn
from normcheck.runtimes.base import Setup
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import Supervision
from normcheck.schema.targets import Target
from normcheck.signature import TensorInfo
from support import models
from support.running import check_named, cli, run_one

pytest.importorskip("MNN")


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


# Neither 3 nor 5 channels fill MNN's packs, so a packed tensor that is read as a plain one is wrong.
KERNEL = noise(5, 3)
IMAGE = noise(2, 3, 4, 6)
FEATURES = np.einsum("oc,nchw->nohw", KERNEL, IMAGE)


def convert(source, *flags):
    """In a process of its own, since the converter leaves files in its working directory."""
    converted = source.with_suffix(".mnn")
    program = [sys.executable, "-c", "import sys, _tools; _tools.mnnconvert(sys.argv)"]
    arguments = ["-f", "ONNX", "--modelFile", source, "--MNNModel", converted, *flags]
    subprocess.run([*program, *arguments], cwd=source.parent, check=True, capture_output=True)
    return converted


def convolution(path):
    text = "(float[n,3,h,w] x, float[2] spare) => (float[n,5,h,w] y) { features = Conv(x, k) \n y = Abs(features) }"
    return models.save(path, text, {"k": KERNEL[..., None, None]})


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return convert(convolution(tmp_path_factory.mktemp("plain") / "m.onnx"))


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """Its input and output are NC4HW4, as in every file from an older converter."""
    text = "(float[1,3,4,6] x) => (float[1,5,4,6] y) { y = Conv(x, k) }"
    source = models.save(tmp_path_factory.mktemp("packed") / "m.onnx", text, {"k": KERNEL[..., None, None]})
    return convert(source, "--keepInputFormat=0")


def feed(image):
    return {"x": image, "spare": np.zeros(2, np.float32)}


def test_reads_the_signature_without_the_runtime(plain, packed):
    found, model = read_model("no-suffix", plain)
    assert found.name == "mnn"
    assert model.signature.inputs == (
        TensorInfo("x", "float32", (1, 3, None, None), "NCHW"),
        TensorInfo("spare", "float32", (2,)),
    )
    assert model.signature.outputs == (TensorInfo("y"),)
    assert "features" in model.inner
    assert model.unused_inputs == {"spare"}
    assert read_model("m.mnn", packed)[1].signature.inputs == (TensorInfo("x", "float32", (1, 3, 4, 6), "NCHW"),)


@pytest.fixture
def unlabelled(tmp_path, monkeypatch):
    """A file saved from MNN's expressions: it has no label at its end, and lists no outputs."""
    monkeypatch.chdir(tmp_path)
    mnn._identity_net({})
    return tmp_path / "identity.mnn"


def test_outputs_that_are_not_listed_are_the_tensors_that_nothing_reads(unlabelled):
    assert read_model("m.mnn", unlabelled)[1].signature.outputs == (TensorInfo("y"),)


def test_a_file_cut_anywhere_is_refused(plain, unlabelled, tmp_path):
    for whole in (plain.read_bytes(), unlabelled.read_bytes()):
        # Up to three bytes of padding end a file, and nothing is lost with them.
        for size in [*range(1, len(whole) - 100, 17), *range(len(whole) - 100, len(whole) - 3)]:
            (tmp_path / "cut").write_bytes(whole[:size])
            with pytest.raises(InputError, match="MNN model"):
                read_model("m.mnn", tmp_path / "cut")


def test_another_format_under_its_suffix_is_refused(tmp_path):
    with pytest.raises(InputError, match="MNN model"):
        read_model("m.mnn", models.two_outputs(tmp_path / "m.onnx"))


def test_weights_in_a_second_file_travel_and_must_be_whole(tmp_path):
    table = noise(600, 8)
    text = "(int64[4] ids) => (float[4,8] y) { rows = Gather(table, ids) \n y = LayerNormalization(rows, one, zero) }"
    weights = {"table": table, "one": np.ones(8, np.float32), "zero": np.zeros(8, np.float32)}
    model = convert(models.save(tmp_path / "m.onnx", text, weights), "--saveExternalData")
    second = tmp_path / "m.mnn.weight"
    info = read_model("m.mnn", model)[1]
    assert (info.config_bytes, info.roles["ids"].table_size) == (second.stat().st_size, 600)

    ids = np.array([0, 599, 7, 7], np.int32)
    answer = (table[ids] - table[ids].mean(1, keepdims=True)) / np.sqrt(table[ids].var(1, keepdims=True) + 1e-5)
    run = run_one(model, "mnn:cpu", {"ids": ids}, {"y": answer})
    assert run.outcome == "pass", run.message
    second.write_bytes(second.read_bytes()[:-4])
    with pytest.raises(InputError, match="truncated"):
        run_one(model, "mnn:cpu")
    second.unlink()
    with pytest.raises(InputError, match=r"\.mnn\.weight"):
        run_one(model, "mnn:cpu")


def test_packed_tensors_are_fed_and_read_plain_at_any_size(packed):
    sets = [{"x": IMAGE}, {"x": IMAGE[:1, :, :3].copy()}]
    run = run_one(packed, "mnn:0,threads=1", sets, [{"y": FEATURES}, {"y": FEATURES[:1, :, :3]}])
    assert (run.target, run.outcome) == ("mnn:cpu,threads=1", "pass"), run.message


def test_gives_an_inner_tensor_of_its_own_file(plain):
    answer = {"features": FEATURES, "y": np.abs(FEATURES)}
    run = run_one(plain, "mnn:cpu", feed(IMAGE), answer, outputs=list(answer))
    assert run.outcome == "pass", run.message
    assert run.signature.inputs == (TensorInfo("x", "float32", (None, 3, None, None), "NCHW"),)


def test_is_no_reference_for_itself(packed):
    run = run_one(packed, "mnn:cpu")
    assert run.outcome == "inconclusive"
    assert "reference" in run.message


def test_nan_fails_the_rule_of_test_model(tmp_path):
    model = models.save(tmp_path / "m.onnx", "(float[2] x) => (float[2] y) { y = Sqrt(x) }")
    inputs, answer = {"x": np.array([4, -1], np.float32)}, {"y": np.array([2, 0], np.float32)}
    run = run_one(model, "mnn:cpu", inputs, answer, rule=Rule(rel_max=0.1))
    assert run.outcome == "mismatch"
    assert check_named(run, "first_run").outputs[0].nonfinite_mismatches == 1


@pytest.mark.parametrize(("number", "device"), [(0, "cpu"), (1, "metal"), (2, "cuda"), (3, "opencl"), (7, "vulkan")])
def test_a_forward_type_names_its_device(number, device):
    assert str(Target.parse(f"mnn:{number}")) == f"mnn:{device}"


def test_sees_the_fallback_that_mnn_calls_a_success(packed, tmp_path, monkeypatch):
    """Past the probe, as when a device goes away after it."""
    monkeypatch.chdir(tmp_path)
    adapter = mnn.Mnn(Setup("opencl", "mnn", str(packed), {"x": list(IMAGE.shape)}, ["y"]))
    adapter.load()
    adapter.prepare()
    np.testing.assert_allclose(adapter.run({"x": IMAGE})["y"], FEATURES, atol=1e-5)
    seen = adapter.observe()
    assert (seen.device, list(seen.placement)) == ("cpu", ["cpu"])
    # A session that claims the GPU is still found out by where its operators write.
    monkeypatch.setattr(adapter.net, "device", lambda: "opencl")
    assert list(adapter.observe().placement) == ["cpu"]


def test_tells_each_precision_by_what_it_loses():
    values = mnn._TELLING_VALUES
    with np.errstate(over="ignore"):
        kept = {"f32": values, "f16": values.astype(np.float16).astype(np.float32)}
    for precision, dropped_bits in (("tf32", 13), ("bf16", 16)):
        kept[precision] = (values.view(np.uint32) >> dropped_bits << dropped_bits).view(np.float32)
    assert [mnn._precision_that_gives(rounded) for rounded in kept.values()] == list(kept)


def test_types_that_it_lacks_are_converted_but_never_wrapped(tmp_path):
    text = "(int64[3] i, bool[3] b, double s) => (int64[3] j, bool[3] c, double t) { j=Add(i,i) c=Not(b) t=Neg(s) }"
    model = models.save(tmp_path / "m.onnx", text)
    inputs = {"i": np.array([1, -5, 2**29 + 1]), "b": np.array([True, False, True]), "s": np.array(1.5)}
    run = run_one(model, "mnn:cpu", inputs, {"j": inputs["i"] * 2, "c": ~inputs["b"], "t": np.array(-1.5)})
    assert run.outcome == "pass", run.message
    run = run_one(model, "mnn:cpu", inputs | {"i": np.array([1, 2, 2**32])}, checks=[])
    assert run.outcome == "unsupported"
    assert "'i' int32" in run.message


def test_a_shape_that_does_not_work_is_refused_in_its_own_words(tmp_path):
    model = models.save(tmp_path / "m.onnx", "(float[n] a, float[m] b) => (float[n] y) { y = Add(a, b) }")
    run = run_one(model, "mnn:cpu", {"a": np.ones(3, np.float32), "b": np.ones(4, np.float32)}, checks=[])
    assert run.outcome == "unsupported"
    assert "Shape Error" in run.message


def test_a_failed_conversion_is_refused_in_the_converters_words(tmp_path):
    model = models.save(tmp_path / "m.onnx", "(float[2,4] x) => (float[2,4] y) { y = Frobnicate(x) }")
    run = run_one(model, "mnn:cpu", checks=[])
    assert run.outcome == "unsupported"
    assert "ONNX::Frobnicate" in run.message


def test_converts_onnx_with_external_weights(tmp_path):
    weights = models.with_external_data(tmp_path / "m.onnx")
    run = run_one(tmp_path / "m.onnx", "mnn:cpu", {"x": models.X}, {"y": models.X @ weights})
    assert run.outcome == "pass", run.message


def test_converts_an_lstm_to_a_form_that_a_session_runs(tmp_path):
    sizes = {"w": (1, 12, 4), "r": (1, 12, 3), "b": (1, 24)}
    weights = {name: noise(*size) for name, size in sizes.items()}
    text = "(float[5,1,4] x) => (float[5,1,1,3] y) { y, h, c = LSTM<hidden_size=3>(x, w, r, b) }"
    run = run_one(models.save(tmp_path / "m.onnx", text, weights), "mnn:cpu", rule=Rule(linf=1e-3))
    assert run.outcome == "pass", run.message


def tflite_convolution(path):
    """features = a 1x1 convolution of x by KERNEL, and y = |features|, all NHWC."""
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    codes = (schema.BuiltinOperator.CONV_2D, schema.BuiltinOperator.ABS)
    constants = {"k": KERNEL, "b": np.zeros(5, np.float32)}
    shapes = {"x": [2, 4, 6, 3], "k": [5, 1, 1, 3], "b": [5], "features": [2, 4, 6, 5], "y": [2, 4, 6, 5]}
    graph = schema.SubGraphT(
        tensors=[schema.TensorT(shape=shapes[name], name=name, buffer=place) for place, name in enumerate(shapes, 1)],
        inputs=[0],
        outputs=[4],
        operators=[
            schema.OperatorT(
                inputs=[0, 1, 2],
                outputs=[3],
                builtinOptionsType=schema.BuiltinOptions.Conv2DOptions,
                builtinOptions=schema.Conv2DOptionsT(strideW=1, strideH=1),
            ),
            schema.OperatorT(opcodeIndex=1, inputs=[3], outputs=[4]),
        ],
    )
    data = [constants[name].view(np.uint8).ravel() if name in constants else None for name in ["", *shapes]]
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code) for code in codes],
        subgraphs=[graph],
        buffers=[schema.BufferT(data=values) for values in data],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


def test_tflite_tensors_keep_their_channels_last(tmp_path):
    image, features = IMAGE.transpose(0, 2, 3, 1).copy(), FEATURES.transpose(0, 2, 3, 1).copy()
    answer = {"features": features, "y": np.abs(features)}
    run = run_one(tflite_convolution(tmp_path / "m.tflite"), "mnn:cpu", {"x": image}, answer, outputs=list(answer))
    assert run.outcome == "pass", run.message
    assert run.signature.inputs[0].layout == "NHWC"


def test_a_trained_tflite_model_matches_its_reference(shared):
    run = run_one(shared / "public/trained/hello_world_float.tflite", "mnn:cpu")
    assert run.outcome == "pass", run.message


def test_a_trained_tensorflow_graph_matches_its_reference(shared):
    model, shapes = shared / "public/trained/ESPCN_x2.pb", {"IteratorGetNext": [1, 9, 12, 1]}
    run = run_one(model, "mnn:cpu", shapes=shapes, rule=Rule(linf=1e-4))
    assert run.outcome == "pass", run.message


def infer_caffe(model, config, inputs, outputs):
    shapes = {name: list(values.shape) for name, values in inputs.items()}
    with Session(Target.parse("mnn:cpu"), Supervision()).started() as session:
        session.open(Setup("cpu", "caffe", str(model), shapes, outputs, config=config and str(config)))
        return session.infer(inputs)


@pytest.mark.parametrize("order", [1, -1])
def test_a_trained_caffe_net_matches_opencv(shared, order):
    cv2 = pytest.importorskip("cv2")
    folder = shared / "public/trained"
    files = [folder / "3d_triplet_testIMG.prototxt", folder / "3d_triplet_iter_30000.caffemodel"]
    image = noise(1, 1, 64, 64)
    net = cv2.dnn.readNetFromCaffe(*map(str, files))
    net.setInput(image)
    names = ["feat", "conv1", "relu2"]
    got = infer_caffe(*files[::order], {"data": image}, names)
    for name, expected in zip(names, net.forward(names), strict=True):
        np.testing.assert_allclose(got[name], expected, atol=2e-4 * np.abs(expected).max())


def test_a_caffe_net_without_weights_gives_tensors_by_layer_or_by_blob(tmp_path):
    prototxt = tmp_path / "m.prototxt"
    prototxt.write_text(
        """name: "net" input: "data" input_shape { dim: 2 dim: 3 dim: 4 dim: 6 }
        # layer { name: "old" top: "blob" }
        layer { name: "size" type: "AbsVal" bottom: "data" top: "blob" }
        layer { name: 'squash' type: "TanH" bottom: "blob" top: "blob" }
        layer { name: "drop" type: "Dropout" bottom: "blob" top: "blob" }
        layer { name: "last" type: "ReLU" bottom: "blob" top: "out" }
        """,
        encoding="utf-8-sig",
        newline="\r\n",
    )
    answer = {"size": np.abs(IMAGE), "squash": np.tanh(np.abs(IMAGE)), "blob": np.tanh(np.abs(IMAGE))}
    got = infer_caffe(prototxt, None, {"data": IMAGE}, list(answer))
    for name, expected in answer.items():
        np.testing.assert_allclose(got[name], expected, atol=1e-3)


def test_a_text_input_padded_to_four_channels_is_refused(packed, tmp_path):
    """MNN publishes such files, and its own program reads only their start."""
    np.savetxt(tmp_path / "input.txt", np.ones(4 * 4 * 6))
    done = cli("run", packed, "--target", "mnn:cpu", "--inputs", tmp_path / "input.txt", "--checks", "none")
    assert done.returncode == 2
    assert "96" in done.stderr
    assert "72" in done.stderr
