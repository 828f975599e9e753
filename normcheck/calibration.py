"""The default rule's two measurements: floors before the target runs, and jumps after it has failed."""

from collections.abc import Sequence

from normcheck.accuracy import floor
from normcheck.cases import Case
from normcheck.checks import Checker
from normcheck.errors import quoted
from normcheck.formats import onnx
from normcheck.gauge import UnmeasurableError, open_gauge
from normcheck.judging import Judge
from normcheck.plan import Plan
from normcheck.reference import Truth
from normcheck.sandbox.host import lacks_vnni
from normcheck.sandbox.process import Supervision
from normcheck.schema.results import OutputResult
from normcheck.schema.targets import Target
from normcheck.tensors import text

_MOST_SATURATION = 0.1


def measure_floors(
    plan: Plan, truth: Truth, cases: Sequence[Case], judge: Judge, target: Target, supervision: Supervision
) -> list[str]:
    """Give the cases their floors at the judge's precision. Returns warnings for outputs that have none."""
    judged = [case for case in cases if case.expected]
    floats = [n for n, info in plan.outputs.items() if "float" in (info.dtype or "float") and judge.derives_rule_for(n)]
    if not (judged and floats and truth.staged.plan.format is onnx.FORMAT and set(plan.spec.checks) - {"signature"}):
        return []
    try:
        if any(file.suffix in text.SUFFIXES for file in plan.spec.expected):
            raise UnmeasurableError("expected outputs in text may have been rounded to fewer digits")
        if waiting := [case for case in judged if judge.precision not in case.floors]:
            with open_gauge(truth, target, supervision) as gauge:
                for case in waiting:
                    case.floors[judge.precision] = gauge.floors(case, judge.precision)
        first = judged[0]
        floats = [n for n in floats if n not in first.floors[judge.precision] and first.expected[n].dtype.kind == "f"]
        other_type = any(plan.outputs[name].dtype not in (None, "float32") for name in floats)
        reason = "it is not float32" if other_type else "rounding changes its shape, or leaves nothing finite"
        coarse = floor.allowed_floors("f16", long_sums=False)
        if judge.precision == "f32" and any(found.allowed == coarse for found in first.floors["f32"].values()):
            return ["Part of the model computes in 16 bits, so the default rule is that coarse."]
    except UnmeasurableError as error:
        reason = str(error)
    return [f"No rounding floor for {quoted(floats)}, so the simple default rule holds: {reason}."] if floats else []


def excuse_jumps(truth: Truth, checker: Checker, target: Target, supervision: Supervision) -> None:
    """Turn each failure that a jump can explain into no verdict. A limit that the user set is never excused."""
    judge = checker.judge
    suspects = [
        (failure, failure.got)
        for failure in checker.failures
        if failure.got is not None
        and failure.result.name in truth.names
        and judge.derives_rule_for(failure.result.name)
    ]
    if not suspects or truth.staged.plan.format is not onnx.FORMAT:
        return
    try:
        with open_gauge(truth, target, supervision) as gauge:
            for case in {failure.case.label: failure.case for failure, _ in suspects}.values():
                own = [(failure.result, got) for failure, got in suspects if failure.case is case]
                reaches = gauge.reach(case, judge.precision, list({result.name for result, _ in own}))
                for result, got in own:
                    expected = judge.expected(case, result.name, got)
                    # With no rule it failed on its type or shape. Only a count of elements can jump.
                    if result.rule:
                        got = got.reshape(expected.shape)
                    if result.name not in reaches or (not result.rule and got.shape == expected.shape):
                        return
                    if reaches[result.name].explains(got, expected):
                        excuse = "rounding alone moves it as far, at a tie, a cast or a quantiser"
                    elif _saturates(target, result) and gauge.may_saturate():
                        excuse = (
                            "that may be saturation, as 8-bit kernels overflow on this processor without VNNI; "
                            "weights quantised with reduce_range avoid that"
                        )
                    else:
                        return  # one real failure decides the run
                    result.passed, result.message = None, f"{result.message}, but {excuse}"
    except UnmeasurableError:
        return
    finally:
        checker.settle()


def _saturates(target: Target, result: OutputResult) -> bool:
    """ONNX Runtime and OpenVINO both document it. It costs a few percent, so it excuses no more than that."""
    small = result.l2_rel is not None and result.l2_rel < _MOST_SATURATION and not result.nonfinite_mismatches
    return small and target.device_type.kind == "cpu" and lacks_vnni()
