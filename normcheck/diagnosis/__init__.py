"""Find the nodes at fault after a mismatch or a crash. The verdict always comes from the untouched model."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from normcheck.cache import cache_folder, trim_cache
from normcheck.diagnosis import trust
from normcheck.diagnosis.budget import Budget, OutOfTimeError
from normcheck.diagnosis.cause import classify, evaluator_sides_with_suspect, in_words
from normcheck.diagnosis.incident import Incident
from normcheck.diagnosis.probes import Probes
from normcheck.diagnosis.reproducer import write_reproducer
from normcheck.diagnosis.search import Search
from normcheck.diagnosis.trust import EVALUATOR, FindingError
from normcheck.formats import onnx
from normcheck.plan import Plan
from normcheck.plan.model import stage_unwritten
from normcheck.records.expectation import Expectation
from normcheck.records.trace import Trace
from normcheck.sandbox.supervision import ReusedChildren, RunError, Supervision
from normcheck.schema.results import Diagnosis, RunResult
from normcheck.schema.targets import Target

# Of the budget, for naming the cause and writing the reproducer.
_KEPT_BACK = 0.2


def add_diagnosis(
    result: RunResult,
    plan: Plan,
    target: Target,
    expectation: Expectation,
    trace: Trace,
    supervision: Supervision,
    reproducers: Path | None = None,
) -> None:
    """Diagnose a failed run. If the live reference turns out to be what is wrong, the run has no verdict.

    The reproducer goes into a folder under `reproducers`, or else under the user's cache.
    """
    if incident := Incident.of(plan, target, expectation, trace):
        result.diagnosis, reference_at_fault = _diagnose(incident, result.message or "", supervision, reproducers)
        if reference_at_fault:
            result.outcome, result.message = "inconclusive", result.diagnosis.message


def _diagnose(
    incident: Incident, run_message: str, supervision: Supervision, reproducers: Path | None
) -> tuple[Diagnosis, bool]:
    with ExitStack() as stack:
        reuse = stack.enter_context(ReusedChildren())
        budget = Budget(incident.plan, incident.target, replace(supervision, reuse=reuse))
        inquiry = _Inquiry(incident, budget, stack)
        diagnosis = inquiry.diagnosis
        try:
            probes, places = inquiry.locate()
            reuse.dismiss()  # their memory, before the reproducer's process starts
            if not reproducers:
                trim_cache()
            with suppress(OutOfTimeError, OSError):
                parent, fresh = reproducers or cache_folder("reproducers"), replace(supervision, reuse=None)
                write_reproducer(diagnosis, probes, places, parent, budget, fresh)
            with suppress(OutOfTimeError):
                diagnosis.errors_by_node.extend(probes.errors_by_node())
        except FindingError as finding:
            inquiry.end(finding)
        except OutOfTimeError:
            inquiry.end(FindingError("unknown", "The time ran out before any node was tried. See --diagnose-time."))
        except RunError as error:
            why = ", as it fails in the same way." if error.message in run_message else f": {error.message}"
            inquiry.end(FindingError("unknown", f"The model could not be taken apart{why}"))
        except Exception as error:  # an odd graph must not cost the run its verdict
            inquiry.end(FindingError("unknown", f"The model could not be taken apart: {error!r}"))
        diagnosis.seconds = round(budget.elapsed, 2)
        return diagnosis, inquiry.reference_at_fault


class _Inquiry:
    """One diagnosis in progress. `diagnosis` has the best finding so far, for when the time ends."""

    def __init__(self, incident: Incident, budget: Budget, stack: ExitStack) -> None:
        self._incident, self._budget, self._stack = incident, budget, stack
        self.diagnosis = Diagnosis(cause="unknown", message="")
        self.reference_at_fault = False

    def end(self, finding: FindingError) -> None:
        if not self.diagnosis.nodes and not self.reference_at_fault:
            self.diagnosis.cause, self.diagnosis.message = finding.cause, finding.message

    def locate(self) -> tuple[Probes, list[int]]:
        incident, budget = self._incident, self._budget
        if not (incident.crashed or incident.wrong):
            raise FindingError("unknown", "The model has no such output, so no node makes it.")
        trust.check_that_it_repeats(incident, budget)
        if incident.plan.reference_model.format is not onnx.FORMAT:
            raise FindingError("unknown", "The reference model is not ONNX, so no node can be compared with it.")
        trust.check_that_it_is_more_than_rounding(incident)
        suspect, trusted = incident.target, trust.find_trusted(incident, budget)
        # A vote among runtimes would not do: some share their faults.
        doubt_reference = not (incident.crashed or incident.against_stored or incident.plan.original)
        doubt_reference = doubt_reference and EVALUATOR.runtime not in (suspect.runtime, trusted.runtime)
        opinion = trust.evaluator_agrees_with(incident, budget) if doubt_reference else "reference"
        if opinion == "target":
            self._blame_reference("")
            suspect, trusted = trusted, suspect
        scratch = self._stack.enter_context(stage_unwritten(incident.plan.model))
        original = incident.plan.original and self._stack.enter_context(stage_unwritten(incident.plan.original))
        probes = Probes(incident, suspect, trusted, budget, (scratch, original or scratch))
        places, finished = self._search(probes)
        if opinion == "target":
            self._blame_reference(f" on {in_words(probes, places)}")
        elif finished:
            with suppress(OutOfTimeError):
                self.diagnosis.cause, self.diagnosis.message = classify(probes, places)
                if opinion is None:
                    return self._ask_evaluator_about(probes, places), places
        return probes, places

    def _search(self, probes: Probes) -> tuple[list[int], bool]:
        everything = range(len(probes.graph))
        if probes.fails_on_anything():
            raise FindingError("unknown", f"{probes.suspect} also fails on a model that only copies its input.")
        damage = probes.damage(everything) if everything else 0
        if not damage:
            raise FindingError(
                "unknown", "The failure does not survive once the model is cut, even around all its nodes."
            )
        search, finished = Search(probes.graph, probes.damage, damage), False
        with suppress(OutOfTimeError), self._budget.leaving(_KEPT_BACK):
            search.narrow()
            finished = True
        diagnosis, graph = self.diagnosis, probes.graph
        diagnosis.witness, diagnosis.probes, diagnosis.complete = str(probes.trusted), probes.count, finished
        diagnosis.nodes = [graph.name(place) for place in search.best]
        diagnosis.details = [graph.describe(place) for place in search.best[:50]]
        if not self.reference_at_fault:
            diagnosis.message = f"The time ran out; the fault is within {in_words(probes, search.best)}."
        return search.best, finished

    def _ask_evaluator_about(self, probes: Probes, places: list[int]) -> Probes:
        sides = evaluator_sides_with_suspect(probes, places)
        if sides is None:
            self.diagnosis.message += " ONNX's evaluator cannot run that, so the reference is unconfirmed."
        if not sides:
            return probes
        self._blame_reference(f" on {in_words(probes, places)}")
        self.diagnosis.witness = str(probes.suspect)
        return probes.with_roles_swapped()

    def _blame_reference(self, where: str) -> None:
        incident, self.reference_at_fault = self._incident, True
        self.diagnosis.cause = "reference"
        self.diagnosis.message = (
            f"The reference {incident.plan.reference} is what is wrong{where}: ONNX's evaluator agrees with "
            f"{incident.target}. Use --reference onnx:cpu, or stored outputs."
        )
