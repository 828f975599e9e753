"""What a function's code says of its decisions: where they are, which numbers they involve, and which only guard."""

import ast
import dis
import inspect
import linecache
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from numbers import Real
from types import CodeType, FrameType

_BETWEEN = ("EXTENDED_ARG", "TO_BOOL", "COPY", "NOT_TAKEN")
_REPORTS = re.compile(r"(?i)(?<![a-z])(print|warn(ings?)?|log(ger|ging)?|debug|info|assert|check)(?![a-z])")
# A longer container is data, and holds no sizes or settings.
_MOST_ITEMS = 8


@dataclass(frozen=True)
class Point:
    """An instruction that decides: a conditional jump, a comparison that no jump follows, or `min` or `max`."""

    offset: int
    is_jump: bool
    lines: range
    # The instructions of those lines.
    around: Sequence[dis.Instruction]
    # One of a jump's sides does nothing but raise.
    raises: bool

    def operands(self, frame: FrameType) -> list[object]:
        """The constants, variables and attributes on its lines. No property or other code of the user's is run."""
        found: list[object] = []
        scope = frame.f_locals
        for one in self.around:
            if one.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
                found.append(one.argval)
            elif "LOAD_FAST" in one.opname or one.opname in ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME"):
                names = one.argval if isinstance(one.argval, tuple) else [one.argval]
                found += [scope.get(name, frame.f_globals.get(name)) for name in names]
            elif one.opname == "LOAD_ATTR" and found:
                found[-1] = inspect.getattr_static(found[-1], one.argval, None)
        return found


@lru_cache(maxsize=4096)
def points_of(code: CodeType, filename: str) -> dict[int, Point]:
    """A function's deciding instructions, by the offset that a tracer sees. Equal code may come from two files."""
    instructions = list(dis.get_instructions(code))
    places, found = {one.offset: place for place, one in enumerate(instructions)}, {}
    clamping = {_start(one) for one in instructions if one.opname == "LOAD_GLOBAL" and one.argval in ("min", "max")}
    for place, one in enumerate(instructions):
        following = next((other for other in instructions[place + 1 : place + 5] if other.opname not in _BETWEEN), one)
        compares = one.opname in ("COMPARE_OP", "CONTAINS_OP") and not _is_jump(following)
        clamps = one.opname == "CALL" and _start(one) in clamping
        if not (_is_jump(one) or compares or clamps) or not (one.positions and one.positions.lineno):
            continue
        # A jump may have the position of its whole statement, so that of its condition counts.
        condition = instructions[place - 1].positions if _is_jump(one) else one.positions
        first = (condition and condition.lineno) or one.positions.lineno
        lines = range(first, ((condition and condition.end_lineno) or first) + 1)
        around = [other for other in instructions if other.positions and other.positions.lineno in lines]
        sides = (place + 1, places[one.argval]) if _is_jump(one) else ()
        raises = any(_only_raises(instructions[side:]) for side in sides)
        found[one.offset] = Point(one.offset, _is_jump(one), lines, around, raises)
        if instructions[place - 1].opname == "EXTENDED_ARG":  # Python 3.11 reports only this prefix
            found[instructions[place - 1].offset] = found[one.offset]
    return found


def numbers_in(operands: Sequence[object]) -> Iterator[float]:
    for operand in operands:
        items = operand.values() if isinstance(operand, dict) else operand
        is_few = isinstance(operand, tuple | list | frozenset | dict) and len(operand) <= _MOST_ITEMS
        for item in items if is_few else [operand]:  # type: ignore[attr-defined]
            if isinstance(item, Real) and not isinstance(item, bool) and abs(float(item)) < math.inf:
                yield float(item)


def only_reports(frame: FrameType, line: int) -> bool:
    """Whether a line belongs to an assertion, to logging, or to an `if` that only raises, warns or logs."""
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    return line in _reporting_lines(source)


@lru_cache(maxsize=64)
def _reporting_lines(source: str) -> frozenset[int]:
    def reports(node: ast.AST) -> bool:
        if isinstance(node, ast.If):
            ends_in_raise = isinstance(node.body[-1], ast.Raise)
            return (ends_in_raise and not node.orelse) or all(map(reports, (*node.body, *node.orelse)))
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            called = ast.unparse(node.value.func)
            return bool(_REPORTS.search(called)) and not called.endswith("_")  # as torch's in-place functions do
        return isinstance(node, ast.Assert | ast.Raise | ast.Pass)

    lines: set[int] = set()
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.stmt) and reports(node):
                lines.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    return frozenset(lines)


def _start(instruction: dis.Instruction) -> object:
    return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)


def _is_jump(instruction: dis.Instruction) -> bool:
    return "JUMP" in instruction.opname and "_IF_" in instruction.opname


def _only_raises(instructions: Sequence[dis.Instruction]) -> bool:
    straight = takewhile(lambda one: not re.search("JUMP|RETURN|FOR_ITER", one.opname), instructions)
    return any(one.opname == "RAISE_VARARGS" for one in straight)
