"""Which of a run's outputs is the worst. Messages, reports and pages all lead with the same one."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from normcheck.schema.results import Check, OutputResult

# The relative error that counts as the limit of an output which must be exact, so that it ranks among the others.
_NEARLY_EXACT = 1e-5


class Finding(NamedTuple):
    """One output, as one check found it."""

    check: Check
    output: OutputResult


def badness(output: OutputResult) -> tuple[bool, bool, bool, float, float]:
    """Give a key by which a worse output sorts higher. Among those with norms, it is the share of their limit."""
    return output.passed is False, output.passed is None, output.is_broken, _share(output), output.linf or 0


def by_badness(outputs: Iterable[OutputResult]) -> list[OutputResult]:
    return sorted(outputs, key=badness, reverse=True)


def wrong_outputs(checks: Sequence[Check]) -> list[Finding]:
    """List each output that failed once, the worst first. It comes from the first check that it failed."""
    found: dict[str, Finding] = {}
    for check in checks:
        for output in by_badness(one for one in check.outputs if one.passed is False):
            found.setdefault(output.name, Finding(check, output))
    return sorted(found.values(), key=lambda finding: badness(finding.output), reverse=True)


def count_outputs(checks: Sequence[Check]) -> int:
    return len({output.name for check in checks for output in check.outputs})


def _share(output: OutputResult) -> float:
    limits = output.limits
    if output.floors is not None and limits.get("floors"):
        return output.floors / limits["floors"]
    largest = output.max_expected or 0
    on_elements = limits.get("atol", 0) + limits.get("rtol", 0) * largest
    pairs = [(getattr(output, norm), limits.get(norm)) for norm in ("l1", "linf", "l2_rel")]
    pairs += [(output.linf, limits.get("rel_max", 0) * largest), (output.linf, on_elements)]
    if "cosine" in limits and output.cosine is not None:
        pairs.append((1 - output.cosine, 1 - limits["cosine"]))
    relative = output.l2_rel if output.l2_rel is not None else math.inf if output.linf else 0
    return max((value / limit for value, limit in pairs if value and limit), default=relative / _NEARLY_EXACT)
