import io
import json
import math
import shlex
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from normcheck import Options, verify
from normcheck.diagnosis import budget, probes
from normcheck.diagnosis.search import Search
from normcheck.formats.onnx.cuts import Graph
from support import models
from support.running import cli, run_one


def chain(path, length):
    steps = "\n".join(f"t{n + 1} = {'Sin' if n % 2 else 'Neg'}(t{n})" for n in range(length))
    return models.save(path, f"(float[4,8] t0) => (float[4,8] t{length}) {{ {steps} }}")


@pytest.fixture
def diagnose(monkeypatch):
    def diagnose(model, faults, target="planted:cpu", **options):
        monkeypatch.setenv("PLANTED", json.dumps(faults))
        return run_one(model, target, diagnose=True, **options)

    return diagnose


@pytest.mark.parametrize("culprits", [{0}, {1023}, {700}, {511, 512}, set(range(250, 259))])
def test_probes_grow_with_the_logarithm_of_the_graph(culprits, tmp_path):
    asked = []
    search = Search(
        Graph(chain(tmp_path / "m.onnx", 1024), []),
        lambda part: asked.append(part) or float(culprits <= set(part)),
        1,
    )
    search.narrow()
    assert set(search.best) == culprits
    assert len(asked) <= 3 * math.log2(1024)


def test_names_the_node_plots_the_error_and_writes_a_reproducer(diagnose, tmp_path):
    text = """(float[n,8] x) => (float[n,8] y) {
        a = Tanh(x) \n s = Shape(a) \n b = LeakyRelu<alpha=0.25>(a) \n list = SequenceConstruct(b, a)
        c = ConcatFromSequence<axis=0>(list) \n d = ReduceSum<keepdims=0>(c) \n e = Expand(d, s) \n y = Add(e, b) }"""
    found = diagnose(models.save(tmp_path / "m.onnx", text), {"n2": [1.01, 0]}).diagnosis
    assert (found.cause, found.nodes, found.complete) == ("node", ["n2"], True)
    assert (found.details[0].operator, found.details[0].attributes) == ("LeakyRelu", {"alpha": 0.25})
    errors = {error.node: error.l2_rel for error in found.errors_by_node}
    assert (errors["n0"], errors["n2"], list(errors)[-1]) == (0, pytest.approx(0.01, rel=0.01), "n7")
    folder = Path(found.reproducer)
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    assert [node.name for node in onnx.load(folder / "model.onnx").graph.node] == ["n2"]
    assert [
        cli(*shlex.split(found.command)[1:], cwd=folder, **clean).returncode for clean in ({}, {"PLANTED": "{}"})
    ] == [1, 0]


def test_the_first_node_to_differ_is_not_blamed_if_that_is_harmless(diagnose, tmp_path):
    text = "(float[4,8] x) => (float[4,8] y) { a = Neg(x) \n b = Softmax(a) \n c = Sin(b) \n y = Neg(c) }"
    found = diagnose(models.save(tmp_path / "m.onnx", text), {"n0": [1, 0.5], "n2": [1.001, 0]}).diagnosis
    assert found.nodes == ["n2"]


def test_a_tiny_error_is_blamed_and_not_its_magnifier(diagnose, tmp_path):
    """The shift is within rounding for each element, and adds up in the mean where rounding does not."""
    text = "(float[65536] x) => (float[1] y) { a = Neg(x) \n b = Neg(a) \n y = ReduceMean(b) }"
    found = diagnose(models.save(tmp_path / "m.onnx", text), {"n0": [1, 2e-6]}, checks=["first_run"]).diagnosis
    assert found.nodes == ["n0"]
    assert len(onnx.load(Path(found.reproducer, "model.onnx")).graph.node) == 3


def test_external_data_is_folded_into_the_reproducer(diagnose, tmp_path):
    models.with_external_data(tmp_path / "m.onnx")
    found = diagnose(tmp_path / "m.onnx", {"n0": [2, 0]}).diagnosis
    assert found.nodes == ["n0"]
    assert sorted(path.name for path in Path(found.reproducer).iterdir()) == [
        "README.txt",
        "model.onnx",
        "test_data_set_0",
    ]


def test_precision(diagnose, tmp_path):
    model = chain(tmp_path / "m.onnx", 4)
    assert diagnose(model, {}, "planted:cpu,precision=bf16", rule={"linf": 1e-4}).diagnosis.cause == "precision"
    assert diagnose(model, {"n1": [1 + 2**-22, 0]}, rule={"linf": 0}).diagnosis.cause == "precision"


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        ("cold", "nondeterministic", "earlier"),
        ("frozen", "nondeterministic", "earlier"),
        ("wrong_last", "unknown", "copies"),
        ("segfault", "unknown", "copies"),
    ],
)
def test_no_node_is_blamed_for_what_is_no_nodes_fault(fault, cause, words, tmp_path):
    run = run_one(chain(tmp_path / "m.onnx", 4), f"faulty:cpu,fault={fault}", diagnose=True)
    assert (run.outcome in ("mismatch", "crash"), run.diagnosis.cause, run.diagnosis.nodes) == (True, cause, [])
    assert words in run.diagnosis.message


