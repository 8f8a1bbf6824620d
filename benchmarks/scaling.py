"""How time and peak memory grow with the problem, and what importing the package costs.

Run it on an idle Linux machine: python -m benchmarks.scaling
"""

import gc
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.contenders.worker import Worker
from benchmarks.heads import ROUNDS, SECONDS_A_ROUND
from benchmarks.heads_report import print_table

RAGGED = [2 + i % 15 for i in range(30)]
# What grows tenfold: (workload, batch) before and after.
PAIRS = {
    "batch, 1,024 to 10,240": [(RAGGED, 1024), (RAGGED, 10240)],
    "branches, 30 to 300": [(RAGGED, 1024), (RAGGED * 10, 1024)],
    "actions, 1,000 to 10,000": [([1000], 1024), ([10000], 1024)],
    "candidates, 1,000 to 10,000": [({"candidates": 1000}, 64), ({"candidates": 10_000}, 64)],
    "cells, 20x20 to 64x64": [({"side": 20}, 32), ({"side": 64}, 32)],
}


def _megabytes(field):
    lines = Path("/proc/self/status").read_text(encoding="ascii").splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith(field))


def time_growth(task, pair):
    """The two sizes take turns, so that the machine's drift falls on both."""
    workers = [Worker("ours") for _ in pair]
    for worker, problem in zip(workers, pair, strict=True):
        worker.prepare(task, "XLA", *problem)
    rounds = [[worker.time("XLA", SECONDS_A_ROUND) for worker in workers] for _ in range(ROUNDS)]
    before, after = map(statistics.median, zip(*rounds, strict=True))
    return after / before


def peak_megabytes(task, workload, batch):
    """Above what the idle process holds, inputs included."""
    worker = Worker("ours")
    worker.prepare(task, "XLA", [2], 2)
    idle = _megabytes("VmRSS")
    worker.prepare(task, "XLA", workload, batch)
    return _megabytes("VmHWM") - idle


def import_seconds():
    import keras  # noqa: F401
    import tensorflow  # noqa: F401

    gc.collect()  # Or a pass over TensorFlow's objects may fall due, and take longer than we do.
    start = time.perf_counter()
    from tf_policy_dists import GaussianHead  # noqa: F401

    return time.perf_counter() - start


def in_new_process(function, *arguments):
    command = [sys.executable, "-m", __spec__.name, json.dumps([function.__name__, *arguments])]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def main():
    rows = []
    for name, pair in PAIRS.items():
        for task in ("acting", "training"):
            before, after = (in_new_process(peak_megabytes, task, *problem) for problem in pair)
            growths = in_new_process(time_growth, task, pair), after / before
            rows.append([name, task, *(f"{growth:.1f}" for growth in growths), f"{after:.0f}"])
    print_table(["ten times the", "task", "time grows by", "peak memory grows by", "to MB"], rows)
    seconds = statistics.median(in_new_process(import_seconds) for _ in range(3))
    print(f"Import, after TensorFlow and Keras: {seconds:.2f} s")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        name, *arguments = json.loads(sys.argv[1])
        print(json.dumps(globals()[name](*arguments)))
