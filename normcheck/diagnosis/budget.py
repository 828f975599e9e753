"""Running things within what is left of the diagnosis's time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from normcheck.formats.onnx.cuts import Cut
from normcheck.placement import fallback_reason
from normcheck.sandbox.process import RunError, Supervision
from normcheck.sandbox.session import Session
from normcheck.schema.targets import Target
from normcheck.signature import Tensors
from normcheck.staging import StagedModel
from normcheck.workbench import Workbench


class OutOfTimeError(Exception):
    pass


class Runner:
    """A runtime's failure is a RunError. The end of the time, or a cancellation, is an OutOfTimeError."""

    def __init__(self, supervision: Supervision, seconds: float) -> None:
        self._supervision, self._seconds = supervision, seconds
        self._started = time.monotonic()
        self._deadline = self._started + seconds

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def seconds_left(self) -> float:
        left = self._deadline - time.monotonic()
        if left <= 0 or self._supervision.cancel.is_set():
            raise OutOfTimeError
        return left

    @contextmanager
    def leaving(self, share: float) -> Iterator[None]:
        """Stop early, so that this share of the whole budget is left for later steps."""
        deadline, self._deadline = self._deadline, self._started + self._seconds * (1 - share)
        try:
            yield
        finally:
            self._deadline = deadline

    def whole(self, staged: StagedModel, target: Target, inputs: Tensors, calls: int = 1) -> list[Tensors]:
        """The untouched model."""
        with self._limited() as supervision, Session(target, supervision).started() as session:
            session.open(staged.setup(target))
            answers = [session.infer(inputs) for _ in range(calls)]
            session.close()
            return answers

    def cut(self, bench: Workbench, target: Target, cut: Cut, *, confirm_placement: bool = False) -> Tensors:
        cut.save(bench.path)
        inputs, names = cut.inputs, cut.outputs
        del cut  # its weights need not stay in memory while the child has them too
        with self._limited() as supervision, bench.opened(target, inputs, names, supervision) as session:
            outputs = session.infer(inputs)
            if confirm_placement:
                session.observe()
                if reason := fallback_reason(target, session.environment, allow_partial=True):
                    raise RunError("fallback", reason)
            return outputs

    @contextmanager
    def _limited(self) -> Iterator[Supervision]:
        progress = self._supervision.progress
        try:
            yield replace(
                self._supervision, timeout=self.seconds_left(), progress=lambda step: progress(f"diagnosing: {step}")
            )
        except RunError as error:
            if error.outcome in ("timeout", "cancelled"):
                raise OutOfTimeError from None
            raise
