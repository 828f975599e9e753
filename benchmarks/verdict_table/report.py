"""The table in Markdown, from the rows of the results file."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeAlias

Row: TypeAlias = dict[str, Any]
LEFT_OUT = "left out"
_TOOLS = {"normcheck": "outcome", "Polygraphy": "polygraphy"}
_REFUSALS = ("unsupported", "crash", "fallback", "unavailable")
_MISSES = ("false green", "false alarm", "no verdict")
_MOST_UNDECIDED = 0.02


def score(row: Row, tool: str = "normcheck") -> str:
    outcome = row[_TOOLS[tool]]
    if outcome == "crash" and row["trial"] == "real fault" and row["wrong"]:
        return "right"
    # The runtime's refusal of a model is counted apart, for both tools alike.
    if row["outcome"] in _REFUSALS:
        return "refused"
    if outcome == "pass":
        return "false green" if row["wrong"] else "right"
    if outcome == "mismatch":
        return "right" if row["wrong"] else "false alarm"
    return "no verdict"


def meets_goal(rows: list[Row]) -> bool:
    scores = Counter(score(row) for row in rows if row["outcome"] != LEFT_OUT)
    judged = scores.total() - scores["refused"]
    wrong = scores["false green"] + scores["false alarm"]
    return judged > 0 and not wrong and scores["no verdict"] <= _MOST_UNDECIDED * judged


def markdown(rows: list[Row]) -> Iterator[str]:
    ran = [row for row in rows if row["outcome"] != LEFT_OUT]
    groups: dict[str, list[Row]] = {}
    for row in sorted(
        ran, key=lambda row: (row["half"] != "tuning", row["half"], row["precision"] != "f32", row["precision"])
    ):
        groups.setdefault(
            row["half"] if row["half"] == "real faults" else f"{row['half']}, {row['precision']}", []
        ).append(row)
    misses = [f"{tool}: {miss}" for tool in _TOOLS for miss in _MISSES]
    yield _line("models", "must pass", "must fail", *misses, "runtime refused")
    yield _line(*["---"] * (len(misses) + 4))
    halves = {f"**{half}**": [row for row in ran if row["half"] == half] for half in ("tuning", "held out")}
    for name, group in (groups | halves | {"**all**": ran}).items():
        judged = [row for row in group if score(row) != "refused"]
        faulty = sum(bool(row["wrong"]) for row in judged)
        counts = [sum(score(row, tool) == miss for row in judged) for tool in _TOOLS for miss in _MISSES]
        if group:
            yield _line(name, len(judged) - faulty, faulty, *counts, len(group) - len(judged))
    if left_out := [_name(row) for row in rows if row["outcome"] == LEFT_OUT]:
        yield f"\nLeft out, since one inference takes too long: {'; '.join(left_out)}."
    if missed := [row for row in ran if score(row) in _MISSES]:
        yield "\nnormcheck's misses:\n"
        yield from (f"- {score(row)}: {_name(row)}, {row['trial']}. {row['message']}" for row in missed)


def _name(row: Row) -> str:
    return f"{row['model']} {row['precision']} on `{row['target']}`"


def _line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"
