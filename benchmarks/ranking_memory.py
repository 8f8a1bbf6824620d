"""Measures the peak memory of a ranking head's training step: top 10 of 100,000 items, batch 256.

    python -m benchmarks.ranking_memory [--mode eager|graph|xla]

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


def peak_megabytes():
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mode", choices=["eager", "graph", "xla"], default="graph")
    mode = parser.parse_args().mode

    head = tpd.RankingHead(ITEMS, TOP_K)
    features = tf.random.normal([BATCH, FEATURES])
    mask = tf.constant(np.random.default_rng(0).integers(10, size=[BATCH, ITEMS], dtype="u1") > 0)
    head.build(features.shape)

    def step(features, mask):
        with tf.GradientTape() as tape:
            out = head(features, action_mask=mask)
            loss = tf.reduce_sum(out["total_log_probs"][:, 0] + out["entropy_estimate"])
        return tape.gradient(loss, head.trainable_weights)

    run = step if mode == "eager" else tf.function(step, jit_compile=mode == "xla")
    before = peak_megabytes()
    for _ in range(STEPS):
        assert 0 < tf.linalg.global_norm(run(features, mask)) < np.inf
    print(json.dumps({"mode": mode, "before_mb": before, "peak_mb": peak_megabytes()}))


if __name__ == "__main__":
    main()
