"""OpenCV DNN's back ends, and its agreement with other runtimes on the same tensors."""

import shutil

import numpy as np
import pytest

from normcheck import Options, Rule, verify
from support import classic_models as classic
from support import models
from support.classic_models import EXAMPLE, Module, node, values
from support.running import check_named, cli, run_one, strict_json

RULE = Rule(l1=1e-5, linf=1e-4)
SOFTMAX = EXAMPLE / "softmax.prototxt"
W, B = values(3, 3, seed=1), values(3, seed=2)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


ON_POCL = ("--allow-software", "--allow-fallback")


def test_the_nine_caffe_layers_give_eight_passes_and_one_mismatch_on_both_devices(shared):
    folder = shared / "public/caffe_layers"
    outcomes = {}
    for prototxt in sorted(folder.glob("*.prototxt")):
        own = prototxt.with_suffix(".input.npy")
        job = verify(
            prototxt,
            ["opencv:cpu", "opencv:opencl"],
            inputs=[own if own.exists() else folder / "blob.npy"],
            expected=[prototxt.with_suffix(".npy")],
            options=Options(rule=RULE, time=0, diagnose=False, allow_software=True, allow_fallback=True),
        )
        outcomes[prototxt.stem] = [run.outcome for run in job.runs]
    assert outcomes.pop("layer_mvn") == ["mismatch", "mismatch"]
    assert list(outcomes.values()) == [["pass", "pass"]] * 8


@pytest.mark.parametrize(
    ("net", "side"),
    [("bvlc_googlenet", 227), ("bvlc_alexnet", 227), ("ResNet-50-deploy", 224), ("squeezenet_v1_1", 227)],
)
def test_a_classic_net_runs_with_seeded_weights(net, side, shared, tmp_path):
    prototxt = shared / f"public/prototxt/{net}.prototxt"
    weights = classic.seeded_caffemodel(prototxt, tmp_path)
    run = run_one(weights, "opencv:cpu", config=prototxt, shapes={"data": [1, 3, side, side]}, rule=RULE)
    weights.unlink()
    assert run.outcome == "pass", run.message
    # Neither flat nor saturated: either would hide a fault.
    assert 0.002 < check_named(run, "first_run").outputs[0].max_expected < 0.9
    assert check_named(run, "changed_input").passed
    assert run.signature.inputs[0].shape == (1, 3, side, side)


def test_the_trained_caffe_model_runs(shared):
    folder = shared / "public/trained"
    run = run_one(
        folder / "3d_triplet_iter_30000.caffemodel", "opencv:cpu", config=folder / "3d_triplet_testIMG.prototxt"
    )
    assert run.outcome == "pass", run.message
    assert [(info.name, info.shape) for info in run.signature.outputs] == [("feat", (1, 3))]


def test_a_softmax_with_no_weights_runs_on_opencl_and_on_swapped_back_ends():
    first, second = values(2, 6, 75, 113), values(2, 6, 75, 113, seed=1)
    sets, answers = [{"data": first}, {"data": second}], [{"prob": softmax(first)}, {"prob": softmax(second)}]
    run = run_one(SOFTMAX, "opencv:opencl", sets, answers, rule=RULE, time=0.02)
    assert run.outcome == "pass", run.message
    assert all(check.passed for check in run.checks)
    assert len(check_named(run, "swap_backends").outputs) == 2
    assert run.environment.placement == {"opencl": 1}
    assert run.environment.software_device == ("software device" in " ".join(run.warnings))


def test_the_plain_cpu_path_is_the_default_reference():
    run = run_one(SOFTMAX, "opencv:cpu,threads=1")
    assert run.outcome == "pass", run.message
    assert "opencv:cpu,optimize=false" in run.message
    assert check_named(run, "swap_backends").skipped


def test_optimize_false_fuses_nothing(tmp_path):
    prototxt = EXAMPLE / "small.prototxt"
    weights = classic.seeded_caffemodel(prototxt, tmp_path)
    targets = ["opencv:cpu", "opencv:cpu,optimize=false"]
    job = verify(weights, targets, config=prototxt, options=Options(checks=[], time=0))
    assert [run.environment.placement for run in job.runs] == [{"cpu": 4}, {"cpu": 5}]


@pytest.mark.parametrize("target", ["opencv:cuda", "opencv:vulkan", "opencv:cpu,backend=halide"])
def test_a_back_end_that_the_wheel_lacks_is_unavailable(target):
    run = run_one(SOFTMAX, target, checks=[])
    assert run.outcome == "unavailable"
    assert "env=" in run.message


