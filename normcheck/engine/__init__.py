"""One run, top to bottom. The command line, the library and the workers all come through here."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from normcheck.calibration import excuse_jumps, measure_floors
from normcheck.cases import make_cases
from normcheck.checks import Checker
from normcheck.conclusion import conclude, weigh
from normcheck.formats import onnx
from normcheck.judging import Judge
from normcheck.placement import partial_fallback
from normcheck.plan import Plan, make_plan
from normcheck.plan.request import make_request
from normcheck.reference import Truth, consult_reference
from normcheck.sandbox.forks import Forks
from normcheck.sandbox.installed import is_installed
from normcheck.sandbox.process import ReusedChildren, RunError, Supervision
from normcheck.sandbox.session import Session
from normcheck.schema.results import Outcome, RunResult
from normcheck.schema.spec import Options
from normcheck.schema.targets import Target
from normcheck.signature import Tensors
from normcheck.signature_check import completed
from normcheck.staging import StagedModel, stage


@contextmanager
def open_engine(
    plan: Plan, reference: Target | None, supervision: Supervision, reproducers: Path | None = None
) -> Iterator["Engine"]:
    """Reproducers go into folders under `reproducers`, or else under the user's cache."""
    with ExitStack() as stack:
        staged = stack.enter_context(stage(plan))
        original = stack.enter_context(stage(plan.reference_plan)) if plan.reference_plan else None
        limits = replace(supervision, timeout=plan.spec.timeout, memory_mb=plan.spec.memory_mb)
        base = stack.enter_context(stage(plan.base_plan)) if plan.base_plan else None
        # A reuse's children outlive this job, and so would outlive a fork server of its own.
        if not (limits.forks or limits.reuse):
            limits = replace(limits, forks=stack.enter_context(Forks()))
        yield Engine(staged, original, base, reference, limits, reproducers)


