"""The canary's model, with inputs and the outputs that they must give."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from normcheck.errors import InputError
from normcheck.plan import make_plan
from normcheck.plan.request import JobRequest, make_request
from normcheck.schema.spec import Options, Rule

_SIDE = 64
_OPTIONS = Options(checks=["first_run", "changed_input", "repeat"], time=0, timeout=120, diagnose=False)


def built_in(folder: Path, target: str) -> JobRequest:
    """Make the usual canary: Relu(x @ w + b) on whole numbers below 256.

    Every precision holds those exactly, in any order of summing.
    """
    random = np.random.default_rng(0)
    weights, bias = (random.integers(-1, 2, shape).astype(np.float32) for shape in ((_SIDE, _SIDE), (_SIDE,)))
    first, last = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [_SIDE, _SIDE]) for name in "xy")
    nodes = [helper.make_node("Gemm", ["x", "w", "b"], ["sum"]), helper.make_node("Relu", ["sum"], ["y"])]
    constants = [numpy_helper.from_array(weights, "w"), numpy_helper.from_array(bias, "b")]
    graph = helper.make_graph(nodes, "canary", [first], [last], constants)
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), folder / "model.onnx"
    )
    for number in range(2):
        x = random.integers(-3, 4, (_SIDE, _SIDE)).astype(np.float32)
        (data := folder / f"test_data_set_{number}").mkdir()
        onnx.save_tensor(numpy_helper.from_array(x, "x"), data / "input_0.pb")
        onnx.save_tensor(numpy_helper.from_array(np.maximum(x @ weights + bias, 0), "y"), data / "output_0.pb")
    return make_request(folder, [target], _OPTIONS.model_copy(update={"rule": Rule(linf=1e-3)}))


def from_file(model: Path, target: str) -> JobRequest:
    """Read an operator's own canary, with its tensors beside it in ONNX's test layout.

    It is judged by the default rule.
    """
    folder = model.absolute().parent
    if model.is_file() and any(folder.glob("test_data_set_*/output_*")):
        job = make_request(model, [target], _OPTIONS, inputs=[folder], expected=[folder])
        if not make_plan(job.spec, job.locate).needs_reference:
            return job
    raise InputError(f"--canary {model} must be a model, with its inputs and outputs beside it in test_data_set_0/.")
