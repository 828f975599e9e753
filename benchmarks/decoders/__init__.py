"""Verdicts on real language models. FOLDER has what `export.sh` writes."""

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from decoders.variants import ONSET, variant
from normcheck import Options, Run, verify

STEPS = 16
RUNTIMES = ("onnxruntime:cpu", "openvino:cpu")

# It really computes in f16, also where it is a software device.
GPU = "onnxruntime:webgpu,precision=f16"


class Case(NamedTuple):
    name: str
    model: Path
    target: str
    original: Path | None
    must_pass: bool
    # For a planted fault: how many steps after its onset it first bears on the logits.
    delay: int | None = None


def cases(folder: Path) -> Iterator[Case]:
    for family in ("gpt", "smol"):
        f32, stateful = folder / family / "model.onnx", folder / f"{family}_ov/openvino_model.xml"
        for target in RUNTIMES:
            yield Case(f"{family} f32", f32, target, None, True)
            yield Case(f"{family} f16", variant(f32, "f16"), target, None, True)
            for name, must_pass in (("f16", True), ("w8", True), ("w4", False), ("int8", False)):
                yield Case(f"{family} {name} against f32", variant(f32, name), target, f32, must_pass)
            for fault, delay in (("position", 0), ("update", 1), ("mask", 0)):
                yield Case(f"{family} {fault}", variant(f32, fault), target, None, False, delay)
        yield Case(f"{family} bf16", f32, "openvino:cpu,precision=bf16", None, True)
        yield Case(f"{family} stateful against f32", stateful, "openvino:cpu", f32, True)
        yield Case(f"{family} leak", f32, "planted:cpu", None, False)
        yield Case(f"{family} stateful leak", stateful, "planted:cpu", f32, False)
    yield Case("gpt f16", variant(f32 := folder / "gpt/model.onnx", "f16"), GPU, None, True)
    yield Case("gpt f16 against f32", variant(f32, "f16"), GPU, f32, True)
    built, small = folder / "genai/model.onnx", folder / "genai4/model.onnx"
    for target in RUNTIMES:
        yield Case("genai f32 against Optimum's", built, target, folder / "smol/model.onnx", True)
    # OpenVINO cannot load its quantised embedding.
    yield Case("genai int4", small, RUNTIMES[0], None, True)
    yield Case("genai int4 against f32", small, RUNTIMES[0], built, False)


def table(folder: Path, only: Sequence[str]) -> bool:
    right = []
    for case in (case for case in cases(folder) if all(word in f"{case.name} {case.target}" for word in only)):
        # Only the planted faults are diagnosed, as ranking a quantised model's layers takes a minute.
        options = Options(
            generate=STEPS, time=0, diagnose=case.delay is not None, allow_software=True, allow_fallback=True
        )
        os.environ["PLANTED_LEAK"] = "1" * ("leak" in case.name)
        started = time.monotonic()
        [run] = verify(case.model, case.target, reference_model=case.original, options=options).runs
        right.append(_is_right(case, run))
        seconds, verdict = time.monotonic() - started, "right" if right[-1] else "WRONG"
        print(
            f"{verdict} {case.name:28} {case.target:16} {run.outcome:12} {seconds:3.0f} s {_figures(run)}", flush=True
        )
        if not right[-1]:
            print(f"      {run.message}")
    print(f"{sum(right)} of {len(right)} right")
    return all(right)


def _is_right(case: Case, run: Run) -> bool:
    wrong = run.generation and run.generation.first_wrong
    if case.must_pass or not (run.generation and wrong):
        return case.must_pass and run.outcome == "pass"
    if "leak" in case.name:  # the entry that stays is first read by the step after the second prompt
        return (wrong.check, wrong.prompt, wrong.step) == ("repeat", 2, 1)
    return case.delay is None or (wrong.check, wrong.prompt, wrong.position) == ("cache", 1, ONSET + case.delay)


def _figures(run: Run) -> str:
    if not (generation := run.generation):
        return ""
    said = []
    for check in run.checks:
        if floors := [one.floors / one.limits["floors"] for one in check.outputs if one.floors]:
            said.append(f"{check.name} {max(floors):.2f} of its limit")
    if divergence := generation.divergence:
        said.append(f"KL {divergence.kl:.2g}, agreement {divergence.agreement:.0%}")
    if wrong := generation.first_wrong:
        said.append(f"{wrong.check} at prompt {wrong.prompt}, step {wrong.step}")
    return ", ".join([*said, *(run.diagnosis.nodes[:3] if run.diagnosis else ())])
