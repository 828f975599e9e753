"""The search by probes for the nodes at fault in an ONNX graph, and its reproducer.

1. The untouched model runs twice more in a fresh process, to see that the failure repeats.
2. A trusted runtime computes every inner tensor. It is the live reference, checked against ONNX's evaluator, or one
   that reproduces the stored outputs. A vote among runtimes would not do, because some share their faults.
3. As a control, the target must copy a tensor correctly; otherwise no node is blamed.
4. The graph is halved towards the greater damage. When neither half fails alone, nodes are trimmed by binary search. A
   part stays whole, so the fusions inside it stay.
5. The nodes are tried at f32 and with the optimiser off, to name the cause.
"""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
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
from normcheck.plan.model import stage_unwritten
from normcheck.schema.results import Diagnosis
from normcheck.schema.targets import Target

# Of the budget, for naming the cause and writing the reproducer.
_KEPT_BACK = 0.2


class Inquiry:
    """One search. It writes each finding into `diagnosis` at once, for when the time ends."""

    def __init__(self, diagnosis: Diagnosis, budget: Budget, stack: ExitStack, reproducers: Path | None) -> None:
        self._diagnosis, self._budget, self._stack, self._reproducers = diagnosis, budget, stack, reproducers
        self.reference_at_fault = False

    def between_models(self, incident: Incident, trusted: Target) -> None:
        """Find where a model differs from an original that has the same graph."""
        probes = self._probes(incident, incident.target, trusted)
        places, finished = self._search(probes)
        if finished:
            ours, theirs = incident.plan.model.filename, incident.plan.reference_model.filename
            self._diagnosis.cause = "node"
            self._diagnosis.message = f"{ours} departs from {theirs} at {in_words(probes, places)}."
        self._conclude(probes, places)

    def between_runtimes(self, incident: Incident, trusted: Target, *, is_confirmed: bool) -> None:
        """Find what the target miscomputes. Unless `is_confirmed`, it may be the trusted runtime that does."""
        suspect = incident.target
        # A vote among runtimes would not do: some share their faults.
        in_doubt = not (incident.crashed or incident.against_stored or is_confirmed)
        in_doubt = in_doubt and EVALUATOR.runtime not in (suspect.runtime, trusted.runtime)
        opinion = trust.evaluator_agrees_with(incident, self._budget) if in_doubt else "reference"
        if opinion == "target":
            self._blame_reference(incident, "")
            suspect, trusted = trusted, suspect
        probes = self._probes(incident, suspect, trusted)
        places, finished = self._search(probes)
        if opinion == "target":
            self._blame_reference(incident, f" on {in_words(probes, places)}")
        elif finished:
            with suppress(OutOfTimeError):
                self._diagnosis.cause, self._diagnosis.message = classify(probes, places)
                if opinion is None:
                    probes = self._ask_evaluator_about(probes, places)
        self._conclude(probes, places)

    def _probes(self, incident: Incident, suspect: Target, trusted: Target) -> Probes:
        scratch = self._stack.enter_context(stage_unwritten(incident.plan.model))
        original = incident.plan.original and self._stack.enter_context(stage_unwritten(incident.plan.original))
        return Probes(incident, suspect, trusted, self._budget, (scratch, original or scratch))

    def _conclude(self, probes: Probes, places: Sequence[int]) -> None:
        fresh = self._budget.without_children()
        if not self._reproducers:
            trim_cache()
        with suppress(OutOfTimeError, OSError):
            parent = self._reproducers or cache_folder("reproducers")
            write_reproducer(self._diagnosis, probes, places, parent, self._budget, fresh)
        with suppress(OutOfTimeError):
            self._diagnosis.errors_by_node.extend(probes.errors_by_node())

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
        diagnosis, graph = self._diagnosis, probes.graph
        diagnosis.witness, diagnosis.probes, diagnosis.complete = str(probes.trusted), probes.count, finished
        diagnosis.nodes = [graph.name(place) for place in search.best]
        diagnosis.details = [graph.describe(place) for place in search.best[:50]]
        first = graph.layer(search.best[0])
        diagnosis.module, diagnosis.source = (first.module, first.source) if finished else (None, None)
        if not self.reference_at_fault:
            diagnosis.message = f"The time ran out; the fault is within {in_words(probes, search.best)}."
        return search.best, finished

    def _ask_evaluator_about(self, probes: Probes, places: list[int]) -> Probes:
        sides = evaluator_sides_with_suspect(probes, places)
        if sides is None:
            self._diagnosis.message += " ONNX's evaluator cannot run that, so the reference is unconfirmed."
        if not sides:
            return probes
        self._blame_reference(probes.incident, f" on {in_words(probes, places)}")
        self._diagnosis.witness = str(probes.suspect)
        return probes.with_roles_swapped()

    def _blame_reference(self, incident: Incident, where: str) -> None:
        self.reference_at_fault = True
        self._diagnosis.cause = "reference"
        self._diagnosis.message = (
            f"The reference {incident.plan.reference} is what is wrong{where}: ONNX's evaluator agrees with "
            f"{incident.target}. Use --reference onnx:cpu, or stored outputs."
        )
