"""The profile: time per node. It has a process of its own, since a profiler slows down what it watches."""

from dataclasses import replace

from normcheck.plan import Plan
from normcheck.plan.model import stage
from normcheck.runtimes.base import Adapter
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import RunError, Supervision
from normcheck.schema.results import NodeTime
from normcheck.schema.targets import Target

_MOST_NODES = 1000
_LEAST_CALLS, _MOST_CALLS = 3, 30
_BUDGET_MS = 1000


def profile(plan: Plan, target: Target, supervision: Supervision) -> tuple[list[NodeTime], list[str]]:
    """The slowest nodes, or a warning that says why there are none. The verdict comes from the untouched model."""
    if target.adapter.profile is Adapter.profile:
        return [], [f"No profile: normcheck knows no profiler for {target.runtime}."]
    inputs, alone = plan.first_sample().inputs, replace(supervision.within(plan.spec), reuse=None)
    try:
        with stage(plan.model) as model, Session(target, alone, timed=True).started() as session:
            session.open(replace(model.setup(target, inputs), profile=True))
            session.infer(inputs)
            calls = min(_MOST_CALLS, max(_LEAST_CALLS, int(_BUDGET_MS / (session.latency.first_ms or 1))))
            times = session.profile(calls)
            session.close()
    except RunError as error:
        if error.outcome == "cancelled":
            raise
        return [], [f"No profile: {error.message}"]
    total = sum(ms for _, _, ms in times) or 1
    slowest = sorted(times, key=lambda row: -row[2])[:_MOST_NODES]
    nodes = [NodeTime(node=node, operator=kind, ms=round(ms, 6), share=ms / total) for node, kind, ms in slowest]
    return nodes, [] if nodes else [f"No profile: {target} reported no node."]
