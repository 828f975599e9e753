"""Figures and states as the pages write them. A figure that was not measured is a dash, never a zero."""

import re
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import TypeAlias

from markupsafe import Markup

from normcheck.reports.wording import SEVERITY, element, moved
from normcheck.schema.results import Job, Run, verdict_of
from normcheck.schema.service import JobSummary, RunSummary
from normcheck_api.store.states import Ended

MISSING = "\N{EN DASH}"
MEANINGS = {
    "mismatch": "It ran, and gave a wrong answer",
    "crash": "The runtime crashed",
    "timeout": "It ran out of time",
    "fallback": "It ran on another device, or at another precision",
    "unsupported": "The runtime refuses the model",
    "slower": "It is slower than its base, beyond the margin",
    "error": "The reference or the lab failed",
    "unavailable": "No worker could offer the target",
    "inconclusive": "It ran, but the result proves nothing",
    "cancelled": "It was cancelled",
    "running": "A worker has it",
    "queued": "It waits for a worker",
    "measured": "It was timed, and not checked",
    "pass": "Every output is within its limit",
    "suspect": "It passed, but its device then failed a canary",
}
# Each format's first bytes, in base64, follow its name.
_PICTURE = re.compile(r"data:image/(png;base64,iVBORw0KGg|jpeg;base64,/9j/)[A-Za-z0-9+/]*={0,2}")
_HASH = re.compile("[0-9a-f]{40}|[0-9a-f]{64}", re.IGNORECASE)
RunLike: TypeAlias = Run | RunSummary


def status(run: RunLike) -> str:
    return run.outcome or run.state


def trusted(run: RunLike | Ended) -> str:
    """Give a run's status, unless that looks good and cannot be trusted."""
    if run.suspect and run.outcome in ("pass", "measured"):
        return "suspect"
    return run.outcome if isinstance(run, Ended) else status(run)


def headline(job: Job | JobSummary) -> str:
    """Give the one word for a job. With one target it is the run's own, and cancelling the rest hides no failure."""
    if not job.ended or (job.state == "cancelled" and job.verdict != "fail"):
        return job.state
    statuses = [trusted(run) for run in job.runs]
    if "suspect" in statuses and job.verdict != "fail":
        return "suspect"
    return statuses[0] if len(statuses) == 1 else job.verdict or job.state


def rank(run: RunLike) -> int:
    return SEVERITY.index(status(run))


def figure(value: float | None) -> str:
    if value is None:
        return MISSING
    if value == 0 or 0.001 <= abs(value) < 100:
        return f"{value:.3g}"
    if 100 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    digits, exponent = f"{value:.1e}".split("e")
    return f"{digits}e{int(exponent)}"


def error(run: Ended) -> str:
    return "NaN" if run.nonfinite else figure(run.l2_rel)


def milliseconds(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{figure(value / 1000)}\xa0s" if value >= 10_000 else f"{figure(value)}\xa0ms"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f}\xa0{unit}"
    return f"{seconds:.1f}\xa0s" if seconds < 10 else f"{seconds:.0f}\xa0s"


def change(ratio: float | None) -> str:
    if ratio is None:
        return MISSING
    return f"{ratio - 1:+,.{int(ratio < 2)}%}".replace("-", "\N{MINUS SIGN}")


def short(commit: str | None) -> str:
    """Shorten a commit's name. A hash is cut as git cuts it. A tag or a build's name stays whole."""
    return commit[:8] if commit and _HASH.fullmatch(commit) else commit or ""


def commit_of(run: Ended) -> str:
    """Name a run's commit or, if it has none, its time."""
    return short(run.commit) or f"{run.finished_at:%b %d %H:%M}"


def shortened(names: Iterable[str], longest: int) -> dict[str, str]:
    """Cut each name to a length, all in the same way, so that no two read alike. Failing that, the length grows."""
    whole = {name: name for name in names}
    long = [name for name in whole if len(name) > longest]
    cut = next((one for one in _cuts(long, longest) if len(set(one)) == len(long)), long)
    return whole | dict(zip(long, cut, strict=True))


def _cuts(names: list[str], longest: int) -> Iterator[list[str]]:
    """Give ways to cut these names, the best first: in the middle, or else around where they begin to differ."""
    shared = next((at for at, letters in enumerate(zip(*names, strict=False)) if len(set(letters)) > 1), 0)
    start = max(shared - longest // 3, 0)
    for width in range(longest, max(map(len, names), default=0), 4):
        for head in (width // 3, 0, width - 2):
            yield [name if len(name) <= width else f"{name[:head]}…{name[head + 1 - width :]}" for name in names]
        yield [f"…{name[start : start + width - 2]}…" for name in names]


def moment(when: datetime | None) -> Markup:
    """Write a point in time as HTML. The browser shows how long ago that is, so that time alone changes no page."""
    if when is None:
        return Markup(MISSING)
    return Markup('<time datetime="{}">{}</time>').format(when.isoformat(timespec="seconds"), f"{when:%F %R} UTC")


def picture(url: str | None) -> str | None:
    """Give a sample's picture, unless the worker sent anything but a PNG or a JPEG within the URL itself."""
    return url if url and _PICTURE.fullmatch(url) else None


FILTERS: dict[str, Callable[..., object]] = {
    "change": change,
    "commit_of": commit_of,
    "duration": duration,
    "element": element,
    "error": error,
    "figure": figure,
    "headline": headline,
    "moment": moment,
    "moved": moved,
    "ms": milliseconds,
    "picture": picture,
    "short": short,
    "trusted": trusted,
    "status": status,
    "verdict": lambda outcome: verdict_of([outcome]),
    "worst_first": lambda runs: sorted(runs, key=rank),
}
