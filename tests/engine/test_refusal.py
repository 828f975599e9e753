"""A runtime's refusal names the operator, and its exception goes to the log."""

import re

import onnx
import pytest

from normcheck import Options, verify
from support import models


@pytest.mark.parametrize(
    ("target", "operator", "domain"),
    [
        ("openvino:cpu", "Det", ""),
        ("opencv:cpu", "Det", ""),
        ("openvino:cpu", "Warp", "acme"),
        ("onnxruntime:cpu", "Warp", "acme"),
    ],
)
def test_the_operator_and_its_node_are_named(tmp_path, target, operator, domain):
    graph = "(float[3,3] x) => (float y) { r = Relu(x) \n y = Det(r) }"
    model = onnx.load(path := models.save(tmp_path / "net.onnx", graph))
    model.graph.node[1].op_type, model.graph.node[1].domain = operator, domain
    model.opset_import.append(onnx.helper.make_opsetid("acme", 1))
    onnx.save(model, path)
    [run] = verify(path, target, options=Options(time=0, checks=[])).runs
    assert run.outcome == "unsupported"
    assert f"operator {operator} (node 'n1')" in run.message
    exception = r"\.[ch]pp:|\[ONNXRuntimeError\]"
    assert (bool(re.search(exception, run.message)), bool(re.search(exception, run.log))) == (False, True)
