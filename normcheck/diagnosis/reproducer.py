"""The smallest model that shows the fault, in ONNX's test layout, with the command that shows it."""

import hashlib
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from normcheck.cache.blobs import remove_entry
from normcheck.diagnosis.budget import Budget
from normcheck.diagnosis.probes import Probes
from normcheck.errors import InputError
from normcheck.execute import execute
from normcheck.judging import judge_closely
from normcheck.plan import Plan, make_plan
from normcheck.plan.request import make_request
from normcheck.sandbox.supervision import Supervision
from normcheck.schema.options import Options, Rule
from normcheck.schema.results import Diagnosis, Outcome
from normcheck.schema.targets import Target


def write_reproducer(
    diagnosis: Diagnosis, probes: Probes, places: Sequence[int], parent: Path, budget: Budget, supervision: Supervision
) -> None:
    """Write the reproducer under `parent`, and name it in the diagnosis. It must fail again in a fresh process."""
    incident, plan = probes.incident, probes.incident.plan
    limits = {name: value for output in incident.wrong for name, value in plan.spec.rule.limits_for(output).items()}
    rules = [{}, limits] if limits else [{}]
    parent.mkdir(parents=True, exist_ok=True)
    for part in _growing(probes, places):
        with tempfile.TemporaryDirectory(dir=parent, prefix=".partial-") as scratch, suppress(InputError):
            folder = Path(scratch, "case")
            _write_case(probes, part, folder)
            for rule in rules:
                options = Options(
                    rule=Rule.model_validate(rule), time=0, timeout=budget.seconds_left(), **_allowed(plan)
                )
                request = make_request(folder, [str(probes.suspect)], options, custom_ops=plan.model.custom_ops)
                outcome = _outcome(make_plan(request.spec, request.locate), probes.suspect, supervision)
                if outcome == ("crash" if incident.crashed else "mismatch"):
                    _publish(diagnosis, probes, folder, parent, rule)
                    return


def _allowed(plan: Plan) -> dict[str, Any]:
    """The job's flags on where the model may run. Without them, the reproducer would not get to its fault."""
    flags = {"allow_fallback": plan.spec.fallback == "any", "allow_software": plan.spec.allow_software}
    return {name: True for name, given in flags.items() if given}


def _outcome(plan: Plan, target: Target, supervision: Supervision) -> Outcome | None:
    """What the reproducer's reader will get. Its outputs are stored, so it needs no reference."""
    return judge_closely(plan, target, execute(plan, target, supervision), supervision).result.outcome


def _growing(probes: Probes, places: Sequence[int]) -> Iterator[list[int]]:
    """The culprits, then with ever more of what follows: a tiny error may show only once it is magnified."""
    later, count = probes.graph.after(places), 0
    while True:
        yield sorted([*places, *later[:count]])
        if count >= len(later):
            return
        count = 2 * count or 1


def _write_case(probes: Probes, places: list[int], folder: Path) -> None:
    cut = probes.graph.cut(places, probes.graph.leaving(places), probes.values, typed=True)
    cut.save_as_test(folder, probes.values, probes.scratch.path.parent)


def _publish(diagnosis: Diagnosis, probes: Probes, folder: Path, parent: Path, rule: dict[str, float]) -> None:
    plan, target = probes.incident.plan, probes.suspect.without("pool", "index")
    flags = ["--target", str(target), "--time", "0", "--no-diagnose"]
    flags += [word for name, value in rule.items() for word in (f"--{name.replace('_', '-')}", repr(value))]
    flags += [f"--{name.replace('_', '-')}" for name in _allowed(plan)]
    flags += [word for name in plan.model.custom_ops for word in ("--custom-op", f"{name}={name}.so")]
    diagnosis.command = shlex.join(["normcheck", "run", ".", *flags])
    (folder / "README.txt").write_text(
        f"{diagnosis.message}\n\n"
        f"model.onnx is cut from {plan.spec.model_name}. test_data_set_0 holds its inputs, and the outputs that\n"
        f"{probes.trusted} gives. In this folder, run:\n\n    {diagnosis.command}\n",
        encoding="utf-8",
    )
    identity = f"{plan.spec.model_dump_json()} {probes.suspect} {probes.incident.target}"
    place = parent.absolute() / f"{target.runtime}-{target.device}-{hashlib.sha256(identity.encode()).hexdigest()[:10]}"
    remove_entry(place)
    diagnosis.reproducer = str(folder.rename(place))
