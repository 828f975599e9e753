"""`verify`: a whole job on this machine, with no server."""

import os
import tempfile
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from normcheck.engine import open_engine
from normcheck.errors import InputError
from normcheck.plan import Plan, make_plan
from normcheck.plan.request import JobRequest, Source, make_request
from normcheck.sandbox.forks import Forks
from normcheck.sandbox.installed import is_installed, require_installed
from normcheck.sandbox.process import ReusedChildren, Supervision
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
    reference_model: Source | None = None,
    base_model: Source | None = None,
    base_config: Source | None = None,
    base_target: str | None = None,
    custom_ops: Mapping[str, Source] | None = None,
    options: Options | None = None,
) -> Job:
    """Check a model on each target, and return the job that `normcheck run --json` would write.

    `inputs` and `expected` take paths, as their flags do, or arrays by name, with one mapping for each
    set. With `base_model` or `base_target`, each run is also a paired comparison of latency.
    Bad input raises `InputError`. Whatever a runtime does is an outcome, never an exception.
    """
    with tempfile.TemporaryDirectory(prefix="normcheck-") as scratch:
        job = make_request(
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
        return prepare(job).run()


class PreparedJob(NamedTuple):
    plan: Plan
    reference: Target | None

    def run(
        self,
        progress: Callable[[str], None] = lambda step: None,
        reuse: ReusedChildren | None = None,
        reproducers: Path | None = None,
        forks: Forks | None = None,
    ) -> Job:
        spec, created_at = self.plan.spec, datetime.now(UTC)
        runs = []
        with open_engine(
            self.plan, self.reference, Supervision(progress=progress, reuse=reuse, forks=forks), reproducers
        ) as engine:
            for target in spec.targets:
                started_at = datetime.now(UTC)
                result = engine.run(Target.parse(target))
                times = {"started_at": started_at, "finished_at": datetime.now(UTC)}
                runs.append(Run(**dict(result), **times, id=uuid.uuid4().hex, target=target, state="finished"))
        return Job(
            id=uuid.uuid4().hex,
            state="finished",
            verdict=verdict_of(run.outcome for run in runs),
            name=spec.model_name,
            branch=spec.branch,
            commit=spec.commit,
            labels=spec.labels,
            reference=str(self.reference) if self.reference else None,
            created_at=created_at,
            finished_at=datetime.now(UTC),
            spec=spec,
            runs=runs,
        )


def prepare(job: JobRequest) -> PreparedJob:
    """Everything that can be refused before a runtime starts."""
    for op in job.spec.custom_ops:
        if op.file is None:
            raise InputError(f"only workers have installed libraries. Here, write --custom-op {op.name}=FILE.")
    if job.spec.baseline:
        raise InputError("only the service knows baselines. Use `submit`, or name the base's file: --base-model.")
    plan = make_plan(job.spec, job.locate)
    reference = plan.choose_reference(is_installed)
    targets = [*job.spec.targets, *(plan.base_plan.spec.targets if plan.base_plan else [])]
    require_installed([*map(Target.parse, targets), *([reference] if reference else [])])
    return PreparedJob(plan, reference)


def _as_paths(sources: TensorSource | Sequence[TensorSource], stem: Path) -> list[Source]:
    paths: list[Source] = []
    for number, source in enumerate([sources] if isinstance(sources, str | os.PathLike | Mapping) else sources):
        if isinstance(source, str | os.PathLike):
            paths.append(source)
        elif isinstance(source, Mapping):
            for place, (name, value) in enumerate(source.items()):
                path = stem.with_name(f"{stem.name}_{number}_{place}.npy")
                array = np.asarray(value)
                np.save(path, array.astype(str) if array.dtype == object else array)
                paths.append(f"{name}={path}")
        else:
            raise InputError(f"{stem.name} takes paths, or arrays by name such as {{'x': array}}.")
    return paths
