"""The message of a run whose runtime refused the model: the operator and the reason, with the exception in the log."""

import re
from collections.abc import Sequence

from normcheck.errors import EXCEPTION_LINE, quoted
from normcheck.formats.sketch import Sketch
from normcheck.schema.results import RunResult

_RAISED = re.compile(
    r"(?P<who>.+?) failed while (?P<step>[^:]+): (?P<said>.*?)(?P<rest>(\. It was fed | That was on ).*)?", re.DOTALL
)
# How runtimes name an operator. OpenVINO and MNN may list several.
_OPERATORS = re.compile(
    r"""
    (?:for\ operations|Op\ Not\ Support):\ ((?:[\w.:-]+(?:,\ |\ \|\ )?)+)   # OpenVINO's converter, MNN
    | (?:Node\ \[|<Node\(|Check\ '[^']*'\ failed.*?node\ '(?:\w+::)+)(\w+)  # OpenCV, OpenVINO
    | implementation\ for\ (\w+)\( | (\w+)\(-?\d+\)\ is\ not\ a\ registered  # ONNX Runtime
    | while\ running\ (\w+)\ node | [Oo]p\ ?[Tt]ype:?\ ?\(?(\w+) | \bOp\ \((\w+)\) | in\ operator\ \((\w+)\)
    | \b(?:custom\ op|operator|operation|of\ type):?\ ["']?([A-Z]\w*)
    """,
    re.VERBOSE,
)
# What C++ libraries put before their reason. Nested exceptions repeat it, and the innermost says most.
_PREAMBLE = re.compile(
    r"^.*(\.(cc|cpp|hpp|h):\d+:?( error: \(-?\d+:[^)]*\)| [^()]*\([^()]*\)( const)?(?= ))?"
    r"|\[ONNXRuntimeError\] : \d+ : \w+ :|Load model from .*? failed:(Fatal error:)?|Summary: --|MNN says:.*:\d+:)",
    re.DOTALL,
)
_POSTSCRIPT = re.compile(r"( in function '[^']*')?[\s>.!]*$")


def word_refusal(result: RunResult, sketch: Sketch | None) -> None:
    """Rewrite a message that quotes the target's or the reference's refusal. `sketch` has the names of the nodes."""
    raised = _RAISED.fullmatch(result.message or "") if result.outcome in ("unsupported", "error") else None
    if not raised:
        return
    said = raised["said"]
    reason = _POSTSCRIPT.sub("", _PREAMBLE.sub("", said)).strip()
    operators = list(dict.fromkeys(_operators(said)))
    where = f", at {_located(operators, said, sketch)}" if operators else ""
    rest = (raised["rest"] or "").removeprefix(".")
    result.message = f"{raised['who']} failed while {raised['step']}{where}{f': {reason}' if reason else ''}.{rest}"
    if reason not in (said, said.rstrip(".")) and said not in result.log:
        result.log = f"{result.log}\n{EXCEPTION_LINE}{said}".strip()


def _operators(said: str) -> list[str]:
    listed = (next(filter(None, found.groups())) for found in _OPERATORS.finditer(said))
    # Without its domain and its version, as in `acme.Warp`, `ONNX::Warp` and `Det-19`.
    return [name for names in listed for name in re.findall(r"(\w+)(?:-\d+)?\.?(?:,| \||$)", names)]


def _located(operators: Sequence[str], said: str, sketch: Sketch | None) -> str:
    nodes = [step.name for step in (sketch.steps() if sketch else ()) if step.operator in operators and step.name]
    named = [name for name in nodes if re.search(f"['\"!( ]{re.escape(name)}['\")>]", said)]
    certain = named or (nodes if len(nodes) == 1 else [])
    words = f"the operator{'s' * (len(operators) > 1)} {', '.join(operators)}"
    return f"{words} (node {quoted(certain, 3)})" if certain else words
