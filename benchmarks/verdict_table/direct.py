"""Calls of a runtime with no rule in between. The table's labels rest on these, and never on a verdict."""

import json
import math
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import psutil
from trained import Feed, Trained, plain_session

from normcheck import Options
from normcheck.cache import cache_folder
from normcheck.plan.model import ModelReader, stage
from normcheck.plan.request import make_request
from normcheck.records.placement import TargetFacts, fallback_reason
from normcheck.runtimes.values import as_array
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import RunError, Supervision
from normcheck.schema.targets import Target

Answer: TypeAlias = dict[str, np.ndarray]
_MOST_SECONDS = 40


def plain_answers(model: Path | bytes, feeds: list[Feed]) -> list[Answer]:
    session = plain_session(model)
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, map(as_array, session.run(None, feed)), strict=True)) for feed in feeds]


def distance(got: list[Answer], expected: list[Answer]) -> float:
    """The largest l2_rel of a float output over all the sets. Infinite for another shape, or a value that is lost."""
    largest = 0.0
    for name in (name for name, array in expected[0].items() if array.dtype.kind == "f" and name in got[0]):
        pairs = [(one[name].ravel(), other[name].ravel()) for one, other in zip(got, expected, strict=True)]
        if any(one.size != other.size for one, other in pairs):
            return math.inf
        mine, theirs = (np.concatenate(side).astype(np.float64) for side in zip(*pairs, strict=True))
        share = float(np.linalg.norm(mine - theirs) / np.linalg.norm(theirs))
        largest = max(largest, share if math.isfinite(share) else math.inf)
    return largest


def answers_on(path: Path, target: str, feeds: list[Feed]) -> tuple[list[Answer], float]:
    """A target's answers through its adapter, and the processor seconds of its last call, or `RunError`."""
    request, parsed = make_request(path, [target], Options()), Target.parse(target)
    spec = request.spec
    model = ModelReader(request.locate, {}).read(spec, spec.model, spec.config, spec.external_data).returning([])
    answers, supervision = [], Supervision(timeout=_MOST_SECONDS, allow_software=True)
    with stage(model) as staged, Session(parsed, supervision).started() as session:
        session.open(staged.setup(parsed, model.in_file_order(feeds[0])))
        for feed in feeds:
            before = _processor_seconds()
            answers.append(session.infer(model.in_file_order(feed)))
        seconds = _processor_seconds() - before
        session.observe()
    if reason := fallback_reason(TargetFacts.of(parsed), session.environment):
        raise RunError("fallback", reason)
    return answers, seconds


def _processor_seconds() -> float:
    """Of this process's children. Unlike the clock's, they do not depend on what else the machine is doing."""
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def survey(model: Trained, precision: str, target: str) -> dict[str, Any]:
    """How long a target takes over the model's examples, and how far it is from plain ONNX Runtime's answers."""

    def measure() -> dict[str, Any]:
        try:
            answers, seconds = answers_on(model.file(precision), target, model.examples())
        except RunError as error:
            return {"seconds": _MOST_SECONDS} if error.outcome == "timeout" else {"refusal": error.message}
        files = {"from f32": model.f32(), "from this file": model.file(precision) if precision != "ir" else model.f32()}
        return {"seconds": seconds} | {key: distance(answers, _on_examples(model, path)) for key, path in files.items()}

    return remembered(f"{model.name}.{precision}.{target}", measure)


@lru_cache(2)
def _on_examples(model: Trained, path: Path) -> list[Answer]:
    return plain_answers(path, model.examples())


def remembered(name: str, measure: Callable[[], Any]) -> Any:
    """Keep a measurement beside the models. Delete the folder after a runtime is upgraded."""
    path = cache_folder("benchmarks/labels") / f"{name.replace(':', '-')}.json"
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())
