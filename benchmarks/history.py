"""The job list and one series over HTTP, with 1 million runs stored against 100,000.

Two services on two Postgres servers take turns at each request, so both feel the same noise. Seeding takes most of the
time, and about 2 GB in the temporary folder.
"""

import argparse
import sys
import time
from contextlib import ExitStack

import httpx
import numpy as np
from seed import MODELS, TARGETS, seeded_postgres, serving

GOAL_MS, GOAL_RATIO = 50, 2


def requests(http: httpx.Client, runs: int) -> dict[str, list[str]]:
    """Paths by kind. The busiest models fill a page at both sizes, so that the answers are equally long."""
    busy, jobs = MODELS[:5], runs // len(TARGETS)
    series = [one["id"] for name in busy for one in http.get("/series", params={"name": name}).json()["series"]]
    return {
        "job list": ["/jobs"],
        "job list, deep page": [f"/jobs?cursor={jobs * share // 20}" for share in range(2, 20)],
        "job list, by name and branch": [f"/jobs?name={name}&branch=main" for name in busy],
        "job list, by label": [f"/jobs?label=team=team-{number}" for number in range(10)],
        "job list, by target and outcome": [f"/jobs?target={target}&outcome=mismatch" for target in TARGETS],
        "job list, by outcome": [
            "/jobs?outcome=mismatch",
            "/jobs?outcome=pass",
            f"/jobs?outcome=pass&name={MODELS[-1]}",
        ],
        "job list, no match": ["/jobs?outcome=crash", "/jobs?target=onnx:cpu", "/jobs?label=a=b", "/jobs?commit=0"],
        "series": [f"/series/{one}" for one in series],
        "series, one branch": [f"/series/{one}?branch=main" for one in series],
    }


def milliseconds(http: httpx.Client, path: str) -> float:
    started = time.perf_counter()
    http.get(path).raise_for_status()
    return (time.perf_counter() - started) * 1000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000, help="the larger size; the smaller is a tenth")
    parser.add_argument("--requests", type=int, default=100, help="of each kind, at each size")
    arguments = parser.parse_args()
    sizes, met = (arguments.runs // 10, arguments.runs), True
    with ExitStack() as stack:
        clients = [stack.enter_context(serving(stack.enter_context(seeded_postgres(runs)))) for runs in sizes]
        kinds = [requests(http, runs) for http, runs in zip(clients, sizes, strict=True)]
        print(f"{'p95 in ms':34}{sizes[0]:>11,}{sizes[1]:>11,}  ratio")
        for kind in kinds[0]:
            sides = [(http, paths[kind]) for http, paths in zip(clients, kinds, strict=True)]
            turns = range(arguments.requests)
            times = [[milliseconds(http, paths[turn % len(paths)]) for http, paths in sides] for turn in turns]
            small, large = np.percentile(times, 95, axis=0)
            good = large < GOAL_MS and large / small <= GOAL_RATIO
            met = met and good
            print(f"{kind:34}{small:11.1f}{large:11.1f}{large / small:7.2f}{'' if good else '  missed'}", flush=True)
    print(f"goal: under {GOAL_MS} ms and at most {GOAL_RATIO}x: {'met' if met else 'missed'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
