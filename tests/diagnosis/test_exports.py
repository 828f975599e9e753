"""Bugs of an export from PyTorch: each is caught, put at its step, and traced to its module and line."""

import pytest

from normcheck import Options, verify

pytest.importorskip("torch")
pytest.importorskip("onnxscript")

from support.export_bugs import BUGS, FAITHFUL

LINES = {
    "size frozen in a divisor": "len(x[0])",
    "size frozen in a shape": "int(x.shape[1])",
    "branch frozen": "if x.mean()",
    "lost in-place update": "mul_(0.5)",
    "changed interpolation": "interpolate",
    "lost mask": "scaled_dot_product_attention",
    "overflow in f16": "pow(2)",
}


def checked(model, originals, target="onnxruntime:cpu"):
    return verify(model, target, reference_model=originals, options=Options(time=0)).runs[0]


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_is_traced_to_its_module(name, tmp_path):
    bug = BUGS[name]
    run = checked(bug.export(tmp_path / "net.onnx"), bug.original(), bug.target or "onnxruntime:cpu")
    found = run.diagnosis
    assert run.outcome in ("mismatch", "crash", "unsupported")
    assert (found.step, found.module, found.complete) == ("net.onnx", bug.module, True)
    assert LINES.get(name, "") in (found.source or "")
    assert ("is right where tokens is 7" in found.message) == name.startswith("size")
    assert ("swapped" in found.message) == name.startswith("swapped")
    assert ("eval()" in found.message) == name.endswith("training mode")
    assert found.cause == ("precision" if "f16" in name else "node")


@pytest.mark.parametrize("name", FAITHFUL)
def test_the_same_models_pass_without_a_bug(name, tmp_path):
    assert checked(FAITHFUL[name].export(tmp_path / "net.onnx"), FAITHFUL[name].original()).outcome == "pass"


def test_a_program_names_the_module_and_line_in_a_chain(tmp_path):
    import openvino

    bug = BUGS["wrong epsilon in a layer norm"]
    onnx, program = bug.export(tmp_path / "net.onnx", tracing=False), bug.save_program(tmp_path / "net.pt2")
    openvino.save_model(openvino.convert_model(onnx), tmp_path / "net.xml", compress_to_fp16=False)
    found = checked(tmp_path / "net.xml", [onnx, program], "openvino:cpu").diagnosis
    assert (found.step, found.module, found.tensor.against) == ("net.onnx", "blocks.0.norm", "net.pt2")
    assert "export_bugs.py:" in found.source
    assert "self.norm(x)" in found.source


def test_a_programs_condition_is_tried_on_both_sides(tmp_path):
    bug = BUGS["branch frozen"]
    program = bug.save_program(tmp_path / "net.pt2")
    found = checked(bug.export(tmp_path / "traced.onnx"), program).diagnosis
    assert (found.step, found.module, "torch.cond" in found.source) == ("traced.onnx", "first", True)
    faithful = checked(bug.export(tmp_path / "net.onnx", tracing=False), program)
    assert (faithful.outcome, any("other way" in one.label for one in faithful.input_sets)) == ("pass", True)