def test_opencl_without_a_device_is_unavailable(monkeypatch):
    monkeypatch.setenv("OPENCV_OPENCL_DEVICE", "NoSuchPlatform::")
    assert run_one(SOFTMAX, "opencv:opencl", checks=[]).outcome == "unavailable"


def test_opencl_that_opencv_moves_to_the_cpu_is_a_fallback(monkeypatch):
    """The target is offered, and only the labels tell."""
    monkeypatch.setenv("OPENCV_OPENCL_DEVICE", ":CPU:")
    monkeypatch.setenv("OPENCV_DNN_OPENCL_ALLOW_ALL_DEVICES", "0")
    run = run_one(SOFTMAX, "opencv:opencl", checks=[])
    assert (run.outcome, list(run.environment.placement)) == ("fallback", ["cpu"])


def test_another_dtype_and_axes_of_size_one_pass_and_another_shape_fails(tmp_path):
    text = "(float[2,4] x) => (int64[2] top, float[4] sums) { top = ArgMax<axis=1, keepdims=0>(x) \n"
    model = models.save(tmp_path / "m.onnx", text + "sums = ReduceSum<axes=[0], keepdims=0>(x) }", opset=11)
    right = {"top": models.X.argmax(1), "sums": models.X.sum(0)}
    assert run_one(model, "opencv:cpu", {"x": models.X}, right).outcome == "pass"
    run = run_one(model, "opencv:cpu", {"x": models.X}, right | {"sums": right["sums"].reshape(2, 2)})
    assert run.outcome == "mismatch"
    assert "expected [2, 2]" in run.message


def test_an_input_of_three_axes_is_no_image(tmp_path):
    model = models.save(tmp_path / "m.onnx", "(float[2,5,3] x) => (float[2,5,3] y) { y = Softmax<axis=1>(x) }")
    x = values(2, 5, 3)
    assert run_one(model, "opencv:cpu", {"x": x}, {"y": softmax(x)}).outcome == "pass"


def test_an_unused_last_input_does_no_harm(tmp_path):
    model = models.save(tmp_path / "m.onnx", "(float[2,4] x, float[3] unused) => (float[2,4] y) { y = Relu(x) }")
    assert run_one(model, "opencv:cpu").outcome == "pass"


def convolution_graph(path, shape=None, **layout):
    return classic.tensorflow(
        path,
        node("input", "Placeholder", **({"shape": shape} if shape else {})),
        node("w", "Const", value=np.ascontiguousarray(W.T).reshape(1, 1, 3, 3)),
        node("b", "Const", value=B),
        node("rows", "Const", value=np.array([-1, 3], np.int32)),
        node("conv", "Conv2D", "input", "w", strides=[1, 1, 1, 1], padding="SAME", **layout),
        node("biased", "BiasAdd", "conv", "b", **layout),
        node("relu", "Relu", "biased"),
        node("flat", "Reshape", "relu", "rows"),
        node("softmax2", "Softmax", "flat"),
        node("output2", "Identity", "softmax2"),
    )


def test_an_old_tensorflow_graph_agrees_with_openvino_in_the_files_layout(tmp_path):
    """All sides are 3, so that only the values can tell a wrong layout."""
    model = convolution_graph(tmp_path / "m.pb")
    outputs = ["relu", "softmax2", "output2"]
    run = run_one(model, "opencv:cpu", shapes={"input": [1, 3, 3, 3]}, outputs=outputs)
    assert run.outcome == "pass", run.message
    assert "openvino:cpu" in run.message
    assert [output.name for output in check_named(run, "first_run").outputs] == outputs


def test_a_channels_first_tensorflow_graph_is_fed_as_it_is(tmp_path):
    model, x = convolution_graph(tmp_path / "m.pb", (1, 3, 4, 5), data_format="NCHW"), values(1, 3, 4, 5)
    run = run_one(model, "opencv:cpu", {"input": x}, {"biased": classic.pointwise(x, W, B)}, outputs=["biased"])
    assert run.outcome == "pass", run.message


def test_a_tensor_that_opencv_never_computes_is_not_answered_with_another(tmp_path):
    model = convolution_graph(tmp_path / "m.pb", (1, 4, 5, 3), data_format="NHWC")
    run = run_one(model, "opencv:cpu", outputs=["conv"], checks=[])
    assert run.outcome == "unsupported"
    assert "'biased'" in run.message


