import re

import numpy as np
import onnx
import pytest

from normcheck import InputError
from normcheck.execute import devices
from normcheck.plan.flags import Flags
from support import models
from support.running import run_one

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90\n"


@pytest.fixture
def model(tmp_path):
    return models.two_outputs(tmp_path / "m.onnx")


def refused(words, *arguments, **options):
    with pytest.raises(InputError, match=re.escape(words)):
        run_one(arguments[0], "onnxruntime:cpu", *arguments[1:], **options)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("m.onnx", b"", "is empty"),
        ("m.onnx", LFS, "git lfs pull"),
        ("m.onnx", b"<!DOCTYPE html><title>404</title>", "a web page"),
        ("m.onnx", b"hello there\n", "not a readable ONNX model"),
        ("m.tflite", b"hello there\n", "not a readable TFLite model"),
        ("m.xml", b"<notes/>", "not a readable OpenVINO IR model"),
        ("m.pb", b"\x08\x01", "not a readable frozen TensorFlow model"),
        ("notes.txt", b"hello there\n", "not a model in a format that normcheck reads"),
    ],
)
def test_a_file_that_is_no_model(name, content, words, tmp_path):
    (tmp_path / name).write_bytes(content)
    refused(words, tmp_path / name)


def test_a_model_cut_at_any_byte(model, tmp_path):
    whole = model.read_bytes()
    for length in range(1, len(whole)):
        (cut := tmp_path / f"cut{length}.onnx").write_bytes(whole[:length])
        refused("truncated", cut)


def test_paths_that_lead_nowhere(model, tmp_path):
    refused("absent.onnx does not exist", tmp_path / "absent.onnx")
    (tmp_path / "empty").mkdir()
    refused("has no model.onnx", tmp_path / "empty")
    refused("has no input_0.pb", model, tmp_path / "empty")


def test_external_data_that_is_cut_missing_or_elsewhere(tmp_path):
    model, data = tmp_path / "m.onnx", tmp_path / "weights.bin"
    models.with_external_data(model)
    data.write_bytes(b"\0" * 100)
    refused("weights.bin is truncated", model)
    data.write_bytes(LFS)
    refused("git lfs pull", model)
    data.unlink()
    refused("which m.onnx needs beside it", model)
    for location in ("../weights.bin", str(data)):
        proto = onnx.load(model, load_external_data=False)
        proto.graph.initializer[0].external_data[0].value = location
        model.write_bytes(proto.SerializeToString())
        refused("outside the model's folder", model)


@pytest.mark.parametrize(
    ("inputs", "expected", "options", "words"),
    [
        ({"X": models.X}, (), {}, "no input 'X': did you mean 'x'?"),
        ({"x": models.X[0]}, (), {}, "input 'x': got float32[4], the model takes float32[2,4]"),
        ({"x": models.X.astype(float)}, (), {}, "got float64[2,4], the model takes float32[2,4]. Save it as float32"),
        ({"x": models.X}, {"y": models.X}, {}, "nothing for output 'z'"),
        ({"x": models.X}, {"zz": models.X}, {}, "no output 'zz': did you mean 'z'?"),
        ({"x": models.X}, {"twice": models.X}, {}, "Add --output twice"),
        ([{"x": models.X}] * 2, models.ANSWER, {}, "2 sets of inputs and 1 of expected"),
        ({"x": models.X}, models.ANSWER, {"outputs": ["twice"]}, "nothing for 'twice', which --output selects"),
        ({"x": models.X}, {"y": models.X, "Z": models.X}, {"outputs": ["z"], "reference": "onnx:cpu"}, "no tensor 'Z'"),
        ((), (), {"outputs": ["twise"]}, "did you mean 'twice'?"),
        ((), (), {"shapes": {"x": [3, 4]}}, "got [3,4], the model takes float32[2,4]"),
        ((), (), {"shapes": {"q": [3, 4]}}, "no input or dimension 'q'"),
        ((), (), {"ranges": {"q": (0, 1)}}, "no input 'q'"),
        ((), (), {"ranges": {"x": (0, 1e300)}}, "does not fit input 'x'"),
        ((), (), {"rule": {"outputs": {"w": {"l1": 1}}}}, "a limit is set for 'w'"),
    ],
)
def test_tensors_that_do_not_suit_the_model(inputs, expected, options, words, model):
    refused(words, model, inputs, expected, **options)


def test_tensor_files_that_cannot_be_used(model, tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}], object))
    refused("Python objects", model, tmp_path / "objects.npy")
    np.save(tmp_path / "some.npy", models.X)
    refused("--expected NAME=some.npy", model, tmp_path / "some.npy", tmp_path / "some.npy")
    (tmp_path / "cut.npy").write_bytes((tmp_path / "some.npy").read_bytes()[:-3])
    refused("cut.npy is not a readable .npy file", model, tmp_path / "cut.npy")


def test_an_output_that_is_no_tensor(tmp_path):
    text = "(float[2] x) => (float[2] y, seq(float[2]) s) { y = Neg(x) \n s = SequenceConstruct(x) }"
    model = models.save(tmp_path / "m.onnx", text)
    refused("'s' is of type sequence", model)
    assert run_one(model, "onnxruntime:cpu", outputs=["y"]).outcome == "pass"


def test_both_builds_of_onnxruntime(model, tmp_path, monkeypatch):
    (tmp_path / "onnxruntime_gpu-1.32.0.dist-info").mkdir()
    (tmp_path / "onnxruntime_gpu-1.32.0.dist-info/METADATA").write_text("Name: onnxruntime-gpu\n")
    monkeypatch.syspath_prepend(tmp_path)
    refused("overwrite each other", model)
    with pytest.raises(InputError):
        devices.probe_devices()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"linf": ["0,001"]}, "such as 0.001"),
        ({"linf": ["nan"]}, "finite"),
        ({"l1": ["-1"]}, "greater than or equal to 0"),
        ({"linf": ["1", "2"]}, "given twice"),
        ({"shape": ["1x3"]}, "needs a name"),
        ({"shape": ["x=1x0"]}, "sizes above 0"),
        ({"range": ["5:1"]}, "from low to high"),
        ({"checks": "first,repeat"}, "did you mean 'first_run'"),
        ({"checks": ""}, "unknown check"),
        ({"label": ["team"]}, "KEY=VALUE"),
        ({"name": "a\nb"}, "name"),
    ],
)
def test_mistyped_flags(flags, words):
    with pytest.raises(InputError, match=re.escape(words)):
        Flags(**flags).options()


def test_flags_as_people_type_them():
    flags = Flags(shape=["a=b=[1, 3]", "c=2X4"], range=["-1:1"], linf=["1e-3", "y:0=2"], checks="First-Run, repeat")
    options = flags.options()
    assert (options.shapes, options.ranges) == ({"a=b": [1, 3], "c": [2, 4]}, {"*": (-1, 1)})
    assert (options.rule.limits_for("y:0"), options.rule.limits_for("z")) == ({"linf": 2}, {"linf": 1e-3})
    assert options.checks == ["first_run", "repeat"]
