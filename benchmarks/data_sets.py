"""Samples a second on a data set, over a hand-written loop's (goal: 0.9), and memory as the data set grows.

    python benchmarks/data_sets.py [speed] [memory]

Both sides read, decode, prepare, infer on ONNX Runtime and count, in fresh processes and in turns. Neither figure has
the start of the process or the loading of the model. The photographs are scikit-learn's two, cropped at random.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from sklearn.datasets import load_sample_images
from trained import resnet18

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import digits

ROUNDS = 5
IMAGENET = ["--image-resize", "256", "--image-mean", "0.485,0.456,0.406", "--image-std", "0.229,0.224,0.225"]
LOOP = """
import sys, time, pathlib, numpy as np, onnxruntime
from PIL import Image
model, folder, is_photo = sys.argv[1], pathlib.Path(sys.argv[2]), sys.argv[3] == "True"
session = onnxruntime.InferenceSession(model)
name, right = session.get_inputs()[0].name, 0
mean, std = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
paths = sorted(folder.glob("*/*"))
started = time.monotonic()
for path in paths:
    if is_photo:
        picture = Image.open(path).convert("RGB")
        picture = picture.resize((256 * picture.width // picture.height, 256), Image.BILINEAR)
        left = round((picture.width - 224) / 2)
        pixels = np.asarray(picture.crop((left, 16, left + 224, 240)), np.float32)
        x = ((pixels / 255 - mean) / std).transpose(2, 0, 1)[None]
    else:
        x = np.asarray(Image.open(path).convert("L"), np.float32)[None, None]
    right += session.run(None, {name: x})[0].argmax() == int(path.parent.name)
print(len(paths) / (time.monotonic() - started), right / len(paths))
"""


def photographs(folder, count, size):
    random, photos = np.random.default_rng(0), load_sample_images().images
    for number in range(count):
        path = folder / str(number % 10) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        left, top = random.integers(140), random.integers(52)
        Image.fromarray(photos[number % 2][top : top + 375, left : left + 500]).resize(size).save(path, quality=90)
    return folder


def repeated(folder, times):
    """The folder with each of its pictures that many times."""
    for path in list(folder.glob("*/*")):
        for copy in range(1, times):
            path.with_stem(f"{path.stem}-{copy}").hardlink_to(path)
    return folder


def normcheck(model, folder, *flags):
    """The run, and the peak memory of the process that reads the data set, in MiB."""
    command = [sys.executable, "-m", "normcheck_cli", "run", model, "--dataset", folder, "--json", "-", *flags]
    command += ["--target", "onnxruntime:cpu", "--checks", "none", "--time", "0"]
    with tempfile.TemporaryFile() as output:
        process, peak = psutil.Popen(command, stdout=output, stderr=subprocess.DEVNULL), 0
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.1)
        output.seek(0)
        return json.load(output)["runs"][0], peak / 2**20


def speed(scratch):
    cases = {
        "ResNet-18, 300 JPEGs of 500x375": (resnet18(), photographs(scratch / "photos", 300, (500, 375)), IMAGENET),
        "a tiny MLP, 10,800 PNGs of 8x8": (
            digits.model(scratch / "mlp.onnx"),
            repeated(digits.class_folders(scratch / "digits"), 20),
            [],
        ),
    }
    for name, (model, folder, flags) in cases.items():
        rates = []
        for _ in range(ROUNDS):
            loop = subprocess.check_output([sys.executable, "-c", LOOP, model, folder, str(bool(flags))], text=True)
            (theirs, accuracy), (run, _) = map(float, loop.split()), normcheck(model, folder, *flags)
            assert run["metrics"][0]["value"] == accuracy
            rates.append((run["dataset"]["samples_per_second"], theirs))
        ratios = sorted(ours / theirs for ours, theirs in rates)
        ours, theirs = (statistics.median(side) for side in zip(*rates, strict=True))
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{name}: {ours:,.0f} a second, the loop {theirs:,.0f}: {statistics.median(ratios):.2f} ({spread})")


def memory(scratch):
    model = digits.model(scratch / "open.onnx", None)
    for times in (10, 100):
        folder = repeated(photographs(scratch / str(times), 500, (96, 96)), times)
        run, peak = normcheck(model, folder)
        print(f"{run['metrics'][0]['samples']:,} pictures: {peak:.0f} MiB")


for part in sys.argv[1:] or ("speed", "memory"):
    with tempfile.TemporaryDirectory() as folder:
        {"speed": speed, "memory": memory}[part](Path(folder))
