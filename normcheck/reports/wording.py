"""What is said about a run, as plain text: the same on a terminal, in JUnit, in Markdown and in an assertion."""

import math
import re
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

from normcheck.errors import EXCEPTION_LINE, quoted
from normcheck.reports.generation import generation_notes, text_lines
from normcheck.reports.metrics import dataset_notes, layer_lines, metric_details, metric_figures, most_telling
from normcheck.schema.results import (
    Comparison,
    Diagnosis,
    Element,
    Generation,
    Job,
    Latency,
    OutputResult,
    Run,
    RunResult,
    StepError,
    TensorPair,
    Verdict,
    verdict_of,
)
from normcheck.schema.worst import wrong_outputs

WORST_FIRST: tuple[Verdict, ...] = ("fail", "inconclusive", "measured", "pass")
# Each outcome and each state without one, worst first. A wrong answer matters more than a late one.
SEVERITY = (
    *("mismatch", "crash", "timeout", "fallback", "unsupported", "slower"),
    *("unavailable", "error", "inconclusive", "cancelled", "running", "queued"),
    *("measured", "pass"),
)
_LOG_LINES = 6
_SLOWEST_NODES = 10
_MOST_NAMED = 5
_MOST_OUTPUTS = 8


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: list[list[str]]


def printable(text: str) -> str:
    """Replace the characters that cannot be printed.

    A tensor's name or a runtime's log must not be able to steer a terminal, add a line or break XML.
    """
    unfit = r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]"
    return re.sub(unfit, lambda found: ascii(found[0])[1:-1], text)


def standing(run: Run) -> Verdict:
    return verdict_of([run.outcome])


def is_good(run: Run) -> bool:
    return run.outcome in ("pass", "measured")


def worst_first(jobs: Iterable[Job]) -> list[tuple[Job, Run]]:
    def rank(pair: tuple[Job, Run]) -> tuple[int, float, float]:
        run = pair[1]
        drop = max((metric.drop or 0 for metric in run.metrics if metric.passed is False), default=0)
        size = run.worst_norms().l2_rel if run.outcome == "mismatch" else run.comparison and run.comparison.ratio
        if run.broken_outputs:
            size = math.inf
        return SEVERITY.index(run.outcome or run.state), -drop, -(size or 0)

    return sorted(((job, run) for job in jobs for run in job.runs), key=rank)


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def element(value: Element) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def figures(run: Run) -> dict[str, str]:
    """A run's row, by heading."""
    norms, latency, paired = run.worst_norms(), run.latency or Latency(), run.comparison
    return {
        "target": run.target,
        "outcome": (run.outcome or run.state) + (" (suspect)" if run.suspect else ""),
        "l1": "-" if norms.l1 is None else f"{norms.l1:.2g}",
        "linf": "NaN" if run.fails_on_nan else "-" if norms.linf is None else f"{norms.linf:.2g}",
        "floors": figure(norms.floors),
        "over base": f"{paired.ratio:.3f} ({paired.low:.3f} to {paired.high:.3f})" if paired else "-",
        "p50 ms": figure(latency.p50_ms),
        "p90 ms": figure(latency.p90_ms),
        "p99 ms": figure(latency.p99_ms),
        "load ms": figure(latency.load_ms),
        "prepare ms": figure(latency.prepare_ms),
        "first ms": figure(latency.first_ms),
        "MiB": figure(latency.peak_memory_mb),
    }


def metric_table(runs: Iterable[Run]) -> Table:
    """A row for each metric of each run."""
    rows = [{"target": run.target} | metric_figures(metric) for run in runs for metric in run.metrics]
    return Table("metrics", list(rows[0]) if rows else [], [list(row.values()) for row in rows])


