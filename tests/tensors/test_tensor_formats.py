"""Tensor files as users have them."""

import base64
import io
import json
import re

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from normcheck import InputError
from normcheck.plan import make_plan
from normcheck.plan.flags import JobFlags
from support import models
from support.running import run_one


@pytest.fixture
def read(tmp_path):
    """The inputs that a model of this signature gets from these files."""

    def read(signature, files, **flags):
        names = re.findall(r" (\w+)(?:,|$)", signature)
        model = models.save(tmp_path / "m.onnx", f"({signature}) => (float[?] y) {{ y = Identity({names[0]}) }}")
        for name, content in files.items():
            if content is not None:
                (tmp_path / name.rpartition("=")[2]).write_bytes(
                    content.encode() if isinstance(content, str) else content
                )
        job = JobFlags(model=model.name, target=["onnx:cpu"], inputs=list(files), **flags).request(tmp_path)
        return [sample.inputs for sample in make_plan(job.spec, job.locate).samples if not sample.derived]

    return read


@pytest.mark.parametrize(
    "text",
    [
        "1.5 -2 3e2\n4 5 6",
        "\ufeff1.5,-2,3E+02\r\n\r\n4,5,6\r\n",
        "1.5\t-2\t300\t\r4\t5\t6\t",
        "1,5;-2;300\n;;\n4;5;6",
        "1,5\t-2\t300\n4\t5\t6",
        'Input of layer 3\nleft,middle,right\n"1.5", "-2", "300"\n4, 5, 6,\n',
        "# saved by numpy\n[[1.5 -2. 300.]\n [4. 5. 6.]]",
    ],
)
@pytest.mark.parametrize("signature", ["float[2,3] x", "float[n,3] x"])
def test_text_in_every_dress(text, signature, read):
    assert read(signature, {"x.txt": text})[0]["x"].tolist() == [[1.5, -2, 300], [4, 5, 6]]


def test_commas_between_whole_numbers_are_separators_where_the_model_says_so(read):
    assert read("float[2,2] x", {"x.csv": "1,5\n2,5"})[0]["x"].tolist() == [[1, 5], [2, 5]]
    assert read("int64[n] x", {"x.csv": "1,9007199254740993"})[0]["x"].tolist() == [1, 2**53 + 1]


@pytest.mark.parametrize(
    ("signature", "content", "words"),
    [
        ("float[2] x", "1,5\n2,5", "line 1: '1,5'"),
        ("float[n] x", "1,5 2,5", "decimal comma"),
        ("float[2] x", "1,500;2,250", "ambiguous"),
        ("float[2,3] x", "1 2 3 4 5", "5 values"),
        ("float[1,3] x", "1 2 3 0", "padded"),
        ("float[n,m] x", "1 2 3 4", "--shape"),
        ("float[n] x", "1.0 2.0\n3.0 4.o", "line 2: '4.o'"),
        ("float[n] x", "l.0 2.0 3.0\n3.0 4.0", "line 1: 'l.0'"),
        ("float[n] x", "1.0,,2.0", "empty"),
        ("float[n,2] x", "1.0,2.0\n#N/A,3.0", "line 2: '#N/A'"),
        ("float[n,3] x", "NA,NA,3\n1.0,2.0,3.0", "line 1: 'NA'"),
        ("float[n,3] x", "0,1,2\n1.0,2.0,3.0", "column names"),
        ("int64[2] x", "1 2.5", "fit int64"),
        ("uint8[2] x", "1 256", "fit uint8"),
        ("float[2] x", "1 2".encode("utf-16"), "not UTF-8"),
    ],
)
def test_text_that_cannot_be_trusted(signature, content, words, read):
    with pytest.raises(InputError, match=re.escape(words)):
        read(signature, {"x.txt": content})


def test_a_published_file_padded_to_four_channels(read, shared):
    with pytest.raises(InputError, match=r"206,116 values.*padded"):
        read("float[1,3,227,227] x", {"x.txt": (shared / "public/mnn/SqueezeNet_input.txt").read_bytes()})


def test_raw_bytes_by_name_and_zeros_for_the_rest(read):
    signature, files = (
        "int32[n,2] a, float[n,3] b, float c",
        {"a=1.bin": np.arange(8, dtype="<i4").tobytes(), "c=2.txt": "7"},
    )
    [inputs] = read(signature, files, zero_missing=True)
    assert (inputs["a"].tolist(), inputs["c"].shape) == ([[0, 1], [2, 3], [4, 5], [6, 7]], ())
    assert inputs["b"].tolist() == [[0, 0, 0]] * 4
    assert read(signature, files)[0]["b"].all()
    with pytest.raises(InputError, match="7 bytes"):
        read("float[2] x", {"x.bin": b"1234567"})


