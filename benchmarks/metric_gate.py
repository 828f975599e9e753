"""How often the gate on a metric decides when the true drop is just what is allowed. Each such decision is an error.

python benchmarks/metric_gate.py
"""

import sys
from collections import Counter
from pathlib import Path

import numpy as np

from normcheck.datasets.base import Item
from normcheck.judge.intervals import CountedDrop, SpreadDrop, verdict
from normcheck.judge.tally import Tally
from normcheck.metrics import Answer, load_metric

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.boxes import scenes

RANDOM = np.random.default_rng(0)


def report(what, verdicts):
    counts = Counter(verdicts)
    passed, failed = (counts[one] / counts.total() for one in (True, False))
    print(f"{what:58} {counts.total():6} trials  pass {passed:5.1%}  fail {failed:5.1%}  both {passed + failed:5.1%}")


def counts():
    for samples in (50, 200, 540, 5000, 50_000):
        for gain in (0, 0.002, 0.02):
            trials = RANDOM.multinomial(samples, [gain + 0.01, gain, 0.99 - 2 * gain], 10_000).tolist()
            if samples * gain > 50:  # nearly every trial then needs an interval of its own
                trials = trials[:2000]
            drops = (CountedDrop(lost, gained, samples) for lost, gained, _ in trials)
            report(f"top1, {samples} samples, {gain:.1%} gained", (verdict(drop, 0.01) for drop in drops))


def means():
    shapes = {
        "normal": lambda size: RANDOM.normal(1, 3, size),
        "exponential": lambda size: RANDOM.exponential(size=size),
        "lognormal": lambda size: RANDOM.lognormal(-0.5, 1, size),
        "all in one sample of 50": lambda size: 50.0 * (RANDOM.random(size) < 0.02),
    }
    for name, draw in shapes.items():
        for samples in (20, 200, 2000):
            drops = (SpreadDrop(losses.mean(), losses, samples) for losses in draw((10_000, samples)))
            report(f"a mean, {samples} samples, losses {name}", (verdict(drop, 1) for drop in drops))


def masks(count):
    labels = RANDOM.integers(6, size=(count, 2, 2)).repeat(4, 1).repeat(4, 2)

    def spoilt(masks, share):
        wrong = RANDOM.random(masks.shape) < RANDOM.exponential(share, (count, 1, 1))
        return np.where(wrong, RANDOM.integers(6, size=masks.shape), masks)

    theirs = spoilt(labels, 0.15)
    return list(zip(labels, spoilt(theirs, 0.01), theirs, strict=True))


def boxes(count):
    found, labels = scenes(RANDOM, count, [0, 1, 2])
    moved = [rows + RANDOM.normal(0, [0.5] * 4 + [0.02, 0], rows.shape) for rows in found]
    return list(zip(labels, moved, found, strict=True))


def ratios():
    """The true drop is that of a large population, from which each trial draws."""
    for name, population in (("miou", masks(20_000)), ("map", boxes(20_000))):
        reading = load_metric(name).study([Answer({"y": population[0][2]}, Item(0))], ())

        def result(samples, allowed, name=name, reading=reading):
            tally = Tally(name, (), reading, "the reference", labelled=True)
            for at, (label, ours, theirs) in enumerate(samples):
                tally.update(Item(at, label), ours, theirs)
            return tally.result(allowed)

        true = result(population, None).drop
        for samples in (30, 200):
            draws = RANDOM.integers(len(population), size=(400, samples))
            trials = (result([population[at] for at in draw], true).passed for draw in draws)
            report(f"{name}, {samples} samples, a drop of {true * 100:.1f} points", trials)


for part in sys.argv[1:] or ("counts", "means", "ratios"):
    {"counts": counts, "means": means, "ratios": ratios}[part]()