def test_a_text_graph_replaces_the_frozen_ones_nodes(tmp_path):
    model, x = convolution_graph(tmp_path / "m.pb", (1, 4, 5, 3), data_format="NHWC"), values(1, 4, 5, 3)
    (tmp_path / "m.pbtxt").write_text("""
        node { name: "input" op: "Placeholder" }
        node { name: "conv" op: "Conv2D" input: "input" input: "w" attr { key: "data_format" value { s: "NHWC" } }
               attr { key: "padding" value { s: "SAME" } } attr { key: "strides" value { list { i: [1, 1, 1, 1] } } } }
        node { name: "squashed" op: "Tanh" input: "conv" }
    """)
    run = run_one(model, "opencv:cpu", {"input": x}, {"squashed": np.tanh(x @ W.T)})
    assert run.outcome == "pass", run.message


def test_a_tflite_model_is_fed_and_compared_in_the_files_layout(tmp_path):
    model, x = classic.tflite_convolution(tmp_path / "m.tflite", W, B), values(1, 3, 3, 3)
    y = np.maximum(x @ W.T + B, 0)
    run = run_one(model, "opencv:cpu", {"x": x}, {"y": y, "cube": y}, reference="openvino:cpu")
    assert run.outcome == "pass", run.message
    assert check_named(run, "changed_input").passed
    assert [info.layout for info in run.signature.outputs] == ["NHWC", None]


def test_trained_models_that_opencv_gets_wrong_do_not_pass(shared):
    """It drops the biases of TFLite's fully connected layers, and cannot run ESPCN."""
    folder = shared / "public/trained"
    assert run_one(folder / "hello_world_float.tflite", "opencv:cpu").outcome == "mismatch"
    run = run_one(folder / "ESPCN_x2.pb", "opencv:cpu", shapes={"IteratorGetNext": [1, 8, 8, 1]}, checks=[])
    assert run.outcome == "unsupported", run.message


def test_the_example_job_file_runs_on_stand_ins_for_inception_and_enet(tmp_path):
    job_file = shutil.copy(EXAMPLE / "normcheck.yaml", tmp_path)
    (tmp_path / "models").mkdir()
    convolution_graph(tmp_path / "models/tensorflow_inception_graph.pb")
    sizes = dict.fromkeys(("kW", "kH", "dW", "dH"), 1) | dict.fromkeys(("padW", "padH", "adjW", "adjH"), 0)
    last = Module("SpatialFullConvolution", weight=W.reshape(3, 3, 1, 1), bias=B, nOutputPlane=3, **sizes)
    net = Module("Sequential", *(Module("Identity") for _ in range(366)), last)
    classic.torch7(tmp_path / "models/Enet-model-best.net", net)
    done = cli(
        "run", "-f", job_file, "--only", "Inception-5h", "--only", "ENet", "--time", "0", "--json", "-", *ON_POCL
    )
    assert done.returncode == 0, done.stdout + done.stderr
    runs = [run for job in strict_json(done.stdout)["jobs"] for run in job["runs"]]
    first_outputs = [(run["target"], run["checks"][1]["outputs"][0]) for run in runs]
    assert [(target, output["name"], output["limits"]["linf"]) for target, output in first_outputs] == [
        ("opencv:cpu", "softmax2", 1e-4),
        ("opencv:opencl", "softmax2", 1e-4),
        ("opencv:cpu", "l367_Deconvolution", 0.15),
        ("opencv:opencl", "l367_Deconvolution", 0.14),
    ]


def test_a_kernel_that_does_not_compile_is_fallback(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENCV_OPENCL_BUILD_EXTRA_OPTIONS", "-D__kernel=broken")
    model = models.save(tmp_path / "m.onnx", "(float[2,4] x) => (float[2,4] y) { y = Relu(x) }")
    run = run_one(model, "opencv:opencl")
    if run.outcome == "unavailable":
        pytest.skip(run.message)
    assert run.outcome == "fallback"
    assert "dnn/activations" in run.message


@pytest.mark.parametrize(
    ("node", "shape", "outcome"),
    [
        ("Conv(p, w)", (2, 2, 1, 1), "pass"),
        ("Mul(p, x)", (1,), "fallback"),
        ("ReduceMax<axes=[1]>(p)", (1,), "fallback"),
    ],
)
def test_a_layer_with_no_opencl_kernel_is_fallback(node, shape, outcome, tmp_path):
    text = f"(float[1,2,4,4] x) => (float[1,?,4,4] y) {{ p = Softmax<axis=1>(x) \n y = {node} }}"
    run = run_one(models.save(tmp_path / "m.onnx", text, {"w": values(*shape)}), "opencv:opencl")
    assert run.outcome == outcome, run.message
