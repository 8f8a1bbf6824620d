"""Times an export as TF Serving runs it, beside the same policy in TensorFlow Probability (TFP).

Each SavedModel has an open batch size, and runs through the C++ loader and `Session::Run`, without
XLA. The session has the default options, as TF Serving's has: a thread for each core, both between
ops and within one. A request fetches `sample` and `total_log_probs`. TFP's policy is saved by
`tf.saved_model.save`. A small export of ours also stores its weights as constants, and edits its
graph for sessions. So TFP's is timed a second time in that form, to show how much of the lead is
the heads'. The network alone has that form too.

Run it on an idle machine: python -m benchmarks.served
TensorFlow uses oneDNN on some CPUs only. Set TF_ENABLE_ONEDNN_OPTS to 0 or 1 to choose.
"""

import argparse
import contextlib
import dataclasses
import json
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
from benchmarks.heads_report import print_table, store
from benchmarks.timing import median_seconds
from tests.serving.c_api import Session
from tf_policy_dists.serving.export.session_graph import optimize_for_sessions

RESULTS = Path(__file__).parent / "results" / "served.json"
OBSERVATION_SIZE = 32
FETCHED = ["sample", "total_log_probs"]
PEERS = {"tfp": "TFP", "tfp_constants": "TFP on constants"}
COLUMNS = {"network": "network alone", **PEERS, "ours": "ours", "everything": "ours, every output"}
# Two loads of one export can differ by a third, as they share its ops among threads differently.
LOADS, TURNS, SECONDS_A_TURN = 5, 9, 0.01
WARM_UP_CALLS, MOST_WARM_UP_SECONDS = 200, 0.2


@dataclasses.dataclass(frozen=True)
class Case:
    """A policy, whose one export serves each of `batches`.

    `head` is branch sizes, the size of a squashed Gaussian, or a dict for a pointer or a grid.
    """

    name: str
    head: list | int | dict
    batches: tuple = (1, 64, 1024)
    mask_dtype: str = "float32"
    has_zero_biases: bool = False
    hidden_units: int = 128


HEADS = [
    Case("6 actions", [6]),
    Case("branches 3, 3, 2", [3, 3, 2]),
    Case("20 branches of 3 to 13", [3 + 5 * i % 11 for i in range(20)]),
    Case("362 actions", [362]),
    Case("squashed Gaussian, 6", 6),
]
TABLES = {
    "float masks": HEADS,
    "bool masks": [dataclasses.replace(case, mask_dtype="bool") for case in HEADS[:-1]],
    # As a model has them before training. A session optimises a constant zero away.
    "zero biases": [dataclasses.replace(case, has_zero_biases=True) for case in HEADS],
    # Both sides of each size at which the export's graph changes. A grid's is 256 cells.
    "thresholds": [
        Case("96 actions", [96]),
        Case("97 actions", [97]),
        Case("128 actions", [128]),
        Case("129 actions", [129]),
        Case("200 actions", [200]),
        Case("2,048 actions", [2048], (1, 64)),
        Case("2,049 actions", [2049], (1, 64)),
        Case("7 branches of 3 to 5", [3 + i % 3 for i in range(7)]),
        Case("8 branches of 3 to 5", [3 + i % 3 for i in range(8)]),
        Case("4 branches of 7", [7] * 4),
        Case("4 branches of 8", [8] * 4),
        Case("17 branches of 32", [32] * 17, (1, 64)),
        Case("17 branches of 33", [33] * 17, (1, 64)),
        Case("6 actions, layers of 256", [6], hidden_units=256),
        Case("6 actions, layers of 512", [6], (1, 64), hidden_units=512),
        Case("6 actions, layers of 513", [6], (1, 64), hidden_units=513),
        Case("6 actions, 3.9 MB of weights", [6], (1, 64), hidden_units=992),
        Case("6 actions, 4.2 MB of weights", [6], (1, 64), hidden_units=1024),
        Case("15x17 grid", {"sides": (15, 17)}, (1, 16)),
    ],
    "pointer": [
        Case("10 candidates", {"candidates": 10}),
        Case("300 candidates", {"candidates": 300}, (1, 64)),
        Case("10,000 candidates", {"candidates": 10_000}, (1, 16)),
    ],
    "grid": [Case("16x16 grid", {"sides": (16, 16)}, (1, 16, 64))],
}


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
        case {"sides": sides}:
            cell = tpd.MultiCategoricalHead(CELL_BRANCHES, optional_branches=True, **options)
            widths = {"observation": ITEM_FEATURES, "action_mask": sum(CELL_BRANCHES)}
            shapes = {name: (*sides, width) for name, width in widths.items()}
            return tpd.PerUnitHead(cell, unit_axes=2), CELL_BRANCHES, shapes
    shapes["action_mask"] = (sum(workload),)
    return tpd.MultiCategoricalHead(workload, **options), workload, shapes


