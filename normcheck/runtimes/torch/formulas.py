"""Arithmetic on sizes, as a `.pt2` spells it. It is parsed and worked out here, and never run as code."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from typing import Any, TypeAlias

# The least and the greatest value of a free size. None is no limit.
Range: TypeAlias = tuple[int, int | None]
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.USub: operator.neg, ast.Not: operator.not_,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt,
    ast.GtE: operator.ge, ast.And: all, ast.Or: any,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "max": max, "min": min, "abs": abs, "math.floor": math.floor, "math.ceil": math.ceil, "math.trunc": math.trunc,
    "torch.sym_max": max, "torch.sym_min": min, "torch.sym_float": float,
}  # fmt: skip
# SymPy's classes, and torch's additions to them.
_CLASSES: dict[str, type[ast.operator]] = {
    "Add": ast.Add, "Mul": ast.Mult, "FloorDiv": ast.FloorDiv, "CleanDiv": ast.FloorDiv, "Mod": ast.Mod,
    "PythonMod": ast.Mod,
}  # fmt: skip
_LONGEST = 2000
_LARGEST_SIZE = 2**40


def from_sympy(text: str) -> str | None:
    """A formula such as `2 * s0`, from `Mul(Integer(2), Symbol('s0'))`. None if it is more than plain arithmetic."""

    def plain(node: ast.expr) -> ast.expr:
        match node:
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]) if re.fullmatch(r"[a-z]+\d+", name):
                return ast.Name(name)
            case ast.Call(ast.Name("Integer"), [number]):
                return ast.Constant(int(ast.unparse(number)))
            case ast.Call(ast.Name("Pow"), [ast.Call(ast.Name("Symbol")) as base, ast.Call(_, [ast.Constant(2)])]):
                return ast.BinOp(plain(base), ast.Mult(), plain(base))
            case ast.Call(ast.Name("Max" | "Min" as kind), parts):
                return ast.Call(ast.Name(kind.lower()), list(map(plain, parts)), [])
            case ast.Call(ast.Name(kind), [_, *_] as parts) if kind in _CLASSES:
                return reduce(lambda left, right: ast.BinOp(left, _CLASSES[kind](), right), map(plain, parts))
        raise ValueError

    try:
        return ast.unparse(plain(_parsed(text))).replace("+ -", "- ")
    except (ValueError, RecursionError):
        return None


def symbols_in(formula: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"\b[a-z]+\d+\b", formula)))


def evaluate(formula: str, sizes: Mapping[str, int]) -> int:
    """The value of a formula or of a condition. One that has none at these sizes raises `ValueError`."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number) | float(number)):
                return number
            case ast.Name(name):
                return sizes[name]
            case ast.UnaryOp(kind, operand):
                return _OPERATORS[type(kind)](value(operand))
            case ast.BinOp(left, kind, right):
                return _OPERATORS[type(kind)](value(left), value(right))
            case ast.BoolOp(kind, parts):
                return _OPERATORS[type(kind)](map(value, parts))
            case ast.Compare(first, kinds, others):
                values = list(map(value, (first, *others)))
                return all(_OPERATORS[type(kind)](*values[at : at + 2]) for at, kind in enumerate(kinds))
            case ast.Call(function, parts):
                return _FUNCTIONS[ast.unparse(function)](*map(value, parts))
        raise ValueError(f"{formula} is no plain arithmetic")

    try:
        return int(value(_parsed(formula)))
    except (LookupError, ArithmeticError, TypeError, RecursionError):
        raise ValueError(f"{formula} has no value here") from None


def bind(axes: Mapping[str, int], known: Mapping[str, int] | None = None) -> dict[str, int]:
    """The symbols that follow from the size of each formula, with those that are `known`.

    Sizes that no values of the symbols give raise `ValueError`.
    """
    found, waiting = dict(known or {}), sorted(axes, key=len)
    while ready := [one for one in waiting if len(set(symbols_in(one)) - found.keys()) <= 1]:
        formula, size = ready[0], axes[ready[0]]
        waiting.remove(formula)
        where = ", ".join(f"{symbol} is {found[symbol]}" for symbol in symbols_in(formula) if symbol in found)
        for symbol in set(symbols_in(formula)) - found.keys():
            # Sizes grow with their symbols, so bisection finds the least value that is large enough.
            low, high = 0, _LARGEST_SIZE
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if evaluate(formula, found | {symbol: middle}) < size else (low, middle)
            found[symbol] = low
        if evaluate(formula, found) != size:
            raise ValueError(f"the size {formula} cannot be {size}" + (f" where {where}" if where else ""))
    return found


def is_within(size: int, limits: Range) -> bool:
    """Whether a program takes a size. The exporter assumes at least 2 of every size, and torch accepts less."""
    low, high = limits
    return (size >= low or low <= 2) and (high is None or size <= high)


def spelt_range(limits: Range) -> str:
    return f"{limits[0]} or more" if limits[1] is None else f"{limits[0]} to {limits[1]}"


@lru_cache(maxsize=1024)
def _parsed(text: str) -> ast.expr:
    if len(text) > _LONGEST:
        raise ValueError("the formula is too long")
    try:
        return ast.parse(text, mode="eval").body
    except SyntaxError:
        raise ValueError(f"{text} is no formula") from None
