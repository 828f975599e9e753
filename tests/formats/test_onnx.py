"""What keeps normcheck itself fast and small, tested without a clock."""

import hashlib
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from normcheck.accuracy.floor import Floor
from normcheck.cache import digests
from normcheck.formats.onnx.flow import KEEP_TYPE, evident_types
from normcheck.formats.onnx.outline import outline
from normcheck.formats.onnx.schema import dtype_name, schema, to_array
from normcheck.judge.histogram import histogram
from normcheck.judge.rules import judge_output
from normcheck.signature import COMPARABLE, TensorInfo
from support import models
from support.running import run_one


def test_a_plain_run_imports_no_heavy_package(tmp_path):
    models.two_outputs(tmp_path / "model.onnx")
    models.data_set(tmp_path, 0, [models.X], models.ANSWER.values())
    script = (
        "import sys; from normcheck_cli.main import make_app\n"
        "code = make_app(['run'])(['run', '.', '--target', 'onnxruntime:cpu', '--time', '0'], standalone_mode=False)\n"
        "print(code, sorted(set(sys.argv) & set(sys.modules)))"
    )
    unneeded = [
        "onnx",
        "scipy",
        "httpx",
        "sqlalchemy",
        "fastapi",
        "celery",
        "normcheck.gate",
        "normcheck.formats.caffe",
    ]
    done = subprocess.run([sys.executable, "-c", script, *unneeded], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "0 []"


@pytest.mark.parametrize("name", sorted(COMPARABLE - {"str"}))
def test_the_bare_schema_reads_tensors_as_onnx_does(name):
    array = np.array([[1, 0, 1]]).astype(name)
    raw = numpy_helper.from_array(array)
    assert schema.TensorProto is onnx.TensorProto
    assert dtype_name(raw.data_type) == name
    for tensor in (raw, helper.make_tensor("", raw.data_type, array.shape, array.reshape(-1))):
        np.testing.assert_array_equal(to_array(tensor), array, strict=True)


@pytest.mark.parametrize("shape", [(8, 2**20), (2**22, 2), (2**23,)])
def test_judging_copies_no_output_even_with_masks_and_a_minor_part(shape):
    expected = np.random.default_rng(0).standard_normal(shape, np.float32)
    expected.flat[::1001] = -1e9
    floor = Floor(1e-7, 1e-6, 100, minor_axis=0, minor_below=100, minor_rms=1e-7, minor_linf=1e-6)
    got = expected + np.float32(1e-3)
    tracemalloc.start()
    result = judge_output(TensorInfo("y"), "0", got, expected, {}, "f32", floor=floor if shape[0] == 8 else None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.passed is False
    assert result.max_expected < 10
    assert peak < expected.nbytes / 4


def test_the_histogram_counts_errors_by_power_of_ten():
    got = np.array([1, 1, 1.5, 1.002, 1.003, np.nan])
    assert [(one.up_to, one.count) for one in histogram(got, np.ones(6))] == [(0, 2), (0.01, 2), (1, 1)]


def test_a_sampled_histogram_meets_every_column():
    got = np.zeros((2**18, 4), np.float32)
    got[:, 1] = 0.5
    exact, wrong = histogram(got, np.zeros_like(got))
    assert wrong.count / (exact.count + wrong.count) == pytest.approx(0.25, abs=0.001)


def test_a_run_carries_the_histogram_of_its_cold_call(tmp_path):
    run = run_one(models.two_outputs(tmp_path / "m.onnx"), "onnxruntime:cpu")
    assert [sum(one.count for one in output.histogram) for output in run.checks[1].outputs] == [8, 8]


def test_the_operators_that_keep_their_type_do_so_in_every_version():
    schemas = [one for one in onnx.defs.get_all_schemas_with_history() if one.name in KEEP_TYPE and not one.domain]
    assert {one.name for one in schemas} == KEEP_TYPE
    assert [one.name for one in schemas if one.inputs[0].type_str != one.outputs[0].type_str] == []


def test_types_are_evident_only_up_to_an_operator_that_may_change_them(tmp_path):
    text = "(float[4] x) => (int64[4] y) { a = Relu(x) \n b = Cast<to=7>(a) \n y = Neg(b) }"
    assert evident_types(onnx.load(models.save(tmp_path / "m.onnx", text)).graph) == {"x": "float32", "a": "float32"}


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


@pytest.mark.parametrize("content", [b"first", b"other content"])
def test_a_hash_begun_early_is_of_the_file_as_it_is_when_asked_for(tmp_path, content):
    path, before = tmp_path / "m.onnx", set(threading.enumerate())
    path.write_bytes(b"first")
    digests.begin(path)
    for thread in set(threading.enumerate()) - before:
        thread.join()
    if content != b"first":
        path.write_bytes(content)
    assert digests.sha256_of(path) == hashlib.sha256(content).hexdigest()
