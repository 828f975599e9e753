"""Expectations and traces made of arrays, with no model and no process."""

from dataclasses import replace

import numpy as np

from normcheck.judge import judge
from normcheck.records.expectation import Expectation, Expected
from normcheck.records.placement import TargetFacts
from normcheck.records.trace import Call, Trace
from normcheck.schema.options import Rule
from normcheck.schema.results import Environment, Host
from normcheck.signature import Signature, TensorInfo

TARGET = TargetFacts("acme:npu", "acme", "npu", "f32", "acme:npu", loose_tensors=False)
REFERENCE = TargetFacts("plain:cpu", "plain", "cpu", "f32", "plain:cpu", loose_tensors=False)
HOST = Host(name="bench", os="Linux", cpu="any", cores=1, python="3", normcheck="0")
Y = np.float32([[1, -2, 3, 4], [5, 6, -7, 8]])


def expecting(*answers, rule=None, stored=False, **changes):
    """One given sample for each answer. An answer is the output `y`, or outputs by name, or a whole `Expected`."""
    samples = [
        answer if isinstance(answer, Expected) else expected(str(number), answer, stored=stored)
        for number, answer in enumerate(answers or (Y, -Y))
    ]
    outputs = {name: TensorInfo.of(name, array) for name, array in samples[0].outputs.items()}
    signature = Signature((TensorInfo("x", "float32", (2, 4)),), tuple(outputs.values()))
    made = Expectation(samples, signature, outputs, rule=Rule(**rule or {}), reference=None if stored else REFERENCE)
    return replace(made, **changes)


def expected(label, answer, stored=False, **changes):
    outputs = answer if isinstance(answer, dict) else {"y": answer}
    return Expected(label, outputs, frozenset(outputs if stored else ()), **changes)


def tracing(expectation, answer=lambda check, label, right: right, seen=None, **changes):
    """The calls that the checks make, on a device whose outputs `answer` gives from the right ones."""
    first, *others = expectation.samples
    given = [sample for sample in others if not sample.derived]
    script = {"first_run": given, "changed_input": [first, given[0]] if given else others, "repeat": [first]}
    finished = [check for check in expectation.checks if check != "signature"]
    asked = [("first_run", first), *((check, sample) for check in finished for sample in script.get(check, ()))]
    calls = [Call(check, one.label, answer(check, one.label, dict(one.outputs))) for check, one in asked]
    target = replace(TARGET, precision=expectation.target_precision)
    observed = {"device": "npu", "precision": target.precision, "placement": {"npu": 3}} | (seen or {})
    environment = Environment(host=HOST, runtime="acme", **observed)
    return replace(Trace(target, environment, calls, finished, expectation.signature), **changes)


def judged(expectation, *answer, **changes):
    return judge(expectation, tracing(expectation, *answer, **changes))


def changing(change, name="y", only=None):
    """An `answer` that is wrong in one output: everywhere, or only in one check or for one sample."""

    def answer(check, label, right):
        return right | {name: change(right[name])} if name in right and only in (None, check, label) else right

    return answer
