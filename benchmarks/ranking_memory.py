"""Measures the peak memory of a ranking head's training step: top 10 of 100,000 items, batch 256.

    python -m benchmarks.ranking_memory [--mode eager|graph|xla] [--pointer K]

With `--pointer`, the head is a pointer to the top K of 10,000 candidates that the rows share.

A step draws a masked slate, estimates the entropy and takes the gradient of both. The peak is that
of the whole process, TensorFlow included, so each mode needs a process of its own. Linux only.
"""

import argparse
import json
import resource

import numpy as np
import tensorflow as tf

import tf_policy_dists as tpd

ITEMS, TOP_K, BATCH, FEATURES, STEPS = 100_000, 10, 256, 16, 2
CANDIDATES = 10_000


def peak_megabytes():
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mode", choices=["eager", "graph", "xla"], default="graph")
    parser.add_argument("--pointer", type=int, metavar="K")
    options = parser.parse_args()
    mode, size = options.mode, CANDIDATES if options.pointer else ITEMS

    head, features = tpd.RankingHead(size, TOP_K), tf.random.normal([BATCH, FEATURES])
    if options.pointer:
        head = tpd.PointerHead(options.pointer)
        features = [features, tf.random.normal([1, size, FEATURES])]
    mask = tf.constant(np.random.default_rng(0).integers(10, size=[BATCH, size], dtype="u1") > 0)
    head.build(tf.nest.map_structure(lambda x: tuple(x.shape), features))

    def step(features, mask):
        with tf.GradientTape() as tape:
            out = head(features, action_mask=mask)
            entropy = out.get("entropy", out.get("entropy_estimate"))
            loss = tf.reduce_sum(out["total_log_probs"][:, 0] + entropy)
        return tape.gradient(loss, head.trainable_weights)

    run = step if mode == "eager" else tf.function(step, jit_compile=mode == "xla")
    before = peak_megabytes()
    for _ in range(STEPS):
        assert 0 < tf.linalg.global_norm(run(features, mask)) < np.inf
    print(json.dumps({"mode": mode, "before_mb": before, "peak_mb": peak_megabytes()}))


if __name__ == "__main__":
    main()
