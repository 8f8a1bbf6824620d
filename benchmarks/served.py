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
import statistics
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

import tf_policy_dists as tpd
from benchmarks.contenders.problems import CELL_BRANCHES, ITEM_FEATURES, actions_and_mask
from benchmarks.contenders.tensorflow_steps import pointer_scores
from benchmarks.contenders.tfp import Branches, squashed_draw
from benchmarks.heads_report import beside_for_sets, store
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
# These have a table of their own, each with its batch sizes. One export serves every size.
SET_WORKLOADS = {
    "pointer, 10 candidates": ({"candidates": 10}, [1, 64, 1024]),
    "pointer, 300 candidates": ({"candidates": 300}, [1, 64]),
    "pointer, 10,000 candidates": ({"candidates": 10_000}, [1, 16]),
    "16x16 grid": ({"side": 16}, [1, 16, 64]),
}
OBSERVATION_SIZE, HIDDEN_UNITS = 32, 128
FETCHED = ["sample", "total_log_probs"]
NAMES = {"network": "network alone", "tfp": "TFP", "tfp_constants": "TFP on constants"}
TURNS, SECONDS_A_TURN = 61, 0.015


def make_head(workload):
    """The head, the branches for TFP, and the shapes of the inputs without their batch axis."""
    options = {"kernel_initializer": "glorot_uniform"}
    shapes = {"observation": (OBSERVATION_SIZE,)}
    match workload:
        case int(size):
            return tpd.GaussianHead(size, tanh_squash=True, **options), None, shapes
        case {"candidates": count}:
            shapes |= {"candidates": (None, ITEM_FEATURES), "action_mask": (None,)}
            return tpd.PointerHead(**options), [count], shapes
        case {"side": side}:
            cell = tpd.MultiCategoricalHead(CELL_BRANCHES, optional_branches=True, **options)
            widths = {"observation": ITEM_FEATURES, "action_mask": sum(CELL_BRANCHES)}
            shapes = {name: (side, side, width) for name, width in widths.items()}
            return tpd.PerUnitHead(cell, unit_axes=2), CELL_BRANCHES, shapes
    shapes["action_mask"] = (sum(workload),)
    return tpd.MultiCategoricalHead(workload, **options), workload, shapes


def make_models(workload):
    """Our policy, and a model with the same weights that stops at the head's dense product."""
    head, _, shapes = make_head(workload)
    inputs = {
        name: keras.Input(shape, dtype="bool" if name == "action_mask" else None, name=name)
        for name, shape in shapes.items()
    }
    features = inputs["observation"]
    # A grid's network runs for each of its cells, so it is smaller.
    for units in [HIDDEN_UNITS] * 2 if features.ndim == 2 else [ITEM_FEATURES]:
        features = keras.layers.Dense(units, "tanh")(features)
    head_inputs = [features, inputs["candidates"]] if "candidates" in inputs else features
    policy = keras.Model(inputs, head(head_inputs, action_mask=inputs.get("action_mask")))
    for weight in policy.weights:
        if weight.ndim == 1:  # Biases start at zero, and a session would optimise those away.
            weight.assign(keras.random.normal(weight.shape, stddev=0.1))
    dense = keras.layers.Dense(head.projection_size)
    network = keras.Model(inputs["observation"], dense(features))
    dense.set_weights(head.get_weights())
    return policy, network


def act_with_tfp(params, action_mask, sizes):
    """One `Categorical` for each branch, or a normal under `Tanh`."""
    if sizes is None:
        sample, log_prob = squashed_draw(params)
    else:
        branches = Branches(params, action_mask, sizes)
        actions = branches.sample()
        sample, log_prob = tf.stack(actions, -1), branches.log_prob(actions)
    return {"sample": sample, "total_log_probs": log_prob[:, None]}


def start_servers(workload, folder):
    (policy, network), sizes = make_models(workload), make_head(workload)[1]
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

    def params(inputs):
        product = network(inputs["observation"])
        return pointer_scores(product, inputs["candidates"]) if "candidates" in inputs else product

    def tfp_policy(inputs):
        return act_with_tfp(params(inputs), inputs.get("action_mask"), sizes)

    return {
        "network": serve("network", lambda inputs: {"params": params(inputs)}),
        "tfp": serve("tfp", tfp_policy),
        "tfp_constants": serve("tfp_constants", tfp_policy, on_constants=True),
        "ours": Session(tpd.export_saved_model(policy, folder / "ours")),
    }


def make_inputs(workload, batch):
    rng = np.random.default_rng(0)
    _, sizes, shapes = make_head(workload)
    inputs = {
        name: rng.standard_normal([batch, *(size or sizes[0] for size in shape)], np.float32)
        for name, shape in shapes.items()
        if name != "action_mask"
    }
    if sizes:
        inputs["action_mask"] = actions_and_mask(rng, sizes, inputs["observation"].shape[:-1])[1]
    return inputs


def check_agreement(servers, inputs):
    """Our export must give the log-probs that each policy reports for its own draws."""
    for name in ("tfp", "tfp_constants", "ours"):
        sample, log_prob = servers[name].run("serving_default", inputs, FETCHED).values()
        given = inputs | {"given_action": sample}
        scored = servers["ours"].run("evaluate", given)["total_log_probs"]
        # Near a bound, a rounded tanh no longer says which raw value was drawn.
        is_exact = (np.abs(sample) < 0.999).reshape(len(sample), -1).all(-1) | (
            sample.dtype == np.int64
        )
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


def measure(workloads, turns, seconds_a_turn):
    rows = []
    for name, (workload, batches) in workloads.items():
        with tempfile.TemporaryDirectory() as folder:
            servers = start_servers(workload, Path(folder))
        check_agreement(servers, make_inputs(workload, min(max(batches), 256)))
        for batch in batches:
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
    parser.add_argument("--sets-only", action="store_true", help="only the pointer and the grid")
    options = parser.parse_args()
    keras.utils.set_random_seed(0)
    versions = {"tensorflow": tf.__version__, "tensorflow_probability": tfp.__version__}
    tables = {beside_for_sets(options.output): SET_WORKLOADS}
    if not options.sets_only:
        tables[options.output] = {name: (each, BATCHES) for name, each in WORKLOADS.items()}
    for path, workloads in tables.items():
        rows = measure(workloads, options.turns, SECONDS_A_TURN)
        store({"versions": versions, "rows": rows}, path)
        print_table(rows)
