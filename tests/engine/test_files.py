"""Models and tensors in the forms that users keep them."""

import numpy as np
import pytest

from normcheck import Options, verify
from support import models
from support.running import check_named, run_one

TARGET = "onnxruntime:cpu"


@pytest.fixture
def folder(tmp_path):
    """Eleven sets, so that 10 must sort after 9."""
    models.two_outputs(tmp_path / "case/model.onnx")
    for number in range(11):
        scale = number + 1
        models.data_set(tmp_path / "case", number, [models.X * scale], [y * scale for y in models.ANSWER.values()])
    return tmp_path / "case"


def spoil_last_set(folder):
    (folder / "test_data_set_10/output_1.pb").write_bytes((folder / "test_data_set_0/output_1.pb").read_bytes())


def test_every_set_of_a_test_folder_is_compared(folder):
    assert len(check_named(run_one(folder, TARGET), "first_run").outputs) == 22
    spoil_last_set(folder)
    outputs = check_named(run_one(folder, TARGET), "first_run").outputs
    assert [(output.name, output.input_set) for output in outputs if not output.passed] == [("z", "10")]


def test_inputs_on_a_folder_reads_only_its_inputs(folder):
    spoil_last_set(folder)
    for model in (folder, folder / "model.onnx"):
        job = verify(model, TARGET, inputs=folder, options=Options(time=0))
        assert (job.verdict, job.reference) == ("pass", "onnxruntime:cpu,optimize=false")
        assert len(check_named(job.runs[0], "first_run").outputs) == 22


def test_output_selects_from_a_folder_or_asks_the_reference(folder):
    spoil_last_set(folder)
    assert run_one(folder, TARGET, outputs=["y"]).outcome == "pass"
    assert run_one(folder, TARGET, outputs=["z"]).outcome == "mismatch"
    inner = run_one(folder, TARGET, outputs=["twice"])
    assert (inner.outcome, bool(inner.environment.reference_version)) == ("pass", True)


def test_arrays_however_they_were_saved(tmp_path):
    model = models.two_outputs(tmp_path / "m.onnx")
    with (tmp_path / "IN.NPY").open("wb") as file:
        np.save(file, np.asfortranarray(models.X.astype(">f4")))
    np.savez_compressed(tmp_path / "positional.npz", *models.ANSWER.values())
    both = models.npz(tmp_path / "both.npz", x=models.X, **models.ANSWER)
    np.save(tmp_path / "z.npy", models.ANSWER["z"].astype(np.float64))
    np.save(tmp_path / "a=b.npy", models.ANSWER["y"])
    for inputs, expected in (
        (tmp_path / "IN.NPY", tmp_path / "positional.npz"),
        (both, both),
        (both, [tmp_path / "z.npy", f"y={tmp_path / 'a=b.npy'}"]),
    ):
        run = run_one(model, TARGET, inputs, expected)
        assert (run.outcome, run.environment.reference_version) == ("pass", None)


@pytest.mark.parametrize("target", [TARGET, "openvino:cpu", "onnx:cpu"])
def test_external_data_also_behind_links_and_with_an_inner_output(target, tmp_path):
    weights = models.with_external_data(tmp_path / "real/m.onnx", "data/weights.bin")
    answer = models.X @ weights
    assert run_one(tmp_path / "real/m.onnx", target, {"x": models.X}, {"y": answer}).outcome == "pass"
    # As a model hub's cache lays them out.
    (tmp_path / "links/data").mkdir(parents=True)
    for name in ("m.onnx", "data/weights.bin"):
        (tmp_path / "links" / name).symlink_to(tmp_path / "real" / name)
    run = run_one(tmp_path / "links/m.onnx", target, {"x": models.X}, {"inner": answer}, outputs=["inner"])
    assert run.outcome == "pass", run.message


def test_scalars_strings_and_a_model_with_no_suffix(tmp_path):
    text = (
        "(float x, string[2] s) => (float y, string[2] t, bool b) { y = Neg(x) \n t = Identity(s) \n b = Less(x, y) }"
    )
    model = models.save(tmp_path / "download", text)
    run = run_one(model, TARGET, {"x": np.float32(2), "s": np.array(["a", "é"])}, reference="onnx:cpu")
    assert run.outcome == "pass", run.message
