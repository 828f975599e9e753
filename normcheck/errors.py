"""The errors that users see, and help for wording them."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

# Begins the line of a run's log that has the whole exception, of which its message has the gist.
EXCEPTION_LINE = "[exception] "


class InputError(ValueError):
    """Bad usage or input. The message names the cause and the fix."""


class ServiceError(Exception):
    """The service, or something that it needs, gave no usable answer."""


def quoted(names: Iterable[str], most: int = 8) -> str:
    """List names for a message, as in `'a', 'b' and 3 more`."""
    names = list(names)
    shown = ", ".join(repr(name) for name in names[:most]) or "none"
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def suggest(wrong: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, and the choice."""
    known = list(known)
    by_lower = {name.lower(): name for name in known}
    nearest = get_close_matches(wrong.lower(), by_lower, n=1, cutoff=0.5)
    guess = f"did you mean {by_lower[nearest[0]]!r}? " if nearest else ""
    return f"{guess}{'K' if guess else 'k'}nown: {quoted(known, 16)}"


def explain(errors: Iterable[Mapping[str, Any]]) -> str:
    """Pydantic's list of validation errors as one line."""
    parts = []
    for error in errors:
        place = ".".join(str(step) for step in error["loc"])
        if error["type"] == "value_error":
            parts.append(error["msg"].removeprefix("Value error, "))
        elif error["type"] == "extra_forbidden":
            parts.append(f"unknown key {place!r}")
        else:
            parts.append(f"{place}: {error['msg']}" if place else error["msg"])
    return "; ".join(parts)
