"""Plotly figures as plain JSON. A colour is the name of a CSS variable, which the browser looks up for its theme."""

import html
import math
from collections.abc import Iterable
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]
SERIES_COLOURS = [f"--series-{number}" for number in range(10)]
# The style sheet's legend has the same, in the same order.
SERIES_SYMBOLS = ["circle", "square", "diamond", "triangle-up", "triangle-down", "star"]
SERIES_SYMBOLS += [f"{symbol}-open" for symbol in SERIES_SYMBOLS[:4]]


def text(value: str, longest: int = 60) -> str:
    """Escape a label, since Plotly reads tags and entities in every one."""
    return html.escape(value if len(value) <= longest else value[: longest - 1] + "…", quote=False)


def lines(*parts: str | None) -> str:
    """Join lines into a tooltip."""
    return "<br>".join(text(part, 90) for part in parts if part)


def figure(data: list[Json], x: Json, y: Json, **layout: object) -> Json:
    return {"data": [{"hoverinfo": "text"} | trace for trace in data], "layout": {"xaxis": x, "yaxis": y, **layout}}


def title(words: str) -> Json:
    return {"title": {"text": words, "standoff": 10}}


def rule(axis: str, at: float, label: str, colour: str = "--muted", dash: str = "dash") -> Json:
    """A labelled line across the plot, at a value of `axis`."""
    other = "y" if axis == "x" else "x"
    ends = {f"{axis}0": at, f"{axis}1": at, f"{other}ref": "paper", f"{other}0": 0, f"{other}1": 1}
    words = {"text": label, "textposition": "end", "textangle": 0, "xanchor": "center", "yanchor": "bottom"}
    return {
        "type": "line",
        "line": {"color": colour, "width": 1.5, "dash": dash},
        "label": words | {"font": {"color": colour, "size": 11}},
        **ends,
    }


class ErrorScale:
    """A logarithmic scale of errors, with a row of its own for exact results.

    Plotly's would drop them, as if they were missing.
    """

    def __init__(self, values: Iterable[float | None]) -> None:
        known = [value for value in values if value is not None]
        powers = [math.log10(value) for value in known if value > 0]
        low, high = math.floor(min(powers, default=-7)), math.floor(max(powers, default=-7)) + 1
        step = math.ceil((high - low) / 6)
        self._ticks = {power: f"1e{power}" if power else "1" for power in range(low, high + step, step)}
        self._zero = low - step
        self.top = max(self._ticks)
        if 0 in known:
            self._ticks[self._zero] = "exact"

    def place(self, value: float | None) -> float | None:
        return None if value is None else round(math.log10(value), 4) if value > 0 else self._zero

    def axis(self, words: str) -> Json:
        low = min(self._ticks)
        room = (self.top - low) * 0.08
        ticks = {"tickvals": list(self._ticks), "ticktext": list(self._ticks.values())}
        return title(words) | ticks | {"range": [low - room, self.top + room]}
