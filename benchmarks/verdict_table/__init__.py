"""The verdict table: trained models on every target, with and without faults, judged by normcheck and by Polygraphy.

normcheck gets no flags but those that turn timing and the diagnosis off, and on a software device
--allow-software and --allow-fallback.
It needs polygraphy==0.53.6, and the models of `trained`.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx
from filelock import FileLock, Timeout
from trained import MODELS, PRECISIONS, Trained

from normcheck import InputError, Options, verify
from verdict_table.cases import SIMULATOR, Case, cases_of, open_targets, real_faults, targets_for
from verdict_table.direct import survey
from verdict_table.planting import planted
from verdict_table.report import LEFT_OUT, Row, markdown, meets_goal, score

_KEY = ("model", "precision", "trial", "target")


@dataclass(frozen=True)
class Selection:
    """Which runs to make. An empty list stands for all."""

    # Names of models, or of halves.
    models: list[str]
    precisions: list[str]
    targets: list[str]
    faults: Path | None = None
    seed: int = 0
    everywhere: bool = False

    def files(self) -> Iterator[tuple[Trained, str]]:
        for model in MODELS.values():
            if not self.models or {model.name, model.half} & set(self.models):
                yield from ((model, precision) for precision in self.precisions or PRECISIONS)

    def targets_among(self, present: Iterable[str]) -> list[str]:
        return self.targets or [target for target in present if not target.startswith(("browser:", SIMULATOR))]


def table(selection: Selection, results: Path) -> bool:
    """Make the runs that `results` lacks, and print all that it holds. Processes that share the file share the work."""
    software = open_targets()
    targets = selection.targets_among(software)
    batches: dict[str, Callable[[], Iterable[Case]]] = {
        f"{model.name}.{precision}": partial(cases_of, model, precision, targets, selection.seed, selection.everywhere)
        for model, precision in selection.files()
    }
    if selection.faults:
        batches["faults"] = lambda: (case for case in real_faults(selection.faults) if case.target in targets)
    for name, cases in batches.items():
        with suppress(Timeout), FileLock(results.with_suffix(".locks") / name, blocking=False):
            done = {tuple(row[key] for key in _KEY) for row in _read(results)}
            for case in cases():
                if tuple(getattr(case, key) for key in _KEY) not in done:
                    _append(results, _run(case, software.get(case.target.partition(",")[0], False)))
    print(*markdown(_read(results)), sep="\n")
    return meets_goal(_read(results))


def print_survey(selection: Selection) -> bool:
    """The evidence for the labels: each target's answer against plain ONNX Runtime's at f32."""
    targets = selection.targets_among(open_targets())
    for model, precision in selection.files():
        for target in targets_for(precision, targets) if model.file(precision) else ():
            seen = survey(model, precision, target)
            facts = seen.get("refusal", "")[:100] or "  ".join(f"{key} {value:.2g}" for key, value in seen.items())
            print(f"{model.name:18} {precision:4} {target:33} {facts}", flush=True)
    return True


def _run(case: Case, software: bool) -> Row:
    from verdict_table.rival import polygraphy_outcome  # the other parts of the benchmark do without Polygraphy

    row = {key: getattr(case, key) for key in ("half", *_KEY, "wrong")}
    if case.too_slow:
        return row | {"outcome": LEFT_OUT}
    with tempfile.TemporaryDirectory() as scratch:
        path = case.path
        if case.site:
            path = Path(scratch, path.name)
            onnx.save(planted(case.path, case.trial, case.site), path)
        started = time.monotonic()
        row |= _verdict(case, path, software)
        row["seconds"] = round(time.monotonic() - started, 1)
        rival = polygraphy_outcome(path, case.target, case.original or path, case.inputs)
    row["polygraphy"], row["polygraphy_message"] = rival
    print(f"{score(row):11} {row['outcome']:12} {row['seconds']:5} s ", *(row[key] for key in _KEY), file=sys.stderr)
    return row


def _verdict(case: Case, path: Path, software: bool) -> Row:
    options = Options(time=0, diagnose=False, allow_software=software, allow_arithmetic_fallback=software)
    try:
        [run] = verify(path, case.target, reference_model=case.original, inputs=case.inputs, options=options).runs
    except InputError as error:
        return {"outcome": "bad input", "message": str(error)}
    norms, outputs = run.worst_norms(), [output for check in run.checks for output in check.outputs]
    worst = max(outputs, key=lambda output: output.floors or 0, default=None)
    limit = worst.limits if worst else None
    return {
        "outcome": run.outcome,
        "floors": norms.floors,
        "limit": limit,
        "l2_rel": norms.l2_rel,
        "message": run.message,
    }


def _read(results: Path) -> list[Row]:
    return [json.loads(line) for line in results.read_text().splitlines()] if results.exists() else []


def _append(results: Path, row: Row) -> None:
    with results.open("a") as file:
        file.write(json.dumps(row) + "\n")