def make_models(case):
    """Our policy, and a model with the same weights that stops at the head's dense product."""
    head, _, shapes = make_head(case.head)
    inputs = {
        name: keras.Input(shape, dtype=case.mask_dtype if "mask" in name else None, name=name)
        for name, shape in shapes.items()
    }
    features = inputs["observation"]
    # A grid's network runs for each of its cells, so it is smaller.
    for units in [case.hidden_units] * 2 if features.ndim == 2 else [ITEM_FEATURES]:
        features = keras.layers.Dense(units, "tanh")(features)
    head_inputs = [features, inputs["candidates"]] if "candidates" in inputs else features
    policy = keras.Model(inputs, head(head_inputs, action_mask=inputs.get("action_mask")))
    for weight in policy.weights:
        if weight.ndim == 1 and not case.has_zero_biases:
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
        branches = Branches(params, tf.cast(action_mask, tf.bool), sizes)
        actions = branches.sample()
        sample, log_prob = tf.stack(actions, -1), branches.log_prob(actions)
    return {"sample": sample, "total_log_probs": log_prob[:, None]}


def save_models(case, folder):
    """Returns the folder of each SavedModel."""
    (policy, network), sizes = make_models(case), make_head(case.head)[1]
    specs = {name: tf.TensorSpec(x.shape, x.dtype, name) for name, x in policy.input.items()}

    def save(name, function, on_constants=False):
        module = tf.Module()
        module.weights = [weight.value for weight in network.weights]
        values = [(weight, weight.numpy()) for weight in network.weights]
        with keras.StatelessScope(values) if on_constants else contextlib.nullcontext():
            signature = tf.function(function, autograph=False).get_concrete_function(specs)
        tf.saved_model.save(module, str(folder / name), signature)
        if on_constants:
            optimize_for_sessions(folder / name, has_constant_weights=True)
        return folder / name

    def network_alone(inputs):
        params = network(inputs["observation"])
        if "candidates" in inputs:  # By our pointer's op, which with oneDNN is the faster one.
            factors = {"x": params[:, None], "y": inputs["candidates"]}
            params = tf.raw_ops.BatchMatMulV3(**factors, Tout=tf.float32, adj_y=True)
        return {"params": params}

    def tfp_policy(inputs):
        params = network(inputs["observation"])
        if "candidates" in inputs:
            params = pointer_scores(params, inputs["candidates"])
        return act_with_tfp(params, inputs.get("action_mask"), sizes)

    return {
        "network": save("network", network_alone, on_constants=True),
        "tfp": save("tfp", tfp_policy),
        "tfp_constants": save("tfp_constants", tfp_policy, on_constants=True),
        "ours": tpd.export_saved_model(policy, folder / "ours"),
    }


def make_inputs(case, batch):
    rng = np.random.default_rng(0)
    _, sizes, shapes = make_head(case.head)
    inputs = {
        name: rng.standard_normal([batch, *(size or sizes[0] for size in shape)], np.float32)
        for name, shape in shapes.items()
        if name != "action_mask"
    }
    if sizes:
        _, mask = actions_and_mask(rng, sizes, inputs["observation"].shape[:-1])
        inputs["action_mask"] = mask.astype(case.mask_dtype)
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


