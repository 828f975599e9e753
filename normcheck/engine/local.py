"""Whole jobs on this machine, with no server: `verify`, and what `normcheck run` calls."""

import os
import tempfile
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from onnx import numpy_helper

from normcheck.engine.run import run_targets
from normcheck.errors import InputError
from normcheck.plan import Plan, make_plan
from normcheck.plan.request import JobRequest, Source, make_request
from normcheck.sandbox.forks import ForkServers
from normcheck.sandbox.host import is_installed, require_installed
from normcheck.sandbox.local import LocalTransport
from normcheck.sandbox.supervision import Supervision
from normcheck.schema.results import Job, Run, verdict_of
from normcheck.schema.spec import Options
from normcheck.schema.targets import Target

TensorSource: TypeAlias = Source | Mapping[str, ArrayLike]


def verify(
    model: Source,
    targets: str | Sequence[str],
    *,
    config: Source | None = None,
    inputs: TensorSource | Sequence[TensorSource] = (),
    expected: TensorSource | Sequence[TensorSource] = (),
    reference_model: Source | Sequence[Source] | None = None,
    base_model: Source | None = None,
    base_config: Source | None = None,
    base_target: str | None = None,
    custom_ops: Mapping[str, Source] | None = None,
    options: Options | None = None,
) -> Job:
    """Check a model on each target, and return the job that `normcheck run --json` would write.

    `inputs` and `expected` take paths, as their flags do, or arrays by name, with one mapping for each
    set. `reference_model` may be a list of originals, nearest first, of which the last is the truth.
    With `base_model` or `base_target`, each run is also a paired comparison of answers and latency.
    Bad input raises `InputError`. Whatever a runtime does is an outcome, never an exception.
    """
    with tempfile.TemporaryDirectory(prefix="normcheck-") as scratch:
        request = make_request(
            model,
            [targets] if isinstance(targets, str) else targets,
            options or Options(),
            config=config,
            custom_ops=custom_ops,
            reference_model=reference_model,
            base_model=base_model,
            base_config=base_config,
            base_target=base_target,
            inputs=_as_paths(inputs, Path(scratch, "inputs")),
            expected=_as_paths(expected, Path(scratch, "expected")),
        )
        return run_jobs([plan_here(request)])[0]


def plan_here(request: JobRequest) -> Plan:
    """A job's plan for this machine, with its reference chosen. All that needs no runtime is refused here."""
    spec = request.spec
    for op in spec.custom_ops:
        if op.file is None:
            raise InputError(f"only workers have installed libraries. Here, write --custom-op {op.name}=FILE.")
    if spec.baseline:
        raise InputError("only the service knows baselines. Use `submit`, or name the base's file: --base-model.")
    plan = make_plan(spec, request.locate)
    reference = plan.choose_reference(is_installed)
    targets = [*spec.targets, *(plan.base.spec.targets if plan.base else [])]
    require_installed([*map(Target.parse, targets), *([reference] if reference else [])])
    return replace(plan, reference=reference)


def run_jobs(
    plans: Sequence[Plan], progress: Callable[[str], None] = lambda step: None, reproducers: Path | None = None
) -> list[Job]:
    """Run each plan on all its targets. `progress` is told each step as it begins."""
    with ForkServers() as forks:
        supervision = Supervision(LocalTransport(forks), progress=progress)
        return [_run_job(plan, supervision, reproducers) for plan in plans]


def _run_job(plan: Plan, supervision: Supervision, reproducers: Path | None) -> Job:
    spec, runs = plan.spec, []
    created_at = started_at = datetime.now(UTC)
    results = run_targets(plan, [Target.parse(text) for text in spec.targets], supervision, reproducers)
    for result, target in zip(results, spec.targets, strict=True):
        times = {"started_at": started_at, "finished_at": (started_at := datetime.now(UTC))}
        runs.append(Run(**dict(result), **times, id=uuid.uuid4().hex, target=target, state="finished"))
    return Job(
        id=uuid.uuid4().hex,
        state="finished",
        verdict=verdict_of(run.outcome for run in runs),
        name=spec.model_name,
        branch=spec.branch,
        commit=spec.commit,
        labels=spec.labels,
        reference=str(plan.reference) if plan.reference else None,
        created_at=created_at,
        finished_at=datetime.now(UTC),
        spec=spec,
        runs=runs,
    )


def _as_paths(sources: TensorSource | Sequence[TensorSource], stem: Path) -> list[Source]:
    paths: list[Source] = []
    for number, source in enumerate([sources] if isinstance(sources, str | os.PathLike | Mapping) else sources):
        if isinstance(source, str | os.PathLike):
            paths.append(source)
        elif isinstance(source, Mapping):
            for place, (name, value) in enumerate(source.items()):
                paths.append(f"{name}={_saved(value, stem.with_name(f'{stem.name}_{number}_{place}'))}")
        else:
            raise InputError(f"{stem.name} takes paths, or arrays by name such as {{'x': array}}.")
    return paths


def _saved(value: Any, stem: Path) -> Path:
    """Write an array as `.npy`. A list of maps, or of arrays that differ in shape, is one of ONNX's sequences."""
    items = value if isinstance(value, list) else []
    are_maps = items and all(isinstance(item, Mapping) for item in items)
    if are_maps or (all(isinstance(item, np.ndarray) for item in items) and len({item.shape for item in items}) > 1):
        items = [{key: np.asarray(x) for key, x in item.items()} for item in items] if are_maps else items
        stem.with_suffix(".pb").write_bytes(numpy_helper.from_list(items).SerializeToString())
        return stem.with_suffix(".pb")
    array = np.asarray(value)
    np.save(stem.with_suffix(".npy"), array.astype(str) if array.dtype == object else array)
    return stem.with_suffix(".npy")
