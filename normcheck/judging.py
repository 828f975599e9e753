"""Judging a trace to the end: what fails gets a closer look, and is judged again."""

from typing import NamedTuple

from normcheck.expect import expect, look_closer
from normcheck.judge import judge
from normcheck.judge.jumps import worth_a_closer_look
from normcheck.plan import Plan
from normcheck.records.expectation import Expectation
from normcheck.records.trace import Trace
from normcheck.sandbox.supervision import Supervision
from normcheck.schema.results import RunResult
from normcheck.schema.targets import Target


class Judged(NamedTuple):
    """A result, with the plan and the expectation that it rests on."""

    plan: Plan
    expectation: Expectation
    result: RunResult


def judge_closely(
    plan: Plan, target: Target, trace: Trace, supervision: Supervision, expectation: Expectation | None = None
) -> Judged:
    """Judge a trace by the plan's expectation, which is extended for the outputs that fail until that is no use."""
    expectation = expectation or expect(plan, target.precision, supervision, not_on=target)
    result = judge(expectation, trace)
    while failed := worth_a_closer_look(expectation, result):
        expectation = look_closer(expectation, failed, plan, supervision, not_on=target)
        result = judge(expectation, trace)
    return Judged(plan, expectation, result)
