"""The reference as a judge of generated inputs: whether it takes them, and whether its answer is a real one."""

from collections.abc import Collection
from contextlib import ExitStack
from typing import Literal, NamedTuple

import numpy as np

from normcheck.expect.reference import Reference, open_reference, other_reference_hint
from normcheck.plan import Plan
from normcheck.plan.samples import Sample
from normcheck.sandbox.supervision import RunError, RuntimeRaisedError, Supervision
from normcheck.signature import Array, Tensors

# Beyond this, a model has been driven far outside what it was trained on. Masks are as large, but negative.
_HUGE = 1e7
# Below this, a detector has seen nothing, and a wrong device would see nothing either.
_FAINT = 1e-3
_CERTAIN = 0.98


class Flaw(NamedTuple):
    """Why an answer will not do. One that is `mild` is taken if there is no better."""

    kind: Literal["raised", "NaN", "infinite", "empty", "huge", "faint"]
    # The output that has it, or what the reference said.
    subject: str = ""
    mild: bool = False
    log: str = ""

    def __str__(self) -> str:
        return self.subject if self.kind == "raised" else f"gave an output {self.subject!r} that is {self.kind}"


class Reply(NamedTuple):
    outputs: Tensors
    # The worst first.
    flaws: list[Flaw]

    def flaw(self, forgiven: Collection[Flaw] = ()) -> Flaw | None:
        return next((flaw for flaw in self.flaws if flaw not in forgiven), None)

    def dwarfs(self, usual: Tensors) -> bool:
        """Whether an output has blown up, as a generative model's does on some draws and not on others."""
        floats = ((x, usual[name]) for name, x in self.outputs.items() if x.dtype.kind == "f")
        return any(float(x.max(initial=0)) > 100 * max(float(np.abs(own).max(initial=0)), 1) for x, own in floats)


class CannotLoadError(Exception):
    """The reference fails whatever the inputs are."""


class Oracle:
    """A plan's reference, for as long as `stack` lasts. It is started again if derived inputs bring it down."""

    def __init__(self, plan: Plan, supervision: Supervision, stack: ExitStack) -> None:
        self._plan, self._supervision = plan, supervision
        self._stack = stack.enter_context(ExitStack())
        self._reference: Reference | None = None
        self.has_loaded = self.broke_down = False

    def ask(self, sample: Sample) -> Reply:
        try:
            if self._reference is None:
                self._reference = self._stack.enter_context(open_reference(self._plan, self._supervision))
            outputs = self._reference(sample)
        except RuntimeRaisedError as error:
            self.has_loaded |= bool(self._reference and self._reference.is_open)
            # Some runtimes fix the shapes as they load, but none that is a reference for ONNX or PyTorch does.
            if not self.has_loaded and self._plan.reference_model.format.name in ("onnx", "pt2"):
                raise CannotLoadError from None
            return Reply({}, [Flaw("raised", error.message.rstrip("."), log=error.log)])
        except RunError as error:
            if error.outcome == "cancelled":
                raise
            if not sample.derived:
                message = f"No expected outputs, as the reference {error.message}"
                raise RunError("error", message + other_reference_hint(self._plan), error.log) from None
            self._stack.close()
            self._reference, self.broke_down = None, True
            return Reply({}, [Flaw("raised", error.message)])
        self.has_loaded = True
        return Reply(outputs, sorted(_flaws(sample.inputs, outputs), key=lambda flaw: flaw.mild))


def _flaws(inputs: Tensors, outputs: Tensors) -> list[Flaw]:
    floats = {name: x for name, x in outputs.items() if x.dtype.kind == "f" and x.size}
    ends = {name: (x.min(), x.max()) for name, x in floats.items()}
    odd = {name: x for name, x in floats.items() if not np.isfinite(ends[name]).all()}
    has_numbers = any(x.size and (name not in odd or np.isfinite(x).any()) for name, x in outputs.items())
    # An infinity may be a mask, an empty list the right one, and NaN may have come in with the user's tensors.
    flaws = [
        Flaw("NaN", name, has_numbers and any(map(_has_nan, inputs.values())))
        if _has_nan(x)
        else Flaw("infinite", name, has_numbers)
        for name, x in odd.items()
    ]
    if not (has_numbers and any(x.size == 0 for x in inputs.values())):
        flaws += [Flaw("empty", name, has_numbers) for name, x in outputs.items() if not x.size]
    flaws += [
        Flaw("huge", name, mild=True) for name, (_, most) in ends.items() if name not in odd and float(most) > _HUGE
    ]
    others = (x for name, x in outputs.items() if name not in floats)
    is_blank = all(max(-low, high) < _FAINT for low, high in ends.values()) and not any(x.any() for x in others)
    if is_blank or (floats and not odd and all(map(_is_saturated, floats.values()))):
        flaws.append(Flaw("faint", mild=True))
    return flaws


def _is_saturated(array: Array) -> bool:
    """Whether it holds probabilities that are nearly one-hot in every row, and so show little of what came before."""
    if not array.ndim or array.shape[-1] < 2 or array.min() < 0 or not (array.max(-1) > _CERTAIN).all():
        return False
    return bool(np.allclose(array.sum(-1, np.float32), 1, atol=0.01))


def _has_nan(array: Array) -> bool:
    return array.dtype.kind == "f" and bool(np.isnan(array).any())
