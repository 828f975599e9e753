"""What is read from an ONNX file, and at what cost."""

import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from normcheck.formats.onnx import FORMAT
from normcheck.formats.onnx.proto import outline
from support import models


def imported_by(script, names, folder):
    script += "\nimport sys; print(*sorted(set(sys.argv) & set(sys.modules)))"
    return subprocess.check_output([sys.executable, "-c", script, *names], cwd=folder, text=True).split("\n")[-2]


def test_a_plain_run_imports_no_heavy_package(tmp_path):
    models.two_outputs(tmp_path / "model.onnx")
    script = (
        "from normcheck_cli.main import make_app\n"
        "words = 'run model.onnx --target onnxruntime:cpu --time 0'.split()\n"
        "assert not make_app(words[:1])(words, standalone_mode=False)"
    )
    assert imported_by(script, ["sqlalchemy", "fastapi", "celery", "onnxruntime", "openvino"], tmp_path) == ""


def test_reading_a_model_and_exposing_a_tensor_need_no_onnx_ir(tmp_path):
    models.two_outputs(tmp_path / "m.onnx")
    script = (
        "from pathlib import Path; from normcheck.formats.onnx import FORMAT, expose\n"
        "expose(Path('m.onnx'), ['twice'], Path('more.onnx'))\n"
        "assert FORMAT.read(Path('more.onnx'), None).signature.outputs[-1].name == 'twice'"
    )
    assert imported_by(script, ["onnx", "onnx_ir"], tmp_path) == "onnx"


def test_random_values_spread_into_and_out_of_subgraphs_but_not_through_shapes(tmp_path):
    text = """(float[4] x, bool c) => (float[4] drawn, float[4] read, int64[1] size, float[4] plain) {
        noise = RandomUniformLike(x)
        drawn = If<then_branch = a () => (t) { t = RandomNormalLike(x) }, else_branch = b () => (e) { e = Neg(x) }>(c)
        read = If<then_branch = a () => (t) { t = Neg(noise) }, else_branch = b () => (e) { e = Neg(x) }>(c)
        size = Shape(noise)
        plain = Neg(x)
    }"""
    assert FORMAT.read(models.save(tmp_path / "m.onnx", text), None).random == {"noise", "drawn", "read"}


def _weighty(size):
    weights = [
        numpy_helper.from_array(np.arange(count, dtype=np.float32), f"w{count}") for count in (size, 3, size + 1)
    ]
    weights[0].doc_string = "after the bytes"
    value = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [3])
    return helper.make_model(helper.make_graph([helper.make_node("Neg", ["w3"], ["y"])], "g", [], [value], weights))


@pytest.mark.parametrize("copies", [1, 2])
def test_the_outline_lacks_only_the_bytes_of_large_weights(tmp_path, copies):
    # Protobuf joins repeated messages, and keeps an unknown field of four bytes.
    content = _weighty(2**21).SerializeToString() * copies + b"\xfd\x07abcd"
    (tmp_path / "m.onnx").write_bytes(content)
    whole = onnx.ModelProto.FromString(content)
    for weight in whole.graph.initializer:
        if weight.name != "w3":
            weight.ClearField("raw_data")
    tracemalloc.start()
    found = outline(tmp_path / "m.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == whole
    assert peak < 2**20


def test_the_outline_and_protobuf_agree_on_every_damaged_file(tmp_path):
    def reading(read, source):
        try:
            model = read(source)
        except DecodeError:
            return None
        for weight in model.graph.initializer:
            if len(weight.raw_data) > 2**14:
                weight.ClearField("raw_data")
        return model.SerializeToString()

    content, path, refused = _weighty(5000).SerializeToString(), tmp_path / "m.onnx", 0
    places = [*range(60), *range(20_030, 20_130), *range(len(content) - 40, len(content))]
    for at in places:
        for damaged in (content[:at], *(content[:at] + bytes([x]) + content[at + 1 :] for x in (0, 0x0B, 0x4A, 0xFF))):
            path.write_bytes(damaged)
            expected = reading(onnx.ModelProto.FromString, damaged)
            assert reading(outline, path) == expected, at
            refused += expected is None
    assert len(places) < refused < 4 * len(places)
