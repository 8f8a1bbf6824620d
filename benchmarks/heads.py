"""Times the heads beside TensorFlow Probability, Distrax and Stable-Baselines3, and compares their
answers on hard inputs. Run it on an idle machine: python -m benchmarks.heads

The pointer and the grid are timed beside TensorFlow Probability alone. At small batches a call is
mostly its dispatch, so those are also timed as steps of one compiled loop.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks import heads_report
from benchmarks.contenders.problems import LOOP, SET_WORKLOADS, WORKLOADS
from benchmarks.heads_report import store
from benchmarks.peers import add_peer_option, peer_python

ROUNDS, SECONDS_A_ROUND = 21, 0.03
# A contender this much slower than the fastest peer can't matter, and sits out later rounds.
HOPELESS = 4
MOST_ROWS_IN_A_LOOP = 256


class Contender:
    """One library, in a process of its own."""

    def __init__(self, name, python):
        self.name = name
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.contenders.worker", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, *request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        if not reply:
            sys.exit(f"{self.name} failed on {request}.")
        return json.loads(reply)


def prepare(entries, task, workload, batch):
    """Returns each entry's seconds for its first call, once all are seen to compute the same."""
    replies = {
        label: contender.ask("prepare", task, mode, workload, batch)
        for label, (contender, mode) in entries.items()
    }
    for label, (_, log_probs) in replies.items():
        if log_probs and not label.startswith("dense"):
            np.testing.assert_allclose(log_probs, replies["ours XLA"][1], 1e-4, 1e-3, err_msg=label)
    return {label: seconds for label, (seconds, _) in replies.items()}


def time_in_turns(entries):
    """The median seconds of a call. Taking turns spreads the machine's drift over everyone."""
    times, racing = {label: [] for label in entries}, list(entries)
    for _ in range(ROUNDS):
        for label in racing:
            contender, mode = entries[label]
            times[label].append(contender.ask("time", mode, SECONDS_A_ROUND))
        best = min(min(times[label]) for label in times if heads_report.is_peer(label))
        racing = [label for label in racing if min(times[label]) < HOPELESS * best]
    return {label: statistics.median(seconds) for label, seconds in times.items()}


def measure_speed(pythons, cases):
    """`cases` holds the name, the workload and the batch size of each."""
    contenders = [Contender(*each) for each in {"dense": sys.executable, **pythons}.items()]
    entries = {f"{c.name} {mode}": (c, mode) for c in contenders for mode in c.ask("modes")}
    loops = {label: entries.pop(label) for label in list(entries) if label.endswith(LOOP)}
    # This also pays each library's one-off start-up, which is no part of a first call.
    prepare(entries, "acting", [4, 5], 2)
    rows = []
    for name, workload, batch in cases:
        for task in ("training", "acting"):  # Training first: it checks the log-probs.
            print(f"{name}, {task}, batch {batch}", file=sys.stderr)
            first_call = prepare(entries, task, workload, batch)
            row = {"workload": name, "task": task, "batch": batch, "first_call": first_call}
            row["seconds"] = time_in_turns(entries)
            if batch <= MOST_ROWS_IN_A_LOOP:
                prepare(loops, task, workload, batch)
                row["loop_seconds"] = time_in_turns(loops)
            rows.append(row)
    return {"versions": {c.name: c.ask("versions") for c in contenders[1:]}, "rows": rows}


def measure_accuracy(pythons):
    """In fresh processes, so that no setting made for speed changes an answer."""
    return {
        name: json.loads(subprocess.check_output([python, "-m", "benchmarks.accuracy", name]))
        for name, python in pythons.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_peer_option(parser)
    parser.add_argument("--batches", type=int, nargs="+", default=[4096, 256, 1])
    parser.add_argument("--output", type=Path, default=heads_report.RESULTS)
    parser.add_argument("--accuracy-only", action="store_true", help="time and store nothing")
    parser.add_argument("--sets-only", action="store_true", help="only the pointer and the grid")
    options = parser.parse_args()
    # TFP runs on our own TensorFlow: Distrax brings a nightly TFP that would overwrite it.
    pythons = {"ours": sys.executable, "tfp": sys.executable}
    if not options.accuracy_only:
        cases = [(k, x, batch) for k, (x, batches) in SET_WORKLOADS.items() for batch in batches]
        results = measure_speed(pythons, cases)
        store(results, heads_report.beside_for_sets(options.output))
        heads_report.print_speed(results["rows"])
    if not options.sets_only:
        pythons |= dict.fromkeys(["distrax", "sb3"], peer_python(options.peer_python))
        accuracy = measure_accuracy(pythons)
        if not options.accuracy_only:
            cases = [(*entry, batch) for batch in options.batches for entry in WORKLOADS.items()]
            results = {"accuracy": accuracy, **measure_speed(pythons, cases)}
            store(results, options.output)
            heads_report.print_speed(results["rows"])
        heads_report.print_accuracy(accuracy)
