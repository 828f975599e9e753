"""Measuring the rounding floors that set the default rule's limits.

A floor is the largest movement in several trials. One trial is nearly always enough to pass a right answer, so the
others are made only for outputs that have failed.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace

from normcheck.errors import quoted
from normcheck.expect.movement import JUMP_PROBES, Movement
from normcheck.expect.rounded import RoundedModel, UnmeasurableError, by_simulation, can_be_rounded, open_rounded
from normcheck.formats.narrowing import NARROW_TYPES
from normcheck.formats.onnx.simulation import Trial
from normcheck.plan import Plan
from normcheck.plan.samples import Sample
from normcheck.records.expectation import Expectation, Expected
from normcheck.records.floor import Floor
from normcheck.sandbox.supervision import RuntimeRaisedError, Supervision
from normcheck.schema.targets import Target, coarsest
from normcheck.signature import Array
from normcheck.tensors import text
from normcheck.tensors.norms import in_order

ALL_PATTERNS = 8
_GENTLE_TRIALS = (Trial(size=1 / 4), Trial(size=1 / 16), Trial(size=1 / 64))
_QUANTISED_TYPES = ("int8", "uint8", "int16", "uint16")


def with_floors(expectation: Expectation, plan: Plan, supervision: Supervision, not_on: Target | None) -> Expectation:
    """The expectation with each sample's floors, and with a warning for the float outputs that can have none."""
    first = expectation.samples[0].outputs
    names = [name for name in expectation.outputs if name in first and expectation.has_default_rule(name)]
    floats = [name for name in names if first[name].dtype.kind == "f"]
    names = [name for name in names if name in floats or first[name].dtype.name in _QUANTISED_TYPES]
    if not (names and set(expectation.checks) - {"signature"} and can_be_rounded(plan.reference_model)):
        return expectation
    samples, supervision = list(expectation.samples), supervision.doing("measuring the floors")
    try:
        if any(file.suffix in text.SUFFIXES for file in plan.spec.expected):
            raise UnmeasurableError("expected outputs in text may have been rounded to fewer digits")
        for simulation, group in by_simulation(expectation, names).items():
            with open_rounded(plan, simulation, supervision, not_on) as model:
                for place, sample in enumerate(plan.samples):
                    if (expected := samples[place]).outputs:
                        floors = measure_floors(model, sample, expected, group, expectation)
                        samples[place] = replace(expected, floors=expected.floors | floors)
    except UnmeasurableError as error:
        return replace(expectation, rule_warnings=_no_floor(floats, str(error)))
    lacking = [name for name in floats if name not in samples[0].floors and first[name].size]
    lacking = [name for name in lacking if name not in expectation.random]
    too_wide = any(expectation.outputs[name].dtype == "float64" for name in lacking)
    reason = "it is float64" if too_wide else "rounding changes its shape, or leaves nothing finite"
    return replace(expectation, samples=samples, rule_warnings=_no_floor(lacking, reason))


def _no_floor(outputs: list[str], reason: str) -> list[str]:
    return [f"No rounding floor for {quoted(outputs)}, so the simple default rule holds: {reason}."] if outputs else []


def measure_floors(
    model: RoundedModel,
    sample: Sample,
    expected: Expected,
    names: Collection[str],
    expectation: Expectation,
    *,
    thorough: bool = False,
) -> dict[str, Floor]:
    """The floor of each of these outputs that has one, from the cache if it is there."""
    patterns = ALL_PATTERNS if thorough else 1
    entry = model.cache_entry(f"floors of {sorted(names)} in {patterns} patterns", sample.inputs)
    if (found := entry.read_json()) is None:
        try:
            floors = _measure(model, sample, expected, names, expectation, [Trial(n) for n in range(patterns)])
        except RuntimeRaisedError:
            if not (sample.derived and model.is_open):
                raise
            floors = {}
        found = entry.write_json({name: asdict(floor) for name, floor in floors.items()})
    return {name: Floor(**fields) for name, fields in found.items()}


def _measure(
    model: RoundedModel,
    sample: Sample,
    expected: Expected,
    names: Collection[str],
    expectation: Expectation,
    trials: Sequence[Trial],
) -> dict[str, Floor]:
    if model.is_on_reference and not expected.stored:
        exact = {name: in_order(expected.outputs[name], expectation.unordered.get(name)) for name in names}
    else:
        exact = model.run(sample.inputs, Trial(size=0))
    if noisy := expectation.random.intersection(names):
        # Noise would count as rounding, and widen the limit. It may be switched off, as in a voice at a scale of 0.
        one, other = (model.run(sample.inputs, Trial(size=0)) for _ in range(2))
        names = [name for name in names if name not in noisy or one[name].tobytes() == other[name].tobytes()]
    movements = {}
    for name in (name for name in names if _can_have_floor(exact[name], model, name)):
        own = NARROW_TYPES.get(expectation.outputs[name].dtype or exact[name].dtype.name, "f32")
        movements[name] = Movement(exact[name], model.upstream[name], coarsest(own, model.simulation.tensors))
    probes = JUMP_PROBES if any(movement.needs_probes for movement in movements.values()) else ()
    for trial in (*trials, *probes):
        _add_trial(model, sample, trial, movements, exact)
    # Errors of the full size may tip a length, such as a spoken sound's. Smaller ones give a stricter floor.
    for trial in _GENTLE_TRIALS:
        lacking = {name: movement for name, movement in movements.items() if movement.takes_gentler_trial}
        _add_trial(model, sample, trial, lacking, exact)
    return {name: floor for name, movement in movements.items() if (floor := movement.floor())}


def _add_trial(
    model: RoundedModel, sample: Sample, trial: Trial, movements: Mapping[str, Movement], exact: Mapping[str, Array]
) -> None:
    """Make a trial for these outputs. It takes two calls only if quantisers lie upstream of some but not all."""
    for narrow_size in {movement.narrow_size for movement in movements.values()}:
        outputs = model.run(sample.inputs, replace(trial, narrow_size=narrow_size))
        for name, movement in movements.items():
            if movement.narrow_size == narrow_size:
                movement.add(trial, outputs[name], exact[name])


def _can_have_floor(exact: Array, model: RoundedModel, name: str) -> bool:
    return exact.dtype.name in ("float16", "float32") or model.upstream[name].counts_steps
