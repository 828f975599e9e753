"""Recording the route of a live module's call: a tracer sees its decisions, and a mode what it reads of tensors."""

import inspect
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from normcheck.runtimes.torch.bytecode import Point, numbers_in, only_reports, points_of
from normcheck.runtimes.torch.calls import leaves
from normcheck.runtimes.torch.eager import LiveModule
from normcheck.runtimes.torch.program import Values
from normcheck.runtimes.torch.route import Decision, Reading, Route
from normcheck.signature import Tensors

# Torch's functions, by their names without underscores at the ends.
_MEASURES = frozenset(["shape", "size", "len", "numel", "nelement"])
_READS = frozenset(
    ["bool", "item", "int", "float", "index", "tolist", "numpy", "array", "equal", "allclose", "is_nonzero", "contains"]
)
_COMPARES = frozenset(["gt", "ge", "lt", "le", "eq", "ne", "greater", "less", "contains", "isclose"])
_FINITE = frozenset(["isnan", "isinf", "isfinite", "isposinf", "isneginf"])
# A comparison with a number whose square float32 cannot hold guards against overflow.
_OVERFLOW = 2e19
_MOST_NUMBERS = 32
_FRAMEWORKS = (Path(torch.__file__).parent, Path(np.__file__).parent, Path(__file__).parents[2])


class _Origin(NamedTuple):
    """What went into a tensor: which inputs, and for the result of a comparison, which numbers."""

    inputs: frozenset[str]
    thresholds: frozenset[float] = frozenset()
    magnitude: float = 0
    # It tells only whether values are finite.
    is_guard: bool = False


class _Read(NamedTuple):
    """A value that has left the tensors, and may yet decide a branch."""

    value: object
    origin: _Origin
    frame: FrameType
    line: int


def follow(live: LiveModule, inputs: Tensors) -> Route:
    """Call the module, and give its route. If it raises, that is the route as far as it got."""
    follower = _Follower()
    try:
        live(live.tensors(inputs), around=follower.following)
    except Exception:
        follower.route.raised = True
    return follower.route