class Engine:
    """Runs one job's targets, one after another. They share its inputs, expected outputs and floors."""

    def __init__(
        self,
        staged: StagedModel,
        original: StagedModel | None,
        base: StagedModel | None,
        reference: Target | None,
        supervision: Supervision,
        reproducers: Path | None,
    ) -> None:
        self._staged, self._plan, self._base = staged, staged.plan, base
        self._supervision, self._reproducers = supervision, reproducers
        names = dict(zip(self._plan.outputs, (original or staged).plan.outputs, strict=True))
        self._truth = Truth(original or staged, names, reference)
        self._cases = make_cases(self._plan)
        self._reference_version: str | None = None
        self._reference_error: RunError | None = None

    def run(self, target: Target) -> RunResult:
        """Accuracy first. The profile, the sweep and the comparison are for a target that has not failed it."""
        if self._plan.model.opaque:
            try:
                staged = self._with_signature(self._staged, target)
            except RunError as error:
                return RunResult(outcome=error.outcome, message=error.message, log=error.log)
            return Engine(staged, None, self._base, self._truth.reference, self._supervision, self._reproducers).run(
                target
            )
        result = self._check(target)
        try:
            for step in (self._profile, self._sweep, self._compare):
                if result.outcome in ("pass", "measured", "inconclusive"):
                    step(target, result)
        except RunError as error:
            result.outcome, result.message, result.log = error.outcome, error.message, error.log
        return result

    def _check(self, target: Target) -> RunResult:
        plan, reference = self._plan, self._truth.reference
        # A fork pays for page faults that its user's program would not, so a timed target starts afresh.
        supervision = replace(self._supervision, forks=None) if plan.spec.time else self._supervision
        session, judge = Session(target, supervision), Judge(plan, target, reference)
        checker = Checker(session, plan, self._cases, judge)
        result = RunResult(warnings=list(plan.warnings), environment=session.environment)
        try:
            _require_reader(plan, target)
            # These processes end before the target's starts, so they disturb no timing.
            with self._sharing_children() as supervision:
                self._consult_reference(supervision)
                floorless = measure_floors(plan, self._truth, self._cases, judge, target, supervision)
            with session.started():
                self._exercise(session, checker, result)
                result.log = session.log_tail()
            result.warnings += floorless + checker.warnings
            with self._sharing_children() as supervision:
                excuse_jumps(self._truth, checker, target, supervision)
            result.checks = list(checker.checks.values())
            result.outcome, result.message = conclude(result, plan, self._cases, judge, target, reference)
        except RunError as error:
            result.outcome, result.message, result.log = error.outcome, error.message, error.log
            result.checks = list(checker.checks.values())
        session.environment.reference_version = self._reference_version
        result.latency = session.latency if session.latency.load_ms is not None else None
        if plan.spec.diagnose and plan.format is onnx.FORMAT:
            self._diagnose(target, checker, result)
        return result

    @contextmanager
    def _sharing_children(self) -> Iterator[Supervision]:
        with ReusedChildren() as reuse:
            yield replace(self._supervision, reuse=self._supervision.reuse or reuse)

    def _with_signature(self, staged: StagedModel, target: Target) -> StagedModel:
        """For a file that only its runtime can read. Bad input is therefore found only now."""
        _require_reader(staged.plan, target)
        if not staged.plan.model.opaque:
            return staged
        with Session(target, self._supervision).started() as session:
            session.open(staged.setup(target))
            return replace(staged, plan=staged.plan.with_signature(session.signature()))

    def _consult_reference(self, supervision: Supervision) -> None:
        """Once for all targets."""
        if self._truth.reference and not (self._reference_version or self._reference_error):
            try:
                self._reference_version = consult_reference(self._truth, self._cases, supervision)
            except RunError as error:
                self._reference_error = error
        if self._reference_error:
            raise self._reference_error

    def _exercise(self, session: Session, checker: Checker, result: RunResult) -> None:
        plan, target, first, selected = self._plan, session.target, self._cases[0], self._plan.spec.checks
        session.open(self._staged.setup(target, timed=bool(plan.spec.time)))
        result.signature = session.signature()
        cold_outputs: Tensors = {}
        try:
            cold_outputs = session.infer(first.inputs)
            result.signature = completed(result.signature, first.inputs, cold_outputs, plan.model.signature)
        finally:
            # Also after a crash, which a wrong signature may explain.
            if "signature" in selected:
                checker.signature(result.signature)
        session.confirm_placement(allow_partial=plan.spec.allow_fallback)
        if partial := partial_fallback(target, session.environment):
            result.warnings.append(partial)
        if session.environment.software_device:
            result.warnings.append(f"{session.environment.device_name} is a software device, not an accelerator.")
        if session.environment.precision is None:
            result.warnings.append(f"{target.runtime} does not report its precision, so {target.precision} is assumed.")
        if "first_run" in selected:
            checker.first_run(cold_outputs)
        del cold_outputs
        if "changed_input" in selected:
            checker.changed_input()
        if "repeat" in selected:
            checker.repeat()
        if "swap_backends" in selected:
            checker.swap_backends()
        if plan.spec.time:
            session.time(first.inputs, plan.spec.time)
        if "after_timing" in selected:
            checker.after_timing()
        # Again, since a runtime may give up on its device at any call.
        session.confirm_placement(allow_partial=plan.spec.allow_fallback)
        session.close()

    def _profile(self, target: Target, result: RunResult) -> None:
        if self._plan.spec.profile:
            from normcheck.profiling import add_profile

            add_profile(result, self._staged, target, self._cases[0].inputs, self._supervision)

    def _sweep(self, target: Target, result: RunResult) -> None:
        if not self._plan.sweep_plans:
            return
        from normcheck import sweep

        for plan in self._plan.sweep_plans:
            reference = self._truth.reference or plan.choose_reference(is_installed)
            with open_engine(plan, reference, self._supervision) as engine:
                point = engine.run(target)
            if point.outcome == "cancelled":
                raise RunError("cancelled", point.message or "")
            result.sweep.append(sweep.point_of(plan, point))
            result.warnings = list(dict.fromkeys([*result.warnings, *point.warnings]))
        if worst := sweep.worst_point(result.sweep):
            weigh(result, *worst)

    def _compare(self, target: Target, result: RunResult) -> None:
        spec = self._plan.spec
        if spec.base and self._base:
            from normcheck import gate

            base_target = Target.parse(spec.base.target) if spec.base.target else target
            with gate.as_base():
                base = self._with_signature(self._base, base_target)
            result.warnings += base.plan.warnings
            old = gate.Side(base, base_target, make_cases(base.plan)[0].inputs)
            new = gate.Side(self._staged, target, self._cases[0].inputs)
            if matched := self._plan.matched_plan:
                new = gate.Side(replace(self._staged, plan=matched), target, make_cases(matched)[0].inputs)
            result.comparison = gate.compare(old, new, self._supervision)
            weigh(result, *gate.conclude(result.comparison))
        elif spec.baseline:
            missing = f"no passed job of {spec.model_name!r} that still has its model matches {spec.baseline!r}"
            weigh(result, "inconclusive", f"No baseline: {missing}. Submit one without --baseline, under that --name.")

    def _diagnose(self, target: Target, checker: Checker, result: RunResult) -> None:
        crashed = result.outcome == "crash"
        if not (crashed or (result.outcome == "mismatch" and checker.failures)):
            return
        from normcheck.diagnosis import Incident, diagnose

        case = checker.last_case if crashed else checker.failures[0].case
        failures = [] if crashed else [failure for failure in checker.failures if failure.case is case]
        incident = Incident(self._staged, self._truth, target, checker.judge, case, failures)
        result.diagnosis, reference_at_fault = diagnose(incident, self._supervision, self._reproducers, self._confirm)
        if reference_at_fault:
            result.outcome, result.message = "inconclusive", result.diagnosis.message

    def _confirm(self, folder: Path, target: Target, options: Options) -> Outcome | None:
        """Run a reproducer as its reader will: from its files, in a fresh process."""
        job = make_request(folder, [str(target)], options, custom_ops=self._plan.custom_ops)
        plan = make_plan(job.spec, job.locate)
        with open_engine(plan, plan.choose_reference(is_installed), replace(self._supervision, reuse=None)) as engine:
            return engine.run(target).outcome


def _require_reader(plan: Plan, target: Target) -> None:
    if plan.format.name not in target.adapter.formats:
        raise RunError("unsupported", f"{target.runtime} does not read {plan.format.title} models.")