def test_a_wrong_reference_is_not_held_against_the_target(diagnose, tmp_path):
    run = diagnose(chain(tmp_path / "m.onnx", 4), {"n2": [1.1, 0]}, "openvino:cpu", reference="planted:cpu")
    assert (run.outcome, run.diagnosis.cause, run.diagnosis.nodes) == ("inconclusive", "reference", ["n2"])
    assert "--target planted:cpu" in run.diagnosis.command


def test_the_evaluator_is_asked_about_the_cut_when_it_cannot_run_the_model(diagnose, tmp_path):
    model = models.save(
        tmp_path / "m.onnx", "(float[4,8] x) => (float[4,8] y) { a = Sin(x) \n y = com.microsoft.Gelu(a) }"
    )
    run = diagnose(model, {"n0": [1.1, 0]}, "onnxruntime:cpu", reference="planted:cpu")
    assert (run.outcome, run.diagnosis.cause, run.diagnosis.nodes) == ("inconclusive", "reference", ["n0"])


def test_stored_outputs_that_nothing_reproduces_still_fail(tmp_path):
    wrong = models.ANSWER | {"z": models.X}
    run = run_one(models.two_outputs(tmp_path / "m.onnx"), "onnxruntime:cpu", {"x": models.X}, wrong, diagnose=True)
    assert (run.outcome, run.diagnosis.cause) == ("mismatch", "reference")


def test_where_a_model_departs_from_its_reference_model(tmp_path):
    text = "(float[4,8] x) => (float[4,8] y) { a = Sin(x) \n b = Mul(a, k) \n y = Tanh(b) }"
    old, new = (models.save(tmp_path / f"{k}.onnx", text, {"k": np.float32(k)}) for k in (2, 2.1))
    [run] = verify(new, "onnxruntime:cpu", reference_model=old, options=Options(time=0)).runs
    assert (run.outcome, run.diagnosis.nodes) == ("mismatch", ["n1"])
    assert "departs" in run.diagnosis.message


def test_when_the_time_ends_the_narrowest_range_is_reported(diagnose, tmp_path, monkeypatch):
    real = probes.Probes.damage

    def three_probes(self, *arguments):
        if self.count >= 3:
            raise budget.OutOfTimeError
        return real(self, *arguments)

    monkeypatch.setattr(probes.Probes, "damage", three_probes)
    found = diagnose(chain(tmp_path / "m.onnx", 32), {"n3": [1.1, 0]}).diagnosis
    assert (found.cause, found.complete, found.nodes) == ("unknown", False, [f"n{n}" for n in range(8)])
    run = diagnose(tmp_path / "m.onnx", {"n3": [1.1, 0]}, diagnose_time=1e-3)
    assert (run.outcome, run.diagnosis.cause) == ("mismatch", "unknown")


def test_a_worker_diagnoses_and_the_service_offers_the_reproducer(embedded, tmp_path):
    text = """(float[1,1,4,4] x) => (float[1,1,8,8] y) { a = Sin(x)
              b = Resize<mode="cubic", exclude_outside=1>(a, "", scales) \n y = Neg(b) }"""
    model = models.save(tmp_path / "m.onnx", text, {"scales": np.float32([1, 1, 2, 2])})
    flags = [
        "--target",
        "openvino:cpu",
        "--time",
        0,
        "--json",
        tmp_path / "job.json",
        "--reproducers",
        tmp_path / "out",
    ]
    done = cli("submit", model, *flags, NORMCHECK_URL=embedded.url)
    assert (done.returncode, "'n1'" in done.stdout) == (1, True)
    content = embedded.http.get(
        json.loads((tmp_path / "job.json").read_text())["runs"][0]["diagnosis"]["reproducer"]
    ).content
    assert [path.read_bytes() for path in (tmp_path / "out").iterdir()] == [content]
    assert {"model.onnx", "test_data_set_0/output_0.pb"} <= set(zipfile.ZipFile(io.BytesIO(content)).namelist())


def test_a_node_that_feeds_a_sequence_is_blamed_alone(diagnose, tmp_path):
    text = """(float[4,8] x) => (float[4,8] y) { a = Sin(x) \n list = SequenceConstruct(a)
              b = ConcatFromSequence<axis=0>(list) \n y = Neg(b) }"""
    found = diagnose(models.save(tmp_path / "m.onnx", text), {"n0": [1.1, 0]}).diagnosis
    assert (found.cause, found.nodes) == ("node", ["n0"])
