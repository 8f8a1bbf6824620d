"""How the time and the memory of `evaluate_logs` grow from 1 to 10 million rows.

Run it on an idle machine: python -m benchmarks.logs
"""

import tempfile
import time
import tracemalloc

import keras
import numpy as np

import tf_policy_dists as tpd
from benchmarks.heads_report import print_table

ROWS, FEATURES, ACTIONS = 10_000_000, 8, 10
CASES = {
    "rows": lambda rows: {},
    "rows, with a reward model": lambda rows: {"reward_model": lambda x, a: x[:, 0] * a},
    "episodes of 10, in turn": lambda rows: {"episode": np.arange(rows) // 10},
    "episodes of 10, interleaved": lambda rows: {"episode": np.arange(rows) % (rows // 10)},
}


def main():
    layers = [keras.layers.Dense(64, activation="tanh"), tpd.MultiCategoricalHead([ACTIONS])]
    with tempfile.TemporaryDirectory() as folder:
        model = keras.Sequential([keras.Input((FEATURES,)), *layers])
        policy = tpd.load_policy(tpd.export_saved_model(model, folder))
    rng = np.random.default_rng(0)
    logs = [rng.random((ROWS, FEATURES), np.float32), rng.integers(ACTIONS, size=ROWS)]
    logs += [rng.random(ROWS, np.float32), np.full(ROWS, -np.log(ACTIONS), np.float32)]

    def seconds(rows, options):
        start = time.perf_counter()
        tpd.evaluate_logs(policy, *(column[:rows] for column in logs), **options)
        return time.perf_counter() - start

    table = []
    for name, options in CASES.items():
        _, small, large = (seconds(rows, options(rows)) for rows in (10_000, ROWS // 10, ROWS))
        given = options(ROWS)
        tracemalloc.start()  # It sees NumPy's arrays, and not the one batch inside TensorFlow.
        seconds(ROWS, given)
        table.append(
            [name, f"{large / small:.1f}", f"{tracemalloc.get_traced_memory()[1] / 1e6:.0f}"]
        )
        tracemalloc.stop()
    print_table(["logs", "time grows by", "MB beyond the logs"], table)
    print(f"The logs hold {sum(column.nbytes for column in logs) / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