class _Follower(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.route = Route()
        # By the tensors' ids. An id that comes again belongs to a new tensor, and is written anew.
        self._origins: dict[int, _Origin] = {}
        # The frame of the module's code that ran last, and the jump in it whose side is not known yet.
        self._frame: FrameType | None = None
        self._is_in_torch = False
        self._jumps: dict[FrameType, Point] = {}
        self._reads: list[_Read] = []
        self._measured: dict[tuple[FrameType, int], set[float]] = {}

    @contextmanager
    def following(self, inputs: Values) -> Iterator[None]:
        self._origins = {id(tensor): _Origin(frozenset([name])) for name, tensor in inputs.items()}
        before = sys.gettrace()
        # Python 3.12 reports single instructions only if some frame has asked for them before the tracer is set.
        if frame := inspect.currentframe():
            frame.f_trace_opcodes = True
        with self:
            sys.settrace(self._called)
            try:
                yield
            finally:
                sys.settrace(before)

    def _called(self, frame: FrameType, event: str, argument: object) -> Any:
        if self._is_in_torch or _whose(frame.f_code.co_filename) == "framework":
            return None
        points = points_of(frame.f_code, frame.f_code.co_filename)

        def step(frame: FrameType, event: str, argument: object) -> Any:
            if event == "opcode":
                self._frame = frame
                if jump := self._jumps.pop(frame, None):
                    self._decided(frame, jump)
                if (point := points.get(frame.f_lasti)) and point.is_jump:
                    self._jumps[frame] = point
                elif point:
                    self._decided(frame, point)
            return step

        # Python 3.13 needs the frame's tracer to be set first.
        frame.f_trace = step
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return step

    def _decided(self, frame: FrameType, point: Point) -> None:
        if point.is_jump and frame.f_lasti == point.offset:  # it was only the jump's prefix that ran
            return
        key, place = _key(frame, point.offset), f"{frame.f_code.co_filename}:{point.lines[0]}"
        decision, operands = self.route.decisions.setdefault(key, Decision(place)), point.operands(frame)
        numbers = set(numbers_in(operands))
        if len(decision.numbers) < _MOST_NUMBERS:
            decision.numbers |= numbers
            decision.sizes.update(*(self._measured.get((frame, line), ()) for line in point.lines))
        if point.is_jump:
            decision.sides.add(frame.f_lasti)
        on_its_line = [read for read in self._reads if read.frame is frame and read.line in point.lines]
        # A value that was stored is known again by its identity. But small integers and booleans are shared objects.
        constants = frame.f_code.co_consts
        stored = [
            read
            for read in self._reads
            if any(read.value is one for one in operands) and not any(read.value is one for one in constants)
        ]
        for read in (*on_its_line, *stored)[:1]:
            thresholds = read.origin.thresholds or numbers - {read.origin.magnitude, -read.origin.magnitude}
            is_guard = point.raises or only_reports(frame, point.lines[0]) or _is_overflow(thresholds)
            if not is_guard:
                reading = self._reading(f"{key} side", place, read.origin, frame.f_lasti)
                reading.thresholds |= thresholds
                reading.must_vary = point.is_jump and _whose(frame.f_code.co_filename) == "user"
        if point.is_jump:
            floats = (read for read in self._reads if isinstance(read.value, float))
            self._reads = [read._replace(line=0) for read in floats][-8:]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._is_in_torch = True
        try:
            result = func(*args, **(kwargs or {}))
            self._note(func, args, kwargs, result)
        finally:
            self._is_in_torch = False
        return result

    def _note(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = getattr(func.__self__ if getattr(func, "__name__", "") == "__get__" else func, "__name__", "")
        tensors = [leaf for _, leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        origin, frame = self._origin(name.strip("_"), tensors, args), self._frame
        outputs = [one for one in (result if isinstance(result, tuple | list) else [result]) if torch.is_tensor(one)]
        for tensor in tensors[:1] if name == "__setitem__" else outputs:
            self._origins.pop(id(tensor), None)
            if origin:
                self._origins[id(tensor)] = origin
                self.route.largest = max(self.route.largest, tensor.numel())
        if frame and tensors and not outputs and name.strip("_") in _MEASURES:
            sizes = [*result, result.numel()] if isinstance(result, torch.Size) else [result]
            self._measured.setdefault((frame, frame.f_lineno), set()).update(sizes)
        elif frame and origin and not outputs and name.strip("_") in _READS and not origin.is_guard:
            self._read(frame, result, origin)

    def _origin(self, name: str, tensors: list[torch.Tensor], args: Any) -> _Origin | None:
        origins = [origin for tensor in tensors if (origin := self._origins.get(id(tensor)))]
        if not origins:
            return None
        inputs = frozenset().union(*(origin.inputs for origin in origins))
        if name in _FINITE or (name in ("eq", "ne") and len(args) == 2 and args[0] is args[1]):
            return _Origin(inputs, is_guard=True)
        if name in _COMPARES and len(args) > 1 and not all(origin.is_guard for origin in origins):
            ours, other = args[:2] if id(args[0]) in self._origins else args[1::-1]
            other = other.item() if torch.is_tensor(other) and other.numel() == 1 else other
            magnitude = ours.detach().float().abs().max().item() if torch.is_tensor(ours) and ours.numel() else 0
            thresholds = frozenset(numbers_in([other]))
            is_guard = isinstance(other, float) and (not thresholds or _is_overflow(thresholds))
            return _Origin(inputs, thresholds, next(numbers_in([magnitude]), 0), is_guard)
        # What a comparison was made with is kept only while its result is reduced or combined with others.
        if all(origin.thresholds or origin.is_guard for origin in origins):
            thresholds = frozenset().union(*(origin.thresholds for origin in origins))
            return _Origin(inputs, thresholds, origins[0].magnitude, all(origin.is_guard for origin in origins))
        return _Origin(inputs)

    def _read(self, frame: FrameType, value: object, origin: _Origin) -> None:
        if only_reports(frame, frame.f_lineno):
            return
        origin = origin._replace(magnitude=origin.magnitude or abs(next(numbers_in([value]), 0)))
        self._reads.append(_Read(value, origin, frame, frame.f_lineno))
        content = value.tobytes() if isinstance(value, np.ndarray) else repr(value)
        jump = self._jumps.get(frame)
        if not (jump and jump.raises):
            self._reading(_key(frame, frame.f_lasti), f"{frame.f_code.co_filename}:{frame.f_lineno}", origin, content)

    def _reading(self, key: str, place: str, origin: _Origin, outcome: object) -> Reading:
        reading = self.route.readings.setdefault(key, Reading(place, magnitude=origin.magnitude))
        reading.inputs |= origin.inputs
        reading.thresholds |= origin.thresholds
        reading.outcome = hash((reading.outcome, outcome))
        return reading


def _key(frame: FrameType, offset: int) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_code.co_firstlineno}:{frame.f_code.co_name}:{offset}"


def _is_overflow(thresholds: frozenset[float] | set[float]) -> bool:
    return any(abs(threshold) >= _OVERFLOW for threshold in thresholds)


@cache
def _whose(file: str) -> str:
    """Whether code is the `framework`'s, which exporters know, an installed `library`'s, or the `user`'s own."""
    if file.startswith(("<frozen ", "<eval_with_key>")) or any(map(Path(file).is_relative_to, _FRAMEWORKS)):
        return "framework"
    if not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts):
        return "library"
    return "framework" if Path(file).is_relative_to(sysconfig.get_path("stdlib")) else "user"
