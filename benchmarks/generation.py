"""A generation's figures against plain loops. FOLDER has what `decoders/export.sh` writes. Exits with 1 on a miss.

python benchmarks/generation.py speed FOLDER         tokens per second over a hand-written loop's
python benchmarks/generation.py memory FOLDER        peak memory with many steps over that with few
python benchmarks/generation.py perplexity FOLDER    perplexity against the loss that transformers gives
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path
from pydoc_data.topics import topics
from statistics import geometric_mean, median

import numpy as np
import psutil
from decoders.variants import variant

from normcheck import Options, verify

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
PROMPT, STEPS = list(range(300, 316)), 32
NAMES = {"gpt": "distilbert/distilgpt2", "smol": "HuggingFaceTB/SmolLM2-135M-Instruct"}
LOSS = """
import json, math, sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
total = count = 0
for line in open(sys.argv[2]):
    ids = tokenizer(json.loads(line)["text"], return_tensors="pt").input_ids
    with torch.no_grad():
        total += model.float()(ids, labels=ids).loss.item() * (ids.numel() - 1)
    count += ids.numel() - 1
print(math.exp(total / count))
"""


def by_hand(model: Path, runtime: str) -> float:
    """Tokens per second as a user would measure them: the median of three generations after one to warm up."""
    if runtime == "onnxruntime":
        import onnxruntime

        session = onnxruntime.InferenceSession(model)
        shapes = {one.name: one.shape for one in session.get_inputs()}
        call, reset = lambda feed: session.run(None, feed), lambda: None
    else:
        import openvino

        config = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
        compiled = openvino.compile_model(model, "CPU", config)
        request = compiled.create_infer_request()
        shapes = {one.any_name: [size.min_length for size in one.partial_shape] for one in compiled.inputs}
        call, reset = lambda feed: request.infer(feed, share_outputs=True).to_tuple(), request.reset_state
    pasts, speeds = [name for name in shapes if "past" in name], []
    for _ in range(4):
        reset()
        feed = {name: np.zeros((1, shapes[name][1], 0, shapes[name][3]), np.float32) for name in pasts}
        feed |= {"beam_idx": np.zeros(1, np.int32)} if "beam_idx" in shapes else {}
        ids, length, times = np.array([PROMPT]), 0, []
        for _ in range(STEPS):
            feed["position_ids"] = np.arange(length, length := length + ids.size)[None]
            logits, *cache = call(feed | {"input_ids": ids, "attention_mask": np.ones((1, length), np.int64)})
            feed.update(zip(pasts, cache, strict=True))
            ids = logits[:, -1].argmax(-1)[None]
            times.append(time.perf_counter())
        speeds.append((STEPS - 1) / (times[-1] - times[0]))
    return median(speeds[1:])


def speed(folder: Path, scratch: Path, rounds: int) -> bool:
    (prompts := scratch / "prompts.jsonl").write_text(json.dumps(PROMPT))
    options, found = Options(generate=STEPS, checks=[], time=0.01), []
    for family in NAMES:
        onnx, ir = folder / family / "model.onnx", folder / f"{family}_ov/openvino_model.xml"
        for model, runtime in ((onnx, "onnxruntime"), (onnx, "openvino"), (ir, "openvino")):
            ratios = []
            for _ in range(rounds):
                [run] = verify(model, f"{runtime}:cpu", prompts=prompts, options=options).runs
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    ratios.append(run.generation.tokens_per_s / pool.submit(by_hand, model, runtime).result())
            found.append(geometric_mean(ratios))
            print(
                f"{family:5} {model.name:19} {runtime:12} {run.generation.tokens_per_s:5.1f} tokens/s, "
                f"{found[-1]:.3f} of the loop's ({min(ratios):.2f} to {max(ratios):.2f})",
                flush=True,
            )
    return all(abs(ratio - 1) <= 0.05 for ratio in found)


def memory(folder: Path, scratch: Path, rounds: int) -> bool:
    """distilgpt2's logits take 0.19 MiB a step, and its cache 0.035 MiB."""
    peaks = []
    for steps in (200, 800):
        command = [sys.executable, "-m", "normcheck_cli", "run", folder / "gpt/model.onnx", "--target", "openvino:cpu"]
        command += ["--generate", str(steps), "--prompt", "Once upon a time", "--time", "0"]
        environment = os.environ | {"NORMCHECK_CACHE_DIR": str(scratch)}
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment)
        own = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                own = max(own, process.memory_info().rss)
            time.sleep(0.05)
        peaks.append(own / 2**20)
        print(
            f"{steps} steps: exit code {process.returncode}, {peaks[-1]:.0f} MiB in the process that judges", flush=True
        )
    return peaks[1] <= 1.1 * peaks[0]


def perplexity(folder: Path, scratch: Path, rounds: int) -> bool:
    """The texts are paragraphs of Python's reference manual, which comes with it."""
    paragraphs = {" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")}
    texts = sorted(text for text in paragraphs if 300 < len(text) < 600)[::8]
    (data := scratch / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    right = []
    for family, name in NAMES.items():
        theirs = float(subprocess.check_output([folder / "env/bin/python", "-c", LOSS, name, data]))
        f32, options = (
            folder / family / "model.onnx",
            Options(metrics=["perplexity"], checks=[], time=0, diagnose=False),
        )
        for kind, outcome in (("f16", "pass"), ("w8", "pass"), ("w4", "mismatch")):
            [run] = verify(variant(f32, kind), "openvino:cpu", reference_model=f32, dataset=data, options=options).runs
            [metric] = run.metrics
            right.append(run.outcome == outcome and abs(metric.reference / theirs - 1) <= 0.001)
            print(
                f"{family:5} {kind:4} {run.outcome:12} {metric.value:.3f} against {metric.reference:.4f}, and "
                f"transformers' {theirs:.4f}, on {len(texts)} texts",
                flush=True,
            )
    return all(right)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, memory, perplexity)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if parts[given.part](given.folder.absolute(), Path(scratch), given.rounds) else 1)