def time_in_turns(requests, turns):
    """The median seconds of each request. Taking turns spreads the machine's drift over all."""
    for request in requests.values():
        # The first run optimises the graph. The next hundred tell the session which ops are too
        # quick to hand to another thread.
        request()
        end = time.perf_counter() + MOST_WARM_UP_SECONDS
        for _ in range(WARM_UP_CALLS):
            if time.perf_counter() < end:
                request()
    rounds = [
        {name: median_seconds(SECONDS_A_TURN, r) for name, r in requests.items()}
        for _ in range(turns)
    ]
    return medians(rounds)


def medians(results):
    return {name: statistics.median(each[name] for each in results) for name in results[0]}


def time_servers(servers, inputs, turns):
    fetches = {label: (server, FETCHED) for label, server in servers.items()}
    fetches["network"] = (servers["network"], ["params"])
    every_output = list(servers["ours"].signatures["serving_default"].outputs)
    fetches["everything"] = (servers["ours"], every_output)
    with contextlib.ExitStack() as stack:
        requests = {
            label: stack.enter_context(server.request("serving_default", inputs, outputs))
            for label, (server, outputs) in fetches.items()
        }
        return time_in_turns(requests, turns)


def measure(case, turns):
    """Yields a row for each batch size."""
    with tempfile.TemporaryDirectory() as folder:
        saved = save_models(case, Path(folder))
        loads = [{label: Session(path) for label, path in saved.items()} for _ in range(LOADS)]
    check_agreement(loads[0], make_inputs(case, min(max(case.batches), 256)))
    for batch in case.batches:
        inputs = make_inputs(case, batch)
        seconds = medians([time_servers(servers, inputs, turns) for servers in loads])
        yield {"workload": case.name, "batch": batch, "seconds": seconds}


def report(title, rows):
    def ratio(row, peer):
        return row["seconds"][peer] / row["seconds"]["ours"]

    def cells(row):
        times = [f"{1e6 * row['seconds'][label]:,.0f}" for label in COLUMNS]
        ratios = [f"{ratio(row, peer):.2f}" for peer in PEERS]
        return [row["workload"], str(row["batch"]), *times, *ratios]

    print(f"{title}, in median microseconds:\n")
    header = ["head", "batch", *COLUMNS.values(), *(f"{name} / ours" for name in PEERS.values())]
    print_table(header, map(cells, rows))
    for peer, name in PEERS.items():
        ratios = [ratio(row, peer) for row in rows]
        mean = statistics.geometric_mean(ratios)
        limits = [row["seconds"][peer] / row["seconds"]["network"] for row in rows]
        print(
            f"{name} / ours: geometric mean {mean:.2f}, worst row {min(ratios):.2f}. "
            f"The network alone: {statistics.geometric_mean(limits):.2f}."
        )
    print(flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=TURNS, help="for each load")
    parser.add_argument("--output", type=Path, default=RESULTS)
    parser.add_argument(
        "--tables", nargs="+", choices=TABLES, help="replace only these in --output"
    )
    parser.add_argument("--report", action="store_true", help="only print the tables in --output")
    options = parser.parse_args()
    is_updating = options.tables and options.output.exists()
    tables = {}
    if options.report or is_updating:
        tables = json.loads(options.output.read_text("utf-8"))["tables"]
    if options.report:
        for title, rows in tables.items():
            report(title, rows)
        parser.exit()
    keras.utils.set_random_seed(0)
    for title in options.tables or TABLES:
        tables[title] = [row for case in TABLES[title] for row in measure(case, options.turns)]
        report(title, tables[title])
    versions = {"tensorflow": tf.__version__, "tensorflow_probability": tfp.__version__}
    store({"versions": versions, "tables": tables}, options.output)
