"""Times an export as TF Serving runs it, beside the same policy in TensorFlow Probability (TFP).

Each SavedModel has an open batch size, and runs through the C++ loader and `Session::Run`, without
XLA. A request fetches `sample` and `total_log_probs`. TFP's policy is saved by
`tf.saved_model.save`. A small export of ours also stores its weights as constants, and computes
only the outputs that are fetched. So TFP's is timed a second time in that form, to show how much of
the lead is the heads'.

Run it on an idle machine: python -m benchmarks.served
"""

import argparse
import contextlib
import json
import math
import statistics
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

import tf_policy_dists as tpd
from tests.serving.c_api import Session
from tf_policy_dists.serving.export.session_graph import optimize_for_sessions

RESULTS = Path(__file__).parent / "results" / "served.json"
# Branch sizes, or the size of a squashed Gaussian.
WORKLOADS = {
    "6 actions": [6],
    "branches 3, 3, 2": [3, 3, 2],
    "20 branches of 3 to 13": [3 + 5 * i % 11 for i in range(20)],
    "362 actions": [362],
    "squashed Gaussian, 6": 6,
}
BATCHES = [1, 64, 1024]
OBSERVATION_SIZE, HIDDEN_UNITS, SHARE_ALLOWED = 32, 128, 0.7
FETCHED = ["sample", "total_log_probs"]
NAMES = {"network": "network alone", "tfp": "TFP", "tfp_constants": "TFP on constants"}
TURNS, SECONDS_A_TURN = 61, 0.015

tfd = tfp.distributions


def make_models(workload):
    """Our policy, and a model with the same weights that stops at the head's dense product."""
    inputs = {"observation": keras.Input((OBSERVATION_SIZE,), name="observation")}
    features = inputs["observation"]
    for _ in range(2):
        features = keras.layers.Dense(HIDDEN_UNITS, "tanh")(features)
    if isinstance(workload, int):
        head = tpd.GaussianHead(workload, tanh_squash=True, kernel_initializer="glorot_uniform")
    else:
        head = tpd.MultiCategoricalHead(workload, kernel_initializer="glorot_uniform")
        inputs["action_mask"] = keras.Input((sum(workload),), dtype="bool", name="action_mask")
    policy = keras.Model(inputs, head(features, action_mask=inputs.get("action_mask")))
    for weight in policy.weights:
        if weight.ndim == 1:  # Biases start at zero, and a session would optimise those away.
            weight.assign(keras.random.normal(weight.shape, stddev=0.1))
    dense = keras.layers.Dense(head.params_size)
    network = keras.Model(inputs["observation"], dense(features))
    dense.set_weights(head.get_weights())
    return policy, network


def act_with_tfp(params, action_mask, workload):
    """One `Categorical` for each branch, or a normal under `Tanh`."""
    if isinstance(workload, int):
        mu, log_sigma = tf.split(params, 2, -1)
        normal = tfd.Independent(tfd.Normal(mu, tf.exp(tf.clip_by_value(log_sigma, -20, 2))), 1)
        sample, log_prob = tfp.bijectors.Tanh()(normal).experimental_sample_and_log_prob()
    else:
        logits = tf.split(tf.where(action_mask, params, -math.inf), workload, -1)
        branches = [tfd.Categorical(each, dtype=tf.int64) for each in logits]
        actions = [branch.sample() for branch in branches]
        sample = tf.stack(actions, -1)
        log_prob = tf.add_n([each.log_prob(a) for each, a in zip(branches, actions, strict=True)])
    return {"sample": sample, "total_log_probs": log_prob[:, None]}


def start_servers(workload, folder):
    policy, network = make_models(workload)
    specs = {name: tf.TensorSpec(x.shape, x.dtype, name) for name, x in policy.input.items()}

    def serve(name, function, on_constants=False):
        module = tf.Module()
        module.weights = [weight.value for weight in network.weights]
        values = [(weight, weight.numpy()) for weight in network.weights]
        with keras.StatelessScope(values) if on_constants else contextlib.nullcontext():
            signature = tf.function(function, autograph=False).get_concrete_function(specs)
        tf.saved_model.save(module, str(folder / name), signature)
        if on_constants:
            optimize_for_sessions(folder / name)
        return Session(folder / name)

    def tfp_policy(inputs):
        return act_with_tfp(network(inputs["observation"]), inputs.get("action_mask"), workload)

    return {
        "network": serve("network", lambda inputs: {"params": network(inputs["observation"])}),
        "tfp": serve("tfp", tfp_policy),
        "tfp_constants": serve("tfp_constants", tfp_policy, on_constants=True),
        "ours": Session(tpd.export_saved_model(policy, folder / "ours")),
    }


