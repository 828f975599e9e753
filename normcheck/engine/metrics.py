"""What a data set adds to a run: the device's check stands apart, and the metrics judge the model."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from normcheck.engine.evaluation import Evaluation, Rival, rivals_of
from normcheck.judge.tally import outcome_of
from normcheck.judge.unscored import lost_finding, unscored_finding
from normcheck.plan import Plan
from normcheck.plan.data import feed_for
from normcheck.plan.model import Model
from normcheck.plan.pairs import Pairing
from normcheck.sandbox.host import is_installed
from normcheck.sandbox.supervision import Supervision
from normcheck.schema.results import DataSetUse, DeviceCheck, Diagnosis, MetricResult, Outcome, RunResult, verdict_of
from normcheck.schema.targets import Target

# The samples and the calls on which layers are ranked.
_RANKED_SAMPLES, _RANKED_BATCH = 64, 8
_WORST_FIRST = ("fail", "inconclusive", "pass", "measured")


def plain_runtime(model: Model) -> Target | None:
    return next(filter(is_installed, map(Target.parse, model.format.references)), None)


def as_written(plan: Plan) -> Plan:
    """The plan for a run's checks. With a data set, they ask only whether a device runs the model as it is written."""
    if not plan.dataset:
        return plan
    reference, spec = plan.reference, plan.spec
    if plan.original and not (spec.reference and reference and plan.model.format.name in reference.adapter.formats):
        reference = plain_runtime(plan.model)
    checks = spec.checks if reference else [name for name in spec.checks if name == "signature"]
    return replace(
        plan,
        spec=spec.model_copy(update={"checks": checks}),
        original=None,
        between=(),
        pairing=Pairing(),
        reference=reference if set(checks) - {"signature"} else None,
    )


def add_metrics(
    result: RunResult, plan: Plan, target: Target, supervision: Supervision, verdict: Callable[[Plan], RunResult]
) -> None:
    """Measure the target on the data set, and give the run the worst outcome of its device and its metrics.

    `verdict` runs a plan's checks.
    """
    assert plan.dataset
    assert result.outcome
    result.device_check = device = DeviceCheck(outcome=result.outcome, message=result.message or "")
    result.warnings += plan.dataset.warnings
    evaluation = Evaluation(plan, plan.dataset, supervision)
    result.dataset = evaluation.use()
    if result.outcome not in ("pass", "measured", "inconclusive", "mismatch"):
        return
    rivals = rivals_of(plan, target, supervision)
    result.metrics, result.dataset = evaluation.run(target, rivals), evaluation.use()
    findings = [(outcome_of(metric), metric.message) for metric in result.metrics]
    findings += unreadable_findings(result.dataset)
    if plan.original and all(outcome in ("pass", "measured") for outcome, _ in findings):
        if plan.pairing.lost:
            findings.append(lost_finding(plan.pairing.lost, evaluation.scored))
        elif plan.model.outputs.keys() - evaluation.scored:
            once = plan.spec.model_copy(update={"checks": ["first_run"], "diagnose": False, "time": 0})
            findings += filter(None, [unscored_finding(verdict(replace(plan, spec=once)), evaluation.scored)])
    if device.outcome == "inconclusive" and (covered := _covered(result.metrics, plan, target, rivals, device.message)):
        # What the checks found of a doubtful reference is no fault of this run's.
        device.outcome, device.message, result.diagnosis = "measured", covered, None
    if device.outcome == "mismatch":
        findings.insert(0, (device.outcome, f"The target does not run the model as it is written: {device.message}"))
    elif device.outcome == "inconclusive":
        findings.append((device.outcome, f"No verdict on whether the target runs it as written: {device.message}"))
    conclude_by(result, findings)
    # A 16-bit model that overflows fails the device's check too, since the truth is computed in float32.
    may_overflow = bool(plan.model.info.narrowing) or target.precision in ("f16", "bf16")
    if plan.spec.diagnose and (device.outcome != "mismatch" or may_overflow):
        found = _explain(result.metrics, plan, target, rivals, supervision)
        if found and (device.outcome != "mismatch" or (found.probes and found.layers)):
            result.diagnosis = found


def unreadable_findings(use: DataSetUse) -> list[tuple[Outcome, str]]:
    if not use.unreadable_count:
        return []
    lacking = f"{use.unreadable_count:,} of {use.samples:,} samples could not be read, and are not in the metric."
    return [("inconclusive", f"{lacking} Mend or remove them. The first is {use.unreadable[0]}")]


def conclude_by(result: RunResult, findings: list[tuple[Outcome, str]]) -> None:
    """Give a run the worst outcome of these. A metric with nothing to compare leaves the pass of its device check."""
    findings = sorted(findings, key=lambda finding: _WORST_FIRST.index(verdict_of([finding[0]])))
    has_passed = result.device_check and result.device_check.outcome == "pass"
    result.outcome = "pass" if findings[0][0] == "measured" and has_passed else findings[0][0]
    result.message = " ".join(message for _, message in findings)


def _covered(metrics: list[MetricResult], plan: Plan, target: Target, rivals: list[Rival], doubt: str) -> str | None:
    """Why a device's check that has no verdict need not withhold the run's.

    A quantised model's noise often hides whether a device follows it. A metric that was measured on that device,
    against the original, answers for both.
    """
    alone = as_written(plan)
    if not alone.other_references(target, lambda one: True) and (plan.original or plan.base):
        return f"No other runtime reads {plan.model.format.title} models, so only the metric checks the target."
    against = [str(rival) for rival in rivals if rival.model is plan.original]
    if any(metric.passed and metric.against in against for metric in metrics):
        return f"The checks have no verdict, so only the metric checks the target. {doubt}"
    return None


def _explain(
    metrics: list[MetricResult], plan: Plan, target: Target, rivals: list[Rival], supervision: Supervision
) -> Diagnosis | None:
    """Rank the layers behind the worst drop against the original, or against the model itself at full precision."""
    dataset, spec = plan.dataset, plan.spec
    assert dataset
    rival = next((one for one in rivals if one.model is plan.reference_model), None)
    own = [one for one in metrics if rival and one.against == str(rival)]
    dropped = [one for one in own if one.passed is not True and (one.drop or 0) > (one.max_drop or 0)]
    if not (rival and dropped):
        return None
    from normcheck.diagnosis.drop import explain_drop  # with onnx-ir and SymPy, which a run that passes can do without

    worst = min(dropped, key=lambda one: one.passed is None)

    def score(model: Model, on: Target, samples: int) -> MetricResult:
        variant = replace(plan, model=model, spec=spec.model_copy(update={"metrics": [worst.name]}))
        subset = dataset.subset(samples, spec.seed) if samples < dataset.size else dataset
        return Evaluation(variant, subset, supervision).run(on, [rival])[0]

    is_open = plan.model.info.signature.batch_size is None and not (spec.batch or spec.shapes)
    small = spec.model_copy(update={"batch": 1 if worst.name == "map" else _RANKED_BATCH}) if is_open else spec
    batches = feed_for(dataset.subset(_RANKED_SAMPLES, spec.seed), small, plan.locate, plan.model).batches()
    inputs = [batch.inputs for batch in islice(batches, _RANKED_SAMPLES) if batch.items]
    return explain_drop(replace(plan, reference=rival.target), target, worst, inputs, score, supervision)