def test_safetensors_and_polygraphy(tmp_path):
    def encoded(array):
        np.save(buffer := io.BytesIO(), array)
        return {"array": base64.b64encode(buffer.getvalue()).decode(), "polygraphy_class": "ndarray"}

    def results(factor):
        return [{"outputs": {n: {"values": encoded(y * k)} for n, y in models.ANSWER.items()}} for k in (1, factor)]

    model = models.two_outputs(tmp_path / "m.onnx")
    save_file({"x": models.X}, tmp_path / "x.safetensors")
    save_file(models.ANSWER, tmp_path / "y.safetensors")
    assert run_one(model, "onnxruntime:cpu", tmp_path / "x.safetensors", tmp_path / "y.safetensors").outcome == "pass"
    inputs, outputs = tmp_path / "in.json", tmp_path / "out.json"
    inputs.write_text(json.dumps([{"x": encoded(models.X)}, {"x": encoded(models.X * 2)}]))
    outputs.write_text(json.dumps({"lst": [["onnxrt-runner-N0", results(2)], ["trt-runner-N0", results(3)]]}))
    assert run_one(model, "onnxruntime:cpu", inputs, f"onnxrt={outputs}").outcome == "pass"
    assert "input set 1" in run_one(model, "onnxruntime:cpu", inputs, f"trt={outputs}").message
    with pytest.raises(InputError, match="Choose one"):
        run_one(model, "onnxruntime:cpu", inputs, outputs)


def test_pictures(read, tmp_path):
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 4, 3) * 10
    Image.fromarray(pixels).save(tmp_path / "cat.png")
    flags = {"image_order": "BGR", "image_mean": "1,2,3", "image_scale": "1/2"}
    planar = read("float[n,3,2,4] x", {"cat.png": None}, **flags)[0]["x"]
    assert np.array_equal(planar, ((pixels[..., ::-1] - np.array([1, 2, 3])) / 2).transpose(2, 0, 1)[None])
    assert np.array_equal(read("uint8[2,h,w,3] x", {"cat.png": None})[0]["x"], [pixels, pixels])
    assert read("float[1,3,h,w] x", {"cat.png": None}, image_size="8x6")[0]["x"].shape == (1, 3, 6, 8)
    assert read("float[1,1,5,7] x", {"cat.png": None})[0]["x"].shape == (1, 1, 5, 7)
    with pytest.raises(InputError, match="fit uint8"):
        read("uint8[1,2,4,3] x", {"cat.png": None}, image_mean="128")
    with pytest.raises(InputError, match="readable picture"):
        read("float[1,3,2,4] x", {"cut.png": (tmp_path / "cat.png").read_bytes()[:50]})


@pytest.mark.parametrize("sizes", ["1,3,2,4", "1,3,h,w"])
@pytest.mark.parametrize("suffix", [".npy", ".txt"])
def test_files_in_another_layout(sizes, suffix, tmp_path):
    scale = np.array([1, 2, 3], np.float32)
    text = f"(float[1,3,2,4] x) => (float[{sizes}] y) {{ y = Mul(x, k) }}"
    model = models.save(tmp_path / "m.onnx", text, {"k": scale.reshape(3, 1, 1)})
    x = np.arange(24, dtype=np.float32).reshape(1, 2, 4, 3)
    files = [tmp_path / f"x{suffix}", tmp_path / f"y{suffix}"]
    for path, array in zip(files, (x, x * scale), strict=True):
        np.save(path, array) if suffix == ".npy" else np.savetxt(path, array.reshape(-1))
    assert run_one(model, "onnxruntime:cpu", *files, layouts={"*": "NHWC"}).outcome == "pass"
    if suffix == ".npy":
        with pytest.raises(InputError, match="add --layout NHWC"):
            run_one(model, "onnxruntime:cpu", *files)
    else:
        assert run_one(model, "onnxruntime:cpu", *files).outcome == "mismatch"


def test_expected_text_of_the_wrong_length_never_passes(tmp_path):
    model = models.save(tmp_path / "m.onnx", "(float[n,4] x) => (float[n,4] y) { y = Relu(x) }")
    np.savetxt(tmp_path / "y.txt", models.ANSWER["y"].reshape(-1)[:4])
    assert run_one(model, "onnxruntime:cpu", {"x": models.X}, tmp_path / "y.txt").outcome == "mismatch"
