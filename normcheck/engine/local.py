"""Whole jobs on this machine, with no server: `verify`, and what `normcheck run` calls."""

import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TypeAlias

from normcheck.engine.objects import request_with
from normcheck.engine.planning import plan_within_limits
from normcheck.engine.run import run_targets
from normcheck.errors import InputError
from normcheck.judge.checks import unreached
from normcheck.metrics import choose_metrics
from normcheck.plan import Plan
from normcheck.plan.request import JobRequest, Source, make_request
from normcheck.runtimes import IN_PROCESS
from normcheck.sandbox.forks import ForkServers
from normcheck.sandbox.host import is_installed, require_installed
from normcheck.sandbox.local import LocalTransport
from normcheck.sandbox.meter import Meter, OverLimitError, in_users_program
from normcheck.sandbox.supervision import Supervision
from normcheck.sandbox.thread import ThreadTransport
from normcheck.schema.options import Options
from normcheck.schema.results import Job, Run, RunResult, verdict_of
from normcheck.schema.targets import Target

# A model's file or, as the last original, a PyTorch module or function, or an ExportedProgram.
Original: TypeAlias = Source | object


def verify(
    model: Source,
    targets: str | Sequence[str],
    *,
    config: Source | None = None,
    inputs: object = (),
    expected: object = (),
    reference_model: Original | Sequence[Original] | None = None,
    dataset: Source | None = None,
    classes: Source | None = None,
    preprocessor: Source | None = None,
    tokenizer: Source | None = None,
    prompts: Source | None = None,
    base_model: Source | None = None,
    base_config: Source | None = None,
    base_target: str | None = None,
    custom_ops: Mapping[str, Source] | None = None,
    options: Options | None = None,
) -> Job:
    """Check a model on each target, and return the job that `normcheck run --json` would write.

    `inputs` and `expected` take paths, as their flags do, or a set of tensors, or a list of sets. A set is a
    tensor, a tuple as for `torch.onnx.export`, or a mapping by name. `reference_model` may be a list of originals,
    nearest first, of which the last is the truth. That one may be a PyTorch module or function, which is run eagerly
    in this process, in eval mode, and left as it was.
    With a `dataset`, the metrics of `options` judge the model.
    With `options.generate`, the model is a language model, and `prompts` may name a file of them.
    With `base_model` or `base_target`, each run is also a paired comparison of answers and latency.
    Bad input raises `InputError`. Whatever a runtime does is an outcome, never an exception.
    """
    options = options or Options()
    if isinstance(prompts, list | tuple):
        raise InputError("prompts names a file. Give texts as Options(prompt=[...]).")
    request = partial(
        make_request,
        model,
        [targets] if isinstance(targets, str) else targets,
        options,
        config=config,
        custom_ops=custom_ops,
        dataset=dataset,
        classes=classes,
        preprocessor=preprocessor,
        tokenizer=tokenizer,
        prompts=prompts,
        base_model=base_model,
        base_config=base_config,
        base_target=base_target,
        fetched={},  # the request is made more than once, since the model's names are needed for its tensors
    )
    with (
        in_users_program(),
        tempfile.TemporaryDirectory(prefix="normcheck-") as scratch,
        request_with(request, reference_model, inputs, expected, Path(scratch)) as complete,
    ):
        return run_jobs([plan_here(complete)])[0]


def plan_here(request: JobRequest) -> Plan:
    """A job's plan for this machine, with its reference chosen. All that needs no runtime is refused here."""
    spec = request.spec
    for op in spec.custom_ops:
        if op.file is None:
            raise InputError(f"only workers have installed libraries. Here, write --custom-op {op.name}=FILE.")
    if spec.baseline:
        raise InputError("only the service knows baselines. Use `submit`, or name the base's file: --base-model.")
    plan = plan_within_limits(spec, request.locate)
    if plan.dataset:  # only where they run is it known which plug-ins are installed
        choose_metrics(spec.metrics, plan.dataset.label_kind, plan.model.outputs.values())
    reference = plan.choose_reference(is_installed)
    targets = [*spec.targets, *(plan.base.spec.targets if plan.base else [])]
    require_installed([*map(Target.parse, targets), *([reference] if reference else [])])
    return replace(plan, reference=reference)


def run_jobs(
    plans: Sequence[Plan], progress: Callable[[str], None] = lambda step: None, reproducers: Path | None = None
) -> list[Job]:
    """Run each plan on all its targets. `progress` is told each step as it begins."""
    with ForkServers() as forks:
        supervision = Supervision(ThreadTransport(LocalTransport(forks)), progress=progress)
        return [_run_job(plan, supervision, reproducers) for plan in plans]


def _results(plan: Plan, supervision: Supervision, reproducers: Path | None) -> Iterator[RunResult]:
    """Give each target's result. Each run has the job's limits to itself, as on a worker."""
    targets = [Target.parse(text) for text in plan.spec.targets]
    # A live module's memory is this process's too.
    holds_memory = not (plan.reference and plan.reference.runtime in IN_PROCESS)
    while targets:
        with closing(run_targets(plan, targets, supervision, reproducers)) as results:
            try:
                while targets:
                    targets = targets[1:]
                    yield Meter(plan.spec, holds_memory=holds_memory).call(partial(next, results))
            except OverLimitError as error:  # what the runs share has ended too, so the others begin anew
                yield RunResult(outcome=error.outcome, message=error.message, checks=unreached(plan.spec.checks))


def _run_job(plan: Plan, supervision: Supervision, reproducers: Path | None) -> Job:
    spec, runs = plan.spec, []
    created_at = started_at = datetime.now(UTC)
    results = _results(plan, supervision, reproducers)
    for result, target in zip(results, spec.targets, strict=True):
        times = {"started_at": started_at, "finished_at": (started_at := datetime.now(UTC))}
        runs.append(Run(**dict(result), **times, id=uuid.uuid4().hex, target=target, state="finished"))
    return Job(
        id=uuid.uuid4().hex,
        state="finished",
        verdict=verdict_of(run.outcome for run in runs),
        project=spec.project,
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
