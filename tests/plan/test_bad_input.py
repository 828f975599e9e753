import re

import numpy as np
import onnx
import pytest

from normcheck import InputError
from normcheck.execute import devices
from normcheck.plan.flags import JobFlags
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
        ("m.onnx", b"hello there\n", "readable ONNX"),
        ("m.tflite", b"hello there\n", "readable TFLite"),
        ("m.xml", b"<notes/>", "readable OpenVINO"),
        ("m.pb", b"\x08\x01", "readable frozen"),
        ("notes.txt", b"hello there\n", "not a model"),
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
    refused("absent.onnx", tmp_path / "absent.onnx")
    (tmp_path / "empty").mkdir()
    refused("model.onnx", tmp_path / "empty")
    refused("input_0.pb", model, tmp_path / "empty")


def test_external_data_that_is_cut_missing_or_elsewhere(tmp_path):
    model, data = tmp_path / "m.onnx", tmp_path / "weights.bin"
    models.with_external_data(model)
    data.write_bytes(b"\0" * 100)
    refused("truncated", model)
    data.write_bytes(LFS)
    refused("git lfs pull", model)
    data.unlink()
    refused("beside", model)
    for location in ("../weights.bin", str(data)):
        proto = onnx.load(model, load_external_data=False)
        proto.graph.initializer[0].external_data[0].value = location
        model.write_bytes(proto.SerializeToString())
        refused("outside", model)


@pytest.mark.parametrize(
    ("inputs", "expected", "options", "words"),
    [
        ({"X": models.X}, (), {}, "mean 'x'"),
        ({"x": models.X[0]}, (), {}, "float32[4]"),
        ({"x": models.X.astype(float)}, (), {}, "float64[2,4]"),
        ({"x": models.X}, {"y": models.X}, {}, "output 'z'"),
        ({"x": models.X}, {"zz": models.X}, {}, "mean 'z'"),
        ({"x": models.X}, {"twice": models.X}, {}, "--output twice"),
        ([{"x": models.X}] * 2, models.ANSWER, {}, "2 sets"),
        ({"x": models.X}, models.ANSWER, {"outputs": ["twice"]}, "'twice'"),
        ({"x": models.X}, {"y": models.X, "Z": models.X}, {"outputs": ["z"], "reference": "onnx:cpu"}, "no tensor 'Z'"),
        ((), (), {"outputs": ["twise"]}, "mean 'twice'"),
        ((), (), {"shapes": {"x": [3, 4]}}, "[3,4]"),
        ((), (), {"shapes": {"q": [3, 4]}}, "dimension 'q'"),
        ((), (), {"ranges": {"q": (0, 1)}}, "no input 'q'"),
        ((), (), {"ranges": {"x": (0, 1e300)}}, "fit"),
        ((), (), {"rule": {"outputs": {"w": {"l1": 1}}}}, "'w'"),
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
    refused("cut.npy", model, tmp_path / "cut.npy")


def test_types_that_cannot_be_fed_or_compared(tmp_path):
    text = "(seq(float[2]) s) => (float[n] y) { y = ConcatFromSequence<axis=0>(s) }"
    refused("sequence", models.save(tmp_path / "m.onnx", text))
    text = "(float[2] x) => (float[2] y, float8e5m2[2] s) { y = Neg(x) \n s = Cast<to=19>(x) }"
    model = models.save(tmp_path / "m.onnx", text, opset=19)
    refused("float8", model)
    assert run_one(model, "onnxruntime:cpu", outputs=["y"]).outcome == "pass"


def test_both_builds_of_onnxruntime(model, tmp_path, monkeypatch):
    (tmp_path / "onnxruntime_gpu-1.32.0.dist-info").mkdir()
    (tmp_path / "onnxruntime_gpu-1.32.0.dist-info/METADATA").write_text("Name: onnxruntime-gpu\n")
    monkeypatch.syspath_prepend(tmp_path)
    refused("onnxruntime-gpu", model)
    with pytest.raises(InputError):
        devices.probe_devices()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"linf": ["0,001"]}, "0,001"),
        ({"linf": ["nan"]}, "finite"),
        ({"l1": ["-1"]}, "l1"),
        ({"linf": ["1", "2"]}, "given twice"),
        ({"shape": ["1x3"]}, "NAME=1x3"),
        ({"shape": ["x=1x-2"]}, "1x-2"),
        ({"range": ["5:1"]}, "5 to 1"),
        ({"checks": "first,repeat"}, "mean 'first_run'"),
        ({"checks": ""}, "unknown check"),
        ({"label": ["team"]}, "KEY=VALUE"),
        ({"name": "a\nb"}, "name"),
    ],
)
def test_mistyped_flags(flags, words):
    with pytest.raises(InputError, match=re.escape(words)):
        JobFlags(**flags).options()


def test_flags_as_people_type_them():
    flags = JobFlags(shape=["a=b=[1, 3]", "c=2X4"], range=["-1:1"], linf=["1e-3", "y:0=2"], checks="First-Run, repeat")
    options = flags.options()
    assert (options.shapes, options.ranges) == ({"a=b": [1, 3], "c": [2, 4]}, {"*": (-1, 1)})
    assert (options.rule.limits_for("y:0"), options.rule.limits_for("z")) == ({"linf": 2}, {"linf": 1e-3})
    assert options.checks == ["first_run", "repeat"]
