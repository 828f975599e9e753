"""An expectation and a trace in folders."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from normcheck import InputError
from normcheck.execute import execute
from normcheck.expect import expect, look_closer
from normcheck.judge import judge
from normcheck.judge.jumps import worth_a_closer_look
from normcheck.records.expectation import Expectation
from normcheck.records.floor import Floor, Jumps
from normcheck.records.trace import Trace
from normcheck.schema.options import Declared
from normcheck.schema.targets import Target
from normcheck.signature import COMPARABLE, TensorInfo
from normcheck.tensors.sets import Unshaped
from support import models
from support.records import Y, expected, expecting, tracing
from support.running import plan_of


def through_a_folder(record, folder):
    record.save(folder)
    return type(record).load(folder)


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        ("swaps", "pass"),
        ("nan", "mismatch"),
        ("raises_later", "crash"),
        ("segfault", "crash"),
        ("elsewhere", "fallback"),
    ],
)
def test_real_records_give_the_same_run_from_their_folders(fault, outcome, supervision, tmp_path):
    target = Target.parse(f"faulty:cpu,fault={fault}")
    plan = plan_of(models.two_outputs(tmp_path / "m.onnx"), target, time=0.01)
    expectation, trace = expect(plan, "f32", supervision), execute(plan, target, supervision)
    again = judge(through_a_folder(expectation, tmp_path / "e"), through_a_folder(trace, tmp_path / "t"))
    assert again.outcome == outcome
    assert again.model_dump_json() == judge(expectation, trace).model_dump_json()


def test_measured_jumps_still_excuse_from_a_folder(supervision, tmp_path):
    text = "(float[2,2] x) => (int64[2,1] y) { a = Mul(x, ten) \n b = Add(a, nudge) \n y = ArgMax<axis=1>(b) }"
    weights = [{"ten": np.float32(10), "nudge": np.float32([[nudge, 0], [0, 0]])} for nudge in (0, -5e-7)]
    model, tipped = (models.save(tmp_path / f"{n}.onnx", text, one) for n, one in enumerate(weights))
    inputs, target = models.npz(tmp_path / "x.npz", x=np.float32([[0.3, 0.3], [0.1, 0.9]])), Target("onnx", "cpu")
    plan = plan_of(model, target, {"inputs": [inputs], "reference_model": tipped}, checks=["first_run"])
    expectation, trace = expect(plan, "f32", supervision), execute(plan, target, supervision)
    measured = look_closer(expectation, worth_a_closer_look(expectation, judge(expectation, trace)), plan, supervision)
    outcomes = [judge(through_a_folder(one, tmp_path / "e"), trace).outcome for one in (expectation, measured)]
    assert outcomes == ["mismatch", "inconclusive"]


def test_folders_are_judged_where_neither_runtime_nor_adapter_is(tmp_path):
    expecting().save(tmp_path / "e")
    tracing(expecting()).save(tmp_path / "t")
    script = """
import sys
from pathlib import Path
from normcheck.judge import judge
from normcheck.records.expectation import Expectation
from normcheck.records.trace import Trace
print(judge(Expectation.load(Path("e")), Trace.load(Path("t"))).outcome, "normcheck.sandbox" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split() == ["pass", "False"]


def test_every_field_and_every_type_of_array_comes_back(tmp_path):
    arrays = {f"../{dtype}": np.array([[1, 0]]).astype(dtype) for dtype in sorted(COMPARABLE)}
    arrays |= {"é": np.array(np.nan, np.float32), "empty": Y[:0], "transposed": Y.T}
    sample = expected(
        "0",
        arrays,
        stored=True,
        unshaped={"empty": Unshaped((0, 3, 1, 2))},
        floors={"é": Floor(1e-300, np.inf, 4, "f16", 1, 0.1, 0.2, 0.3)},
        jumps={"é": Jumps(np.array(True), 0.1, 0.2, 0.3, reshaped=True), "empty": None},
    )
    declared = Declared(inputs=[TensorInfo("x", "float32", ("3", 3, None), "NCHW")])
    record = expecting(sample, rule={"linf": 0.1, "outputs": {"é": {"top_k": 2}}}, declared=declared, warnings=["ß"])
    again = through_a_folder(record, tmp_path)
    for name, array in arrays.items():
        np.testing.assert_array_equal(again.samples[0].outputs[name], array, strict=True)
    assert replace(again.samples[0], outputs={}) == replace(sample, outputs={})
    assert replace(again, samples=[]) == replace(record, samples=[])
    assert not list(tmp_path.parent.glob("*.npy"))


def test_an_answer_that_calls_share_is_written_once(tmp_path):
    trace = tracing(expecting())
    trace.save(tmp_path)
    assert (len(trace.calls), len(list(tmp_path.glob("*.npy")))) == (5, 2)


@pytest.mark.parametrize("damage", ["absent", "cut", "array", "pickle", "version", "kind", "key"])
def test_a_folder_that_cannot_be_used_is_refused(damage, tmp_path):
    (tracing(expecting()) if damage == "kind" else expecting()).save(tmp_path)
    index = tmp_path / "record.json"
    content = json.loads(index.read_text())
    {
        "absent": index.unlink,
        "cut": lambda: index.write_text(index.read_text()[:99]),
        "array": lambda: (tmp_path / "1.npy").write_bytes(b""),
        "pickle": lambda: np.save(tmp_path / "0.npy", np.array([{}])),
        "version": lambda: index.write_text(json.dumps(content | {"version": 2})),
        "kind": lambda: Trace.load(tmp_path),
        "key": lambda: index.write_text(json.dumps(content | {"content": content["content"] | {"new_limit": 1}})),
    }[damage]()
    with pytest.raises(InputError, match=tmp_path.name):
        Expectation.load(tmp_path)
