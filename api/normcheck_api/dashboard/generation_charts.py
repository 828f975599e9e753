"""The charts of a generation, step by step."""

from collections.abc import Sequence

from normcheck.schema.results import Divergence, Generation
from normcheck_api.dashboard import wording
from normcheck_api.dashboard.charts import Json, figure, rule, title


def token_times(generation: Generation) -> Json:
    trace = _line(generation.token_ms, generation.prompt_tokens, list(map(wording.milliseconds, generation.token_ms)))
    return figure([trace], title("tokens in the cache"), title("ms per token") | {"rangemode": "tozero"})


def divergence(found: Divergence) -> Json:
    trace = _line(found.kl_by_step, 0, [f"step {n}: {wording.figure(kl)}" for n, kl in enumerate(found.kl_by_step)])
    shapes = [rule("y", found.kl_limit, "", "--fail")] if found.kl_limit else []
    return figure([trace], title("step"), title("KL divergence") | {"rangemode": "tozero"}, shapes=shapes)


def _line(values: Sequence[float], first: int, tips: list[str]) -> Json:
    return {
        "mode": "lines+markers" if len(values) < 80 else "lines",
        "x": list(range(first, first + len(values))),
        "y": list(values),
        "hovertext": tips,
        "line": {"color": "--accent"},
    }
