"""Times one library on request. Requests and replies are lines of JSON."""

import functools
import importlib
import json
import sys

import numpy as np

from benchmarks.contenders.problems import LOOP, make_problem
from benchmarks.timing import median_seconds, seconds_of

PACKAGES = ["tensorflow", "tensorflow_probability", "jax", "distrax", "torch", "stable_baselines3"]
# A call of a loop has fixed costs: its dispatch, and first touching its buffers. So it runs for at
# least this long, and for this many steps unless fewer are already slow.
LEAST_SECONDS, LEAST_STEPS, SLOW_SECONDS = 0.01, 32, 0.1


class Worker:
    def __init__(self, name):
        self.library = importlib.import_module(f"benchmarks.contenders.{name}")
        self.steps = {}

    def modes(self):
        return self.library.MODES

    def versions(self):
        return {name: sys.modules[name].__version__ for name in PACKAGES if name in sys.modules}

    def prepare(self, task, mode, workload, batch):
        """Builds a step. Returns the seconds of its first call and, if training, its log-probs."""
        step = getattr(self.library, task)(make_problem(workload, batch), mode)
        if mode == LOOP:
            return self._prepare_loop(step), None
        self.steps[mode] = step, 1
        first_call = seconds_of(step)
        result = step()
        log_probs = np.asarray(result[0]).ravel().tolist() if task == "training" else None
        return first_call, log_probs

    def _prepare_loop(self, loop):
        count, first_call = 2, seconds_of(loop, 2)
        while min(seconds_of(loop, count), seconds_of(loop, count)) < (
            SLOW_SECONDS if count < LEAST_STEPS else LEAST_SECONDS
        ):
            count *= 2
        assert np.isfinite(loop(count))
        self.steps[LOOP] = functools.partial(loop, count), count
        return first_call

    def time(self, mode, seconds):
        """The median seconds of a step."""
        call, count = self.steps[mode]
        return median_seconds(seconds, call) / count


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr  # Libraries print.
    worker = Worker(sys.argv[1])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(*arguments)), file=replies, flush=True)
