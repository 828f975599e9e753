"""A run's outputs as its page lists them: the worst first, each against its limits."""

from collections.abc import Sequence
from typing import NamedTuple

from normcheck.schema.results import Check, OutputResult
from normcheck.schema.worst import Finding, badness, by_badness, wrong_outputs
from normcheck_api.dashboard import wording

_MOST_UNPASSED, _MOST_PASSED, _MOST_FOLDED = 20, 3, 500


class Gauge(NamedTuple):
    """One limit on an output. `used` is 1 at the limit, and None where that has no meaning."""

    norm: str
    value: str
    limit: str
    used: float | None = None


class Listing(NamedTuple):
    # Each check with the outputs that it shows at once. Those that failed come first.
    shown: list[tuple[Check, list[OutputResult]]]
    folded: list[tuple[Check, list[OutputResult]]]
    # Those that only the job's JSON has.
    left_out: int


def listing(checks: Sequence[Check]) -> Listing:
    shown, folded, room, left_out = [], [], _MOST_FOLDED, 0
    for check in sorted(checks, key=lambda check: check.passed is not False):
        ranked = by_badness(check.outputs)
        unpassed = sum(not output.passed for output in ranked)
        count = max(min(unpassed, _MOST_UNPASSED), _MOST_PASSED)
        shown.append((check, ranked[:count]))
        if rest := ranked[count : count + room]:
            folded.append((check, rest))
        room, left_out = room - len(rest), left_out + len(ranked[count + len(rest) :])
    return Listing(shown, folded, left_out)


def charted(checks: Sequence[Check]) -> list[Finding]:
    """List the outputs whose errors are worth a chart: the wrong ones, or else those that came nearest to it."""
    every = (Finding(check, output) for check in checks for output in check.outputs if output.histogram)
    found = wrong_outputs(checks) or sorted(every, key=lambda finding: badness(finding.output), reverse=True)
    return [finding for finding in found if finding.output.worst or finding.output.histogram]


def gauges(output: OutputResult) -> list[Gauge]:
    if output.passed is False and output.nonfinite_mismatches:
        # The norms leave those elements out, and would look well within their limits.
        return [Gauge("NaN or infinity", f"{output.nonfinite_mismatches:,}", "limit 0", 2)]
    found = _limits(output)
    if output.passed is False and not any((gauge.used or 0) > 1 for gauge in found):
        return [gauge._replace(used=None) for gauge in found]
    return found


def _limits(output: OutputResult) -> list[Gauge]:
    limits, found = output.limits, []

    def at_most(norm: str, value: float | None, limit: float) -> Gauge:
        used = value / limit if value is not None and limit else None
        return Gauge(norm, wording.figure(value), f"limit {wording.figure(limit)}", used)

    if output.floors is not None and "floors" in limits:
        return [at_most("floors", output.floors, limits["floors"])]
    found += [at_most(norm, getattr(output, norm), limits[norm]) for norm in ("l1", "linf", "l2_rel") if norm in limits]
    if "rel_max" in limits and output.max_expected is not None:
        found.append(at_most("linf", output.linf, limits["rel_max"] * output.max_expected))
    if "cosine" in limits:
        cosine = wording.MISSING if output.cosine is None else f"{output.cosine:.7g}"
        found.append(Gauge("cosine", cosine, f"at least {limits['cosine']:g}"))
    if "top_k" in limits or "agreement" in limits:
        agreement, least = wording.figure(output.top_k_agreement), limits.get("agreement", 1)
        found.append(Gauge(f"top-{limits.get('top_k', 1):g}", agreement, f"at least {least:g}"))
    if "rtol" in limits or "atol" in limits:
        found.append(Gauge("each error", "", f"limit {limits.get('atol', 0):g} + {limits.get('rtol', 0):g}·|expected|"))
    return found