def generation_figures(generation: Generation) -> dict[str, str]:
    """A generation's row, by heading."""
    divergence, times = generation.divergence, generation.token_ms
    # The first and the last eighth of the steps, since a single step's time is noisy.
    part = -(-len(times) // 8)
    return {
        "first token ms": figure(generation.first_token_ms),
        "tokens/s": figure(generation.tokens_per_s),
        "ms/token, start to end": f"{figure(median(times[:part]))} to {figure(median(times[-part:]))}"
        if times
        else "-",
        "KL": f"{divergence.kl:.2g}" if divergence else "-",
        "largest KL": f"{divergence.max_kl:.2g}" if divergence else "-",
        "same top token": f"{divergence.agreement:.1%}" if divergence else "-",
    }


def generation_table(runs: Iterable[Run]) -> Table:
    """A row for each run of a language model."""
    rows = [{"target": run.target} | generation_figures(run.generation) for run in runs if run.generation]
    return Table("generation", list(rows[0]) if rows else [], [list(row.values()) for row in rows])


def reason(run: Run) -> str:
    return run.message or (run.outcome if run.outcome else f"The run is still {run.state}.")


def job_notes(job: Job) -> list[str]:
    _, *originals = names = job.spec.chain_names()
    lines = [f"reference model: {originals[-1]}"] if originals else []
    if len(originals) > 1:
        lines.append(f"chain: {' -> '.join(reversed(names))}")
    if job.spec.baseline:
        found = job.spec.base and job.spec.base.job
        lines.append(f"baseline {job.spec.baseline}: {f'job {found}' if found else 'not found'}")
    if job.pruned_at:
        lines.append("Retention has left only this job's summary.")
    return lines + generation_notes(job) + dataset_notes(job)


def input_notes(job: Job) -> list[str]:
    """The shapes that were chosen, and what became of random operators. All runs of a job have the same."""
    run = max(job.runs, key=lambda run: len(run.input_sets), default=RunResult())
    lines: list[str] = []
    seen = []
    for one in run.input_sets:
        if not lines and one.generated:
            chosen = {name: shape for name, shape in one.shapes.items() if name in one.generated}
            lines.append(f"generated inputs: {_shapes(chosen)}")
        elif one.label not in ("scaled", "shifted", "redrawn") and not one.label.isdecimal():
            lines.append(f"also tried, {one.label}" + ("" if one.shapes in seen else f": {_shapes(one.shapes)}"))
        seen.append(one.shapes)
    if run.random_operators:
        noise = "fed the same noise on both sides" if run.fixed_noise else "whose noise differs between runs"
        more = len(run.random_operators) - _MOST_NAMED
        named = ", ".join(run.random_operators[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
        lines.append(f"random operators, {noise}: {named}")
    return lines


def _shapes(shapes: dict[str, list[int]]) -> str:
    """Inputs with their shapes. Of many with one shape, such as a decoder's caches, only the first is named."""
    parts = {}
    for name, shape in shapes.items():
        alike = [other for other, its in shapes.items() if its == shape]
        names = f"{alike[0]} and {len(alike) - 1} more" if len(alike) > _MOST_NAMED else name
        parts[names] = "x".join(map(str, shape)) or "scalar"
    return ", ".join(f"{names}={shape}" for names, shape in parts.items())


def texts(run: Run) -> list[str]:
    return text_lines(run.generation, is_good=is_good(run)) if run.generation else []


def details(run: Run) -> list[str]:
    lines = [] if is_good(run) else [reason(run)]
    if run.suspect:
        lines.append("suspect: its device has since failed a canary. Run it again before you trust it.")
    lines += _on_the_data_set(run)
    lines += [*_wrong_outputs(run), *texts(run)]
    if run.comparison:
        lines += [_sides(run.comparison), *_answers(run)]
    if diagnosis := run.diagnosis:
        lines.append(
            f"cause: {diagnosis.cause}" + ("" if diagnosis.message == run.message else f". {diagnosis.message}")
        )
        for node in diagnosis.details[:3] if diagnosis.complete else ():
            if node.attributes:
                lines.append(f"  {node.name}: {', '.join(f'{key}={value}' for key, value in node.attributes.items())}")
        lines += [f"{heading}: {text}" for heading, text in whereabouts(diagnosis).items()]
        lines += [*_steps(diagnosis), *layer_lines(run, diagnosis)]
        if diagnosis.reproducer:
            lines += [f"reproducer: {diagnosis.reproducer}", f"  in it, run: {diagnosis.command}"]
    lines += [f"warning: {warning}" for warning in run.warnings]
    if run.outcome not in ("pass", "measured", "mismatch", "inconclusive", "slower"):
        printed = [line for line in run.log.splitlines() if not line.startswith(EXCEPTION_LINE)]
        lines += [f"log: {line}" for line in printed[-_LOG_LINES:]]
    return lines


def _on_the_data_set(run: Run) -> list[str]:
    """Give what a table of the metrics leaves out, and then the device check, which is a question of its own."""
    said = "" if is_good(run) else reason(run)
    open_questions = (metric.message for metric in run.metrics if not metric.passed and metric.reference is not None)
    lines = [message for message in dict.fromkeys(open_questions) if message not in said]
    if metric := most_telling(run.metrics):
        lines += metric_details(metric)
    if check := run.device_check:
        lines.append(f"device check: {check.outcome}" + ("" if check.message in said else f". {check.message}"))
    return lines


def whereabouts(diagnosis: Diagnosis) -> dict[str, str]:
    """What a diagnosis knows of the fault's place, by heading."""
    tensor = diagnosis.tensor and _tensor(diagnosis.tensor)
    known = {"step": diagnosis.step, "tensor": tensor, "module": diagnosis.module, "source": diagnosis.source}
    return {heading: text for heading, text in known.items() if text}


def _tensor(pair: TensorPair) -> str:
    how = pair.problem or (f"l2_rel {figure(pair.l2_rel)}" if pair.l2_rel is not None else "")
    found = f"{pair.name!r} differs from {pair.counterpart!r} of {pair.against}, paired by {pair.paired_by}"
    return f"{found}: {how}" if how else found


def step_standing(diagnosis: Diagnosis, step: StepError) -> str:
    """One step's part in a failure, in a word or two."""
    if step is diagnosis.steps[0] and step.name != diagnosis.step:
        return "the truth"
    return "at fault" if step.name == diagnosis.step else {True: "right", False: "wrong", None: "unknown"}[step.passed]


def _steps(diagnosis: Diagnosis) -> list[str]:
    lines = ["steps, with each one's error against the original:"] if diagnosis.steps else []
    for step in diagnosis.steps:
        norms = {"l2_rel": step.l2_rel, "linf": step.linf, "adds l2_rel": step.added_l2_rel}
        said = [step_standing(diagnosis, step), *(f"{norm} {figure(x)}" for norm, x in norms.items() if x is not None)]
        place = f" on {step.ran_on}" if step.ran_on not in (None, step.name) else ""
        lines.append(f"  {step.name}{place}: {', '.join(said)}" + (f"; {step.problem}" if step.problem else ""))
    return lines


def tables(run: Run) -> list[Table]:
    return [table for table in (_sweep(run), _profile(run)) if table.rows]


def _wrong_outputs(run: Run) -> list[str]:
    lines = []
    failed = [check for check in run.checks if check.passed is False]
    wrong = wrong_outputs(failed)
    for _, output in wrong[:_MOST_OUTPUTS]:
        if len(wrong) > 1 or run.outcome != "mismatch":
            lines.append(f"{output.name!r} {output.message}")
        if worst := output.worst:
            got, expected = element(worst.got), element(worst.expected)
            lines.append(f"worst element: {output.name}{worst.index} is {got}, expected {expected}")
    if rest := wrong[_MOST_OUTPUTS:]:
        lines.append(f"also wrong: {quoted(output.name for _, output in rest)}")
    if len(failed) > 1:
        lines.append(f"failed checks: {', '.join(check.name for check in failed)}")
    return lines


def _sides(paired: Comparison) -> str:
    base = " ".join(filter(None, (paired.base_model, "on", paired.base_target, paired.base_runtime_version)))
    if not paired.ratios:
        return f"not paired: the base, {base}, is the same model"
    times = f"{figure(paired.candidate_p50_ms)} ms against {figure(paired.base_p50_ms)} ms"
    if first := paired.first_token:
        times += f" a token, and {figure(first.candidate_ms)} against {figure(first.base_ms)} to the first,"
    return (
        f"paired: {times} for {base} "
        f"({len(paired.ratios)} pairs, {paired.confidence:.0%} confidence, limit {1 + paired.margin:g})"
    )


def moved(output: OutputResult) -> str:
    """How far an output lies from the base's."""
    norms = {"linf": output.linf, "l2_rel": output.l2_rel, "cosine": output.cosine}
    norms |= {"top-1 agreement": output.top1_agreement, "floors": output.floors}
    known = ", ".join(f"{norm} {figure(value)}" for norm, value in norms.items() if value is not None)
    return known or output.message or "equal"


def _answers(run: Run) -> list[str]:
    change = run.comparison and run.comparison.answers
    if not change:
        return []
    lines = [change.message] if is_good(run) else []
    return lines + [f"{output.name!r} against the base: {moved(output)}" for output in change.outputs[:_MOST_OUTPUTS]]


def _sweep(run: Run) -> Table:
    rows = [
        [
            " ".join(f"{name}={'x'.join(map(str, shape))}" for name, shape in point.shapes.items()),
            point.outcome,
            point.reference or "-",
            *map(figure, (point.p50_ms, point.p90_ms, point.p99_ms, point.items_per_second, point.peak_memory_mb)),
            "" if point.outcome in ("pass", "measured") else point.message or "",
        ]
        for point in run.sweep
    ]
    return Table("sweep", ("shapes", "outcome", "against", "p50 ms", "p90 ms", "p99 ms", "items/s", "MiB", ""), rows)


def _profile(run: Run) -> Table:
    shown = run.profile[:_SLOWEST_NODES]
    rows = [[node.node, node.operator, figure(node.ms), f"{node.share:.1%}"] for node in shown]
    more = f"; the job's JSON lists {len(run.profile)}" if len(run.profile) > len(shown) else ""
    return Table(f"slowest nodes{more}", ("node", "operator", "ms", "share"), rows)