def make_inputs(workload, batch):
    rng = np.random.default_rng(0)
    inputs = {"observation": rng.standard_normal((batch, OBSERVATION_SIZE), np.float32)}
    if not isinstance(workload, int):
        mask = rng.random((batch, sum(workload))) < SHARE_ALLOWED
        one_of_each = rng.integers(workload, size=(batch, len(workload)))
        np.put_along_axis(mask, one_of_each + np.cumsum(workload) - workload, True, 1)
        inputs["action_mask"] = mask
    return inputs


def check_agreement(servers, inputs):
    """Our export must give the log-probs that each policy reports for its own draws."""
    for name in ("tfp", "tfp_constants", "ours"):
        sample, log_prob = servers[name].run("serving_default", inputs, FETCHED).values()
        given = inputs | {"given_action": sample}
        scored = servers["ours"].run("evaluate", given)["total_log_probs"]
        # Near a bound, a rounded tanh no longer says which raw value was drawn.
        is_exact = (np.abs(sample) < 0.999).all(-1) | (sample.dtype == np.int64)
        assert is_exact.mean() > 0.5
        np.testing.assert_allclose(scored[is_exact], log_prob[is_exact], 1e-4, 5e-3, err_msg=name)


def time_in_turns(requests, turns, seconds_a_turn):
    """The median seconds of each request. Taking turns spreads the machine's drift over all."""

    def median_seconds(request):
        times, end = [], time.perf_counter() + seconds_a_turn
        while len(times) < 3 or time.perf_counter() < end:
            start = time.perf_counter()
            request()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    for request in requests.values():
        request()  # The first run optimises the graph.
    rounds = [{name: median_seconds(r) for name, r in requests.items()} for _ in range(turns)]
    return {name: statistics.median(each[name] for each in rounds) for name in requests}


def measure(turns, seconds_a_turn):
    rows = []
    for name, workload in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as folder:
            servers = start_servers(workload, Path(folder))
        check_agreement(servers, make_inputs(workload, 256))
        for batch in BATCHES:
            inputs = make_inputs(workload, batch)
            with contextlib.ExitStack() as stack:
                requests = {}
                for label, server in servers.items():
                    outputs = ["params"] if label == "network" else FETCHED
                    request = server.request("serving_default", inputs, outputs)
                    requests[label] = stack.enter_context(request)
                seconds = time_in_turns(requests, turns, seconds_a_turn)
            rows.append({"workload": name, "batch": batch, "seconds": seconds})
    return rows


def print_table(rows):
    peers = ("tfp", "tfp_constants")
    ratios = {
        peer: [row["seconds"][peer] / row["seconds"]["ours"] for row in rows] for peer in peers
    }
    header = [
        "head",
        "batch",
        *NAMES.values(),
        "ours",
        *(f"{NAMES[peer]} / ours" for peer in peers),
    ]
    print(f"| {' | '.join(header)} |\n" + "| --- " * len(header) + "|")
    for index, row in enumerate(rows):
        cells = [f"{1e6 * row['seconds'][name]:,.0f}" for name in (*NAMES, "ours")]
        cells += [f"{ratios[peer][index]:.2f}" for peer in peers]
        print(f"| {row['workload']} | {row['batch']} | {' | '.join(cells)} |")
    print("\nTimes are median microseconds.")
    for peer in peers:
        mean, worst = statistics.geometric_mean(ratios[peer]), min(ratios[peer])
        print(f"{NAMES[peer]} / ours: geometric mean {mean:.2f}, worst row {worst:.2f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=TURNS)
    parser.add_argument("--output", type=Path, default=RESULTS)
    options = parser.parse_args()
    keras.utils.set_random_seed(0)
    versions = {"tensorflow": tf.__version__, "tensorflow_probability": tfp.__version__}
    results = {"versions": versions, "rows": measure(options.turns, SECONDS_A_TURN)}
    options.output.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    print_table(results["rows"])
