"""Time per node, in a process of its own, since a profiler slows down what it watches."""

from dataclasses import replace

from normcheck.runtimes.base import Adapter
from normcheck.sandbox.process import RunError, Supervision
from normcheck.sandbox.session import Session
from normcheck.schema.results import NodeTime, RunResult
from normcheck.schema.targets import Target
from normcheck.signature import Tensors
from normcheck.staging import StagedModel

_MOST_NODES = 1000
_LEAST_CALLS, _MOST_CALLS = 3, 30
_BUDGET_MS = 1000


def add_profile(
    result: RunResult, staged: StagedModel, target: Target, inputs: Tensors, supervision: Supervision
) -> None:
    """A profile that cannot be had is a warning: the verdict comes from the untouched model."""
    if target.adapter.profile is Adapter.profile:
        result.warnings.append(f"No profile: normcheck knows no profiler for {target.runtime}.")
        return
    try:
        with Session(target, replace(supervision, reuse=None)).started() as session:
            session.open(replace(staged.setup(target, timed=True), profile=True))
            session.infer(inputs)
            calls = min(_MOST_CALLS, max(_LEAST_CALLS, int(_BUDGET_MS / (session.latency.first_ms or 1))))
            times = session.profile(calls)
            session.close()
    except RunError as error:
        if error.outcome == "cancelled":
            raise
        result.warnings.append(f"No profile: {error.message}")
        return
    if not times:
        result.warnings.append(f"No profile: {target} reported no node.")
    total = sum(ms for _, _, ms in times) or 1
    slowest = sorted(times, key=lambda row: -row[2])[:_MOST_NODES]
    result.profile = [
        NodeTime(node=node, operator=kind, ms=round(ms, 6), share=ms / total) for node, kind, ms in slowest
    ]
