"""Measure a model's sensitivity to rounding, on a plain runtime and never on the target."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, replace
from typing import TYPE_CHECKING

import numpy as np

from normcheck.accuracy import floor, jumps
from normcheck.accuracy.floor import Floor
from normcheck.cases import Case
from normcheck.formats import onnx
from normcheck.judge.rules import coarsest
from normcheck.recall import Entry
from normcheck.reference import Truth
from normcheck.sandbox.installed import is_installed
from normcheck.sandbox.process import RunError, RuntimeRaisedError, Supervision
from normcheck.sandbox.session import Session
from normcheck.schema.targets import Target
from normcheck.signature import Tensors
from normcheck.workbench import Workbench

if TYPE_CHECKING:
    from normcheck.formats.onnx.rounding import Traits

_MOST_SECONDS = 180
_LARGE_INPUT = 2**15
_PRECISIONS = {"float16": "f16", "bfloat16": "bf16"}


class UnmeasurableError(Exception):
    pass


@contextmanager
def open_gauge(truth: Truth, target: Target, supervision: Supervision) -> Iterator["Gauge"]:
    """Whatever keeps it from measuring is an UnmeasurableError. `supervision` needs a reuse."""
    plain = (Target.parse(text) for text in onnx.FORMAT.references)
    runtime = next((one for one in plain if is_installed(one) and not one.computes_like(target)), None)
    if truth.reference and str(truth.reference.without("env")) == onnx.FORMAT.references[0]:
        runtime = truth.reference
    if runtime is None:
        raise UnmeasurableError("there is no other plain runtime to measure it on")
    supervision = replace(supervision, timeout=min(supervision.timeout, _MOST_SECONDS))
    try:
        with ExitStack() as stack:
            yield Gauge(truth, runtime, supervision, stack)
    except RunError as error:
        if error.outcome == "cancelled":
            raise
        raise UnmeasurableError(error.message.rstrip(".")) from None


class Gauge:
    def __init__(self, truth: Truth, runtime: Target, supervision: Supervision, stack: ExitStack) -> None:
        self._truth, self._runtime, self._supervision, self._stack = truth, runtime, supervision, stack
        self._bench = stack.enter_context(Workbench(truth.staged))
        self._character: Traits | None = None
        self._opened = False
        self._session = stack.enter_context(Session(runtime, supervision).started())

    def floors(self, case: Case, precision: str) -> dict[str, Floor]:
        """For each float32 output that has one."""
        names = self._truth.names
        entry = Entry(f"floor {precision}", self._truth.staged.plan, self._session, case.inputs)
        rows = entry.read()
        if rows is None:
            try:
                found = self._measure(case.inputs, precision)
            except RuntimeRaisedError:
                if not (case.derived and self._opened):
                    raise
                found = {}
            rows = [np.array(astuple(found[name]) if name in found else [math.nan]) for name in names]
            entry.write(rows)
        return {name: Floor(*map(float, row)) for name, row in zip(names, rows, strict=True) if row.size > 1}

    def reach(self, case: Case, precision: str, names: Sequence[str]) -> dict[str, jumps.Reach]:
        """Empty if nothing in the model can jump."""
        from normcheck.formats.onnx.rounding import Rounding

        character = self._rewritten()
        if not character.jumps:
            return {}
        exact, floors = self._run(Rounding(1, 0).feed(case.inputs)), case.floors.get(precision, {})
        found = {name: jumps.Reach(exact[name], floors.get(name)) for name in names if exact[name].dtype.kind != "U"}
        for trial in jumps.trials(self._effective(precision), quantised=character.quantised):
            outputs = self._run(Rounding(*trial).feed(case.inputs))
            for name, reach in found.items():
                reach.add(outputs[name])
        return found

    def _measure(self, inputs: Tensors, precision: str) -> dict[str, Floor]:
        from normcheck.formats.onnx.rounding import Rounding

        precision = self._effective(precision)
        exact, character = self._run(Rounding(1, 0).feed(inputs)), self._rewritten()
        movements = {name: floor.Movement(x, precision) for name, x in exact.items() if x.dtype == np.float32}
        for trial in floor.trials(precision):
            outputs = self._run(Rounding(*trial).feed(inputs))
            for name, movement in movements.items():
                movement.add(outputs[name])
        large = any(x.size >= _LARGE_INPUT for x in inputs.values())
        # In a quantised model the jumps are the floor: there are too many to tell apart.
        smooth = not character.quantised
        allowed = floor.allowed_floors(
            precision, long_sums=smooth and (character.wide_convolution or (character.reduces and large))
        )
        found = {name: one.floor(allowed, without_jumps=smooth and character.jumps) for name, one in movements.items()}
        return {name: measured for name, measured in found.items() if measured}

    def may_saturate(self) -> bool:
        """Whether the model has 8-bit products whose pairwise sums overflow 16 bits."""
        return self._rewritten().quantised and self._rewritten().full_int8

    def _effective(self, precision: str) -> str:
        return coarsest(precision, *(_PRECISIONS[name] for name in self._rewritten().narrow_types))

    def _rewritten(self) -> "Traits":
        if self._character is None:
            try:
                self._character = self._rewrite()
            except (RunError, UnmeasurableError):
                raise
            except Exception as error:  # ONNX's own tools refuse some models that runtimes accept
                raise UnmeasurableError(f"its graph could not be rewritten: {str(error).strip()[:200]}") from None
        return self._character

    def _rewrite(self) -> "Traits":
        from normcheck.formats.onnx.rounding import TooOldError, write_rounded

        def ask_types(names: list[str]) -> dict[str, str]:
            with self._bench.opened(self._runtime, {}, names, self._supervision) as session:
                return {info.name: info.dtype for info in session.signature().outputs if info.dtype}

        try:
            return write_rounded(self._truth.staged.model, self._bench.path, ask_types)
        except TooOldError as error:
            raise UnmeasurableError(str(error)) from None

    def _run(self, inputs: Tensors) -> Tensors:
        names = self._truth.names
        if not self._opened:
            opened = self._bench.opened(self._runtime, inputs, list(names.values()), self._supervision)
            self._session, self._opened = self._stack.enter_context(opened), True
        outputs = self._session.infer(inputs)
        return {ours: outputs[theirs] for ours, theirs in names.items()}
