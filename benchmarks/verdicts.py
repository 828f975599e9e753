"""How good the default rule and the diagnosis are. Exits with 1 if a part misses its mark.

python benchmarks/verdicts.py table [FOLDER]    false greens and false alarms on trained models, and on real faults
python benchmarks/verdicts.py survey            each target against plain ONNX Runtime, on which the table's labels rest
python benchmarks/verdicts.py faults FOLDER     real faults, against their stored outputs
python benchmarks/verdicts.py planted           one fault at a random node of a trained model
python benchmarks/verdicts.py memory            a diagnosis's peak memory over a plain run's
python benchmarks/verdicts.py exports           faithful exports of trained PyTorch models
python benchmarks/verdicts.py bugs              export bugs, with the step and the module that are named
python benchmarks/verdicts.py layers            an outlier channel or a bad range in one layer, and that layer's rank
python benchmarks/verdicts.py generation FOLDER    language models, as `decoders/export.sh FOLDER` writes them
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import onnx
import psutil
from trained import MODELS, PRECISIONS, minilm, resnet18
from verdict_table import Selection, print_survey, table

from normcheck import Options, verify
from normcheck.formats.onnx.editing import to_ir, varying
from normcheck.formats.onnx.proto import inferred_types

# The tests' runtime that plants a fault, or simulates bfloat16.
PLUGINS = str(Path(__file__).parents[1] / "tests/plugins")
sys.path.append(PLUGINS)
os.environ["PYTHONPATH"] = PLUGINS
MOST_EXTRA_NODES = 2
PARTS = ["table", "survey", "faults", "planted", "memory", "exports", "bugs", "layers", "generation"]


def faults(folder: Path) -> bool:
    good = []
    for file in sorted(folder.glob("*/case.json")):
        case = json.loads(file.read_text())
        [run] = verify(file.parent, f"{case['runtime']}:cpu", options=Options(time=0)).runs
        found, culprits = set(run.diagnosis.nodes if run.diagnosis else ()), set(case["culprits"])
        located = bool(found & culprits) and len(found - culprits) <= MOST_EXTRA_NODES and run.diagnosis.reproducer
        good.append(run.outcome == case["expect"].replace("fail", "mismatch") and (located or not culprits))
        line = f"{file.parent.name} {run.target:16} {run.outcome:9} floors {run.worst_norms().floors or 0:12,.1f}"
        if diagnosis := run.diagnosis:
            line += f"  {diagnosis.cause:6} {len(found & culprits)} of {len(culprits)} culprits,"
            line += f" {len(found - culprits)} extra, {diagnosis.probes} probes, {diagnosis.seconds:.1f} s"
        print(line, flush=True)
    print(f"{sum(map(bool, good))} of {len(good)} right")
    return bool(good) and all(good)


def planted(trials: int, seed: int) -> bool:
    """A node's output is scaled by 1 + d and shifted by d, with d from 0.001 to 0.1 on a log scale."""
    choose, located, slowest = random.Random(seed), 0, 0.0
    candidates = {model: _float_nodes(model) for model in (resnet18(), minilm())}
    for trial in range(trials):
        model = list(candidates)[trial % 2]
        node, size = choose.choice(candidates[model]), 10 ** choose.uniform(-3, -1)
        os.environ["PLANTED"] = json.dumps({node: [1 + size, size]})
        started = time.monotonic()
        [run] = verify(model, "planted:cpu", options=Options(time=0, seed=trial)).runs
        seconds, nodes = time.monotonic() - started, run.diagnosis.nodes if run.diagnosis else []
        hit = run.outcome == "mismatch" and node in nodes and len(nodes) <= 1 + MOST_EXTRA_NODES and seconds < 60
        located, slowest = located + hit, max(slowest, seconds)
        probes = run.diagnosis.probes if run.diagnosis else 0
        print(
            f"{'located' if hit else 'MISSED '} {model.name:14} d={size:.4f} {run.outcome} "
            f"{run.worst_norms().floors or 0:,.0f} floors, {len(nodes)} nodes, "
            f"{probes} probes, {seconds:.0f} s  {node}",
            flush=True,
        )
    print(f"{located} of {trials} located; the slowest whole run took {slowest:.0f} s")
    return located >= 0.95 * trials


def memory() -> bool:
    ratios = []
    for model in (resnet18(), minilm()):
        nodes = _float_nodes(model)
        os.environ["PLANTED"] = json.dumps({nodes[len(nodes) // 2]: [1.1, 0.1]})
        command = [sys.executable, "-m", "normcheck_cli", "run", model, "--target", "planted:cpu", "--time", "0"]
        # The first call only fills the cache, which makes the plain run as small as it gets.
        _, plain, diagnosed = (_peak_mb([*command, *flags]) for flags in (["--no-diagnose"], ["--no-diagnose"], []))
        ratios.append(diagnosed / plain)
        print(f"{model.name:14} plain {plain:.0f} MiB, with diagnosis {diagnosed:.0f} MiB: {ratios[-1]:.2f} times")
    return max(ratios) <= 3


def _peak_mb(command: list[object]) -> float:
    """Of the whole process tree, sampled every 20 ms."""
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(member.memory_info().rss for member in (process, *process.children(recursive=True))))
        time.sleep(0.02)
    return peak / 2**20


def _float_nodes(path: Path) -> list[str]:
    model = onnx.load(path)
    types, changing = inferred_types(model), varying(to_ir(model).graph)
    return [n.name for n in model.graph.node if n.output[0] in changing and types.get(n.output[0]) == "float32"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--model", action="append", default=[], choices=[*MODELS, "tuning", "held out", "none"])
    parser.add_argument("--precision", action="append", default=[], choices=PRECISIONS)
    parser.add_argument("--target", action="append", default=[], help="default: all that open, but the browser and QNN")
    parser.add_argument("--everywhere", action="store_true", help="each planted fault and conversion on every target")
    parser.add_argument("--results", type=Path, help="a JSON Lines file to resume, which several processes may share")
    parser.add_argument("--only", action="append", default=[], help="for generation: the cases that have this word")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    selection = Selection(given.model, given.precision, given.target, given.folder, given.seed, given.everywhere)
    with tempfile.TemporaryDirectory() as scratch:
        parts = {
            "table": lambda: table(selection, given.results or Path(scratch, "results.jsonl")),
            "survey": lambda: print_survey(selection),
            "faults": lambda: faults(given.folder or Path()),
            "planted": lambda: planted(given.trials, given.seed),
            "memory": memory,
            "layers": lambda: import_module("hurt_layers").hurt_layers(given.trials, given.seed),
            "generation": lambda: import_module("decoders").table(given.folder or Path(), given.only),
            # These two need torch and onnxscript, and the first also transformers.
            "exports": lambda: import_module("exports.faithful").faithful(),
            "bugs": lambda: import_module("exports.bugs").bugs(),
        }
        sys.exit(0 if parts[given.part]() else 1)
