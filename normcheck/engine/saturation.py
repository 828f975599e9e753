"""The control that tells a wrong kernel from saturation, which x86 processors without VNNI are known for.

Their 8-bit kernels add pairs of products in 16 bits, which weights of seven bits cannot overflow. So the same checks
are made on the model with its weights halved. That runs the same kernels, and a fault of theirs would still show.

A reference saturates too, in a model's integer operators. Its processor is another than a board's or a GPU's, and on
the service it may be another worker's.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import NodeProto, TensorProto, load, numpy_helper

from normcheck.expect.sharing import borrowed
from normcheck.formats import onnx
from normcheck.formats.onnx.proto import outline, parts, save
from normcheck.plan import Plan
from normcheck.plan.model import stage_unwritten
from normcheck.records.trace import Trace
from normcheck.sandbox.machine import lacks_vnni
from normcheck.schema.options import Rule
from normcheck.schema.results import RunResult

_SEVEN_BITS = 64
# A plain reference computes in floats what lies between QuantizeLinear and DequantizeLinear, but not these.
_INTEGER_PRODUCTS = (
    *("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul"),
    *("DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QAttention", "QGemm"),
)
# A larger model cannot be saved in one file.
_MOST_BYTES = 2**30


def excuse_saturation(result: RunResult, plan: Plan, trace: Trace, run: Callable[[Plan], RunResult]) -> None:
    """Turn a mismatch into no verdict if the target is right with weights of seven bits. `run` judges a staged plan."""
    model, spec = plan.model, plan.spec
    is_own_rule = plan.original or spec.expected or spec.rule != Rule()
    if result.outcome != "mismatch" or model.format is not onnx.FORMAT or is_own_rule:
        return
    if not (trace.saturating_kernels or _reference_may_saturate(plan)):
        return
    size = sum(path.stat().st_size for path in (model.path, *model.external_data.values()))
    if size > _MOST_BYTES or not any(map(_is_weight, parts(outline(model.path)))):
        return
    proto, is_changed = load(model.path), False
    for tensor in filter(_is_weight, parts(proto)):
        if np.abs((values := numpy_helper.to_array(tensor)).astype(np.int16)).max(initial=0) > _SEVEN_BITS:
            tensor.CopyFrom(numpy_helper.from_array(values >> 1, tensor.name))
            is_changed = True
    if not is_changed:
        return
    with stage_unwritten(replace(model, hashes=(*model.hashes, "halved weights"))) as halved:
        save(proto, halved.path)
        control = run(replace(plan, model=halved, spec=spec.model_copy(update={"time": 0, "diagnose": False})))
    passed = {check.name for check in control.checks if check.passed}
    failed = [check for check in result.checks if check.passed is False]
    if control.outcome not in ("pass", "inconclusive") or not all(check.name in passed for check in failed):
        return
    for check in failed:
        check.passed = None
        for output in check.outputs:
            output.passed = output.passed or None
    result.outcome = "inconclusive"
    whose = "this" if trace.saturating_kernels else "the reference's"
    result.message = (
        f"{result.message} That is saturation: 8-bit kernels overflow on {whose} processor without VNNI, and with "
        "weights of 7 bits the target is right. Quantise with reduce_range."
    )


def _reference_may_saturate(plan: Plan) -> bool:
    shared, reference = borrowed(), plan.reference
    if not reference or reference.runtime == "onnx" or reference.device_type.kind != "cpu":
        return False
    if not (shared.lacks_vnni if shared and shared.was_used else lacks_vnni()):
        return False
    operators = {part.op_type for part in parts(outline(plan.model.path)) if isinstance(part, NodeProto)}
    return not operators.isdisjoint(_INTEGER_PRODUCTS)


def _is_weight(part: object) -> bool:
    return isinstance(part, TensorProto) and part.data_type == TensorProto.INT8 and len(part.dims) > 1
