"""The job that a case becomes, and the status that the job's outcome becomes."""

from pydantic import Field

from normcheck.conformance.report import CaseResult, Status
from normcheck.conformance.suite import NodeCase
from normcheck.schema.results import Outcome, Run
from normcheck.schema.spec import Limit, Limits, Options, Request, Rule
from normcheck.signature import COMPARABLE

# ONNX's usual 1e-7 is less than one float32 rounding of the values that cancel to give a result near zero.
_LEAST_ATOL = 1e-5
# Eight roundings of each type. ONNX's usual rtol, 1e-3, is two of f16 and a quarter of one of bf16.
_COARSE = {"tf32": 2**-8, "f16": 2**-8, "bf16": 2**-5}
_STATUSES: dict[Outcome | None, Status] = {
    "pass": "pass",
    "mismatch": "mismatch",
    "unsupported": "unsupported",
    "fallback": "unsupported",
    "crash": "crash",
    "timeout": "crash",
}


class Settings(Request):
    rtol: Limit | None = None
    atol: Limit | None = None
    timeout: float = Field(default=30, gt=0, le=86400)
    processes: int | None = Field(default=None, ge=1, le=256)


def reason_to_skip(case: NodeCase) -> str | None:
    if case.random:
        return "the answer is random"
    if foreign := [name for name in case.types if name not in COMPARABLE]:
        return f"type {foreign[0]} cannot be compared"
    return None


def options_for(case: NodeCase, precision: str, settings: Settings) -> Options:
    coarse = _COARSE.get(precision, 0)

    def limits(scale: float | None) -> Limits:
        if scale is None:
            return Limits(linf=0)
        return Limits(
            rtol=max(case.rtol, coarse) if settings.rtol is None else settings.rtol,
            atol=max(case.atol, _LEAST_ATOL, coarse * scale) if settings.atol is None else settings.atol,
        )

    return Options(
        rule=Rule(outputs={name: limits(scale) for name, scale in case.scales.items()}),
        # Changed inputs would have no expected outputs, and many would be invalid.
        checks=["signature", "first_run", "repeat"],
        time=0,
        timeout=settings.timeout,
        diagnose=False,
    )


def result_of(case: NodeCase, run: Run) -> CaseResult:
    status, message = _STATUSES.get(run.outcome, "skipped"), None if run.outcome == "pass" else run.message
    if run.outcome == "inconclusive" and _matches_without_numbers(case, run):
        status, message = "pass", "An output is empty or has no finite value, exactly as the case expects."
    return CaseResult(name=case.name, operator=case.operator, status=status, outcome=run.outcome, message=message)


def _matches_without_numbers(case: NodeCase, run: Run) -> bool:
    """In a user's model such an output points at bad inputs. Here it is the very answer that is being tested."""
    outputs = [output for check in run.checks for output in check.outputs]
    verdicts = {output.passed for output in outputs}
    return None in verdicts and False not in verdicts and {output.name for output in outputs} == case.scales.keys()
