"""Export bugs, each with no flags: whether it is caught, put at the right step, and given the right module."""

import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import openvino

from normcheck import Options, verify

sys.path.append(str(Path(__file__).parents[2] / "tests"))

from support.export_bugs import BUGS, FAITHFUL, Bug

_FAILURES = ("mismatch", "crash", "unsupported")


def bugs(names: Collection[str] = ()) -> bool:
    """Each bug is in net.onnx. It is checked against the live module, against net.pt2, and as an IR in a chain."""
    caught = placed = runs = named = nameable = alarms = 0
    for name, bug in (BUGS | FAITHFUL).items():
        for way, run, seconds in _runs(bug) if not names or name in names else ():
            found = run.diagnosis
            if name in FAITHFUL:
                alarms += run.outcome != "pass"
                verdict = "right" if run.outcome == "pass" else "FALSE ALARM"
            else:
                is_placed = run.outcome in _FAILURES and bool(found) and found.step == "net.onnx"
                is_named = is_placed and found.module == bug.module
                runs, caught, placed = runs + 1, caught + (run.outcome in _FAILURES), placed + is_placed
                named, nameable = named + bool(is_named and bug.module), nameable + bool(bug.module)
                verdict = "right" if is_named else "OTHER MODULE" if is_placed else "MISSED"
            said = f"{found.message} [{found.source}]" if found else run.message
            print(f"{verdict:12} {name}, {way}: {run.outcome}, {seconds:.0f} s. {said}", flush=True)
    print(
        f"{caught} of {runs} caught, {placed} at the right step, {named} of {nameable} with the right module; ", end=""
    )
    print(f"{alarms} false alarms on the faithful exports")
    return placed == runs and not alarms


def _runs(bug: Bug) -> Iterator[tuple]:
    with tempfile.TemporaryDirectory() as scratch:
        onnx, ir, program = (Path(scratch, f"net.{suffix}") for suffix in ("onnx", "xml", "pt2"))
        bug.save_program(program)
        for tracing in (True,) if bug.needs_tracing else (True, False):
            bug.export(onnx, tracing=tracing)
            ways = {"live module": (onnx, bug.target or "onnxruntime:cpu", bug.original())}
            ways[".pt2"] = onnx, bug.target or "onnxruntime:cpu", program
            # OpenVINO converts no layer that is in training mode.
            with suppress(openvino.frontend.OpConversionFailure):
                openvino.save_model(openvino.convert_model(onnx), ir)
                ways |= {} if bug.target else {"chain": (ir, "openvino:cpu", [onnx, program])}
            for way, (model, target, originals) in ways.items():
                started = time.monotonic()
                [run] = verify(model, target, reference_model=originals, options=Options(time=0)).runs
                yield f"{'tracing' if tracing else 'default'} exporter, {way}", run, time.monotonic() - started
