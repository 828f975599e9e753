"""Samsung ONE: nnpackages, custom operators, Circle files and its two back ends."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from normcheck.errors import InputError
from normcheck.schema.targets import Target
from support.models import ANSWER, X
from support.running import check_named, run_one
from support.servers import program

pytest.importorskip("onert")
models = pytest.importorskip("support.tflite_models")

SOURCE = (Path(__file__).parents[2] / "examples/one-custom-op/fill_from.c").read_text()
ONE_TO_TEN = np.arange(1, 11, dtype=np.float32)
FILLED = np.array([1, 2, 3] + [1.1] * 7, np.float32)


def compiled(folder, source):
    library = folder / "kernel.so"
    flags = ["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-x", "c"]
    subprocess.run([program("cc"), *flags, "-o", library, "-"], input=source, text=True, check=True)
    return library


@pytest.fixture(scope="module")
def fill_from(tmp_path_factory):
    return {"FillFrom": compiled(tmp_path_factory.mktemp("kernel"), SOURCE)}


def package(folder, filename="m.tflite", idx=3, val=1.1):
    return models.package(models.custom(folder / "package" / filename, "FillFrom", (10,), idx=idx, val=val))


def run_fill_from(model, libraries, expected=FILLED, names="xy", **options):
    inputs, answer = {names[0]: ONE_TO_TEN}, {names[1]: expected}
    return run_one(model, "one:cpu", inputs, answer, custom_ops=libraries, rule={"linf": 0.01}, **options)


def test_fill_from_with_prepare_and_run_times_apart(fill_from, tmp_path):
    run = run_fill_from(package(tmp_path), fill_from, time=0.05)
    assert run.outcome == "pass", run.message
    assert check_named(run, "first_run").outputs[0].linf == 0
    assert min(run.latency.load_ms, run.latency.prepare_ms, run.latency.first_ms, run.latency.p50_ms) > 0


def test_fill_from_in_a_package_made_elsewhere(fill_from, shared):
    run = run_fill_from(shared / "FillFrom", fill_from, names=("t_0", "t_1"))
    assert run.outcome == "pass", run.message


@pytest.mark.parametrize(("filename", "idx", "val"), [("m.circle", 6, -2.5), ("m.tflite", -1, 300)])
def test_the_kernel_reads_its_options_from_the_model(fill_from, tmp_path, filename, idx, val):
    expected = np.where(np.arange(10) < idx, ONE_TO_TEN, val).astype(np.float32)
    run = run_fill_from(package(tmp_path, filename, idx, val), fill_from, expected)
    assert run.outcome == "pass", run.message


def test_a_bare_file_with_a_custom_operator_runs_too(fill_from, tmp_path):
    run = run_fill_from(package(tmp_path) / "m.tflite", fill_from)
    assert run.outcome == "pass", run.message


def test_a_wrong_kernel_mismatches(tmp_path):
    off_by_one = compiled(tmp_path, SOURCE.replace("i < idx", "i <= idx"))
    run = run_fill_from(package(tmp_path), {"FillFrom": off_by_one})
    assert run.outcome == "mismatch"
    assert check_named(run, "first_run").outputs[0].worst.index == [3]


def test_a_custom_operator_with_no_library_is_unsupported(tmp_path):
    run = run_fill_from(package(tmp_path), None)
    assert run.outcome == "unsupported"
    assert "--custom-op FillFrom=FILE" in run.message


def test_a_library_that_lacks_the_symbol_is_unsupported(tmp_path):
    run = run_fill_from(package(tmp_path), {"FillFrom": compiled(tmp_path, SOURCE.replace("FillFromEval", "Other"))})
    assert run.outcome == "unsupported"
    assert "exports FillFromEval" in run.message
    assert "undefined symbol: FillFromEval" in run.log


def test_a_custom_operator_with_no_options_field_is_refused_before_one_segfaults(fill_from, tmp_path):
    model = package(tmp_path) / "m.tflite"
    models.edit(model, lambda made: setattr(made.subgraphs[0].operators[0], "customOptions", None))
    run = run_fill_from(model, fill_from)
    assert run.outcome == "unsupported"
    assert all(word in run.message for word in ("'FillFrom'", "custom_options"))


def test_a_custom_operator_that_one_knows_needs_no_library(tmp_path):
    model = models.custom(tmp_path / "m.tflite", "Erf", (3,))
    run = run_one(model, "one:cpu", {"x": np.float32([-9, 0, 9])}, {"y": np.float32([-1, 0, 1])})
    assert run.outcome == "pass", run.message


def test_a_kernel_is_told_each_new_shape(tmp_path):
    count = """void CountEval(kernel_params *params) {
        *(float *)params->outputs->allocation = (float)elements(params->inputs);
    }"""
    tensors = {"x": models.Tensor((None,)), "y": models.Tensor((1,))}
    model = models.save(tmp_path / "m.tflite", tensors, [models.Operator("Count", ["x"], ["y"])], ["x"], ["y"])
    inputs, answers = [{"x": ONE_TO_TEN[:n]} for n in (10, 4)], [{"y": np.float32([n])} for n in (10, 4)]
    run = run_one(model, "one:cpu", inputs, answers, custom_ops={"Count": compiled(tmp_path, SOURCE + count)})
    assert run.outcome == "pass", run.message


def test_values_may_decide_the_size_of_an_output(tmp_path):
    times = [np.int32([1, 2]), np.int32([90, 30])]
    inputs, answers = [{"x": X, "times": n} for n in times], [{"y": np.tile(X, n)} for n in times]
    run = run_one(models.tiled(tmp_path / "m.tflite"), "one:cpu", inputs, answers)
    assert run.outcome == "pass", run.message


def test_more_axes_than_the_api_carries_are_refused(tmp_path):
    tensors = dict.fromkeys("xy", models.Tensor((2,) * 7))
    model = models.save(tmp_path / "m.tflite", tensors, [models.Operator("RELU", ["x"], ["y"])], ["x"], ["y"])
    run = run_one(model, "one:cpu", checks=[])
    assert run.outcome == "unsupported"
    assert "6 axes" in run.message


def test_a_circle_file_needs_stored_outputs(tmp_path):
    model = models.two_outputs(tmp_path / "m.circle")
    run = run_one(model, "one:cpu", {"x": X}, ANSWER | {"twice": ANSWER["y"] * 2}, outputs=["y", "twice", "z"])
    assert run.outcome == "pass", run.message
    assert run_one(model, "one:cpu").outcome == "inconclusive"


def test_ruy_runs_a_convolution_and_hands_nothing_to_the_cpu_back_end(tmp_path):
    run = run_one(models.convolution(tmp_path / "m.tflite"), "one:cpu,backend=ruy")
    assert run.outcome == "pass", run.message
    run = run_one(models.two_outputs(tmp_path / "m.tflite"), "one:cpu,backend=ruy", {"x": X}, ANSWER)
    assert run.outcome == "unsupported"
    assert "ruy runs only" in run.message


def test_a_second_back_end_in_the_process_is_a_fallback(tmp_path):
    import onert

    cpu = Path(onert.__file__).parent / "native/nnfw/backend/libbackend_cpu.so"
    model = models.convolution(tmp_path / "m.tflite")
    # A job's libraries are opened whether or not they have a kernel.
    run = run_one(model, "one:cpu,backend=ruy", custom_ops={"Other": cpu}, checks=[])
    assert run.outcome == "fallback"
    assert "cpu and ruy" in run.message


def test_threads_cannot_be_set():
    with pytest.raises(InputError, match="threads"):
        Target.parse("one:cpu,threads=1")
