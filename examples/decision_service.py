"""A decision service for a simulated shop, from raw features to the next policy.

Each visitor sees one of the 2 to 6 products in stock. The service exports a policy, serves it, logs
what it did, judges a candidate from the logs, trains on them, and exports the next version. The
simulator knows each policy's true revenue, which is printed beside the estimate.
Run it with `python examples/decision_service.py`.
"""

import tempfile

import keras
import numpy as np
import tensorflow as tf

import tf_policy_dists as tpd

SEGMENTS = np.array(["student", "family", "retiree"])
DEVICES = np.array(["phone", "laptop"])
PRODUCTS = np.array(["tea", "café crème", "board game", "headphones", "rucksack", "teapot"])
PRICES = np.array([4.0, 6.0, 18.0, 30.0, 24.0, 15.0])
# The chance that each segment buys each product on a laptop. Only the simulator reads this.
APPEAL = np.array(
    [
        [0.20, 0.60, 0.10, 0.25, 0.10, 0.02],
        [0.30, 0.20, 0.50, 0.03, 0.15, 0.10],
        [0.60, 0.30, 0.05, 0.01, 0.02, 0.45],
    ]
)


def visits(random, count):
    """The features of `count` requests, and the chance [count, 6] that each offer would sell."""
    segment, device = random.integers(3, size=count), random.integers(2, size=count)
    product = random.permuted(np.tile(np.arange(6), (count, 1)), axis=1)
    in_stock = np.arange(6) < random.integers(2, 7, size=(count, 1))  # The rest is padding.
    features = {
        "segment": SEGMENTS[segment],
        "device": DEVICES[device],
        "offers": np.where(in_stock, PRODUCTS[product], ""),
        "prices": np.where(in_stock, PRICES[product], 0).astype("float32"),
        "action_mask": in_stock,
    }
    # On a phone, visitors buy half as often from a price of 20.
    puts_off = (features["device"][:, None] == "phone") & (features["prices"] >= 20)
    return features, APPEAL[segment[:, None], product] * np.where(puts_off, 0.5, 1.0)


def true_revenue(policy):
    """The expected revenue of a visit, over many visits and all the policy's choices."""
    features, chances = visits(np.random.default_rng(1000), 100_000)
    probabilities = np.exp(policy.run(features)["log_probs"])
    return np.mean(np.sum(probabilities * chances * features["prices"], axis=1))


def policy_with(score):
    """A policy that draws an offer from `score(inputs)`, which gives logits [B, N]."""
    inputs = {
        "segment": keras.Input((), dtype="string", name="segment"),
        "device": keras.Input((), dtype="string", name="device"),
        "offers": keras.Input((None,), dtype="string", name="offers"),
        "prices": keras.Input((None,), name="prices"),
        "action_mask": keras.Input((None,), dtype="bool", name="action_mask"),
    }
    outputs = tpd.PointerHead(project=False)(score(inputs), action_mask=inputs["action_mask"])
    return tpd.PolicyModel(keras.Model(inputs, outputs))


def learned_scores(inputs):
    def embed(name, vocabulary):
        index = keras.layers.StringLookup(vocabulary=vocabulary.tolist())(inputs[name])
        return keras.layers.Embedding(len(vocabulary) + 1, 8)(index)

    visitor = embed("segment", SEGMENTS) + embed("device", DEVICES)
    return keras.ops.einsum("be,bne->bn", visitor, embed("offers", PRODUCTS))


def serve(version, features):
    """Answers a batch of requests as TF Serving does: in a session, by signature and input name."""
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        loaded = tf.compat.v1.saved_model.load(session, ["serve"], str(version))
        signature = loaded.signature_def["serving_default"]
        feeds = {info.name: features[name] for name, info in signature.inputs.items()}
        fetches = {name: signature.outputs[name].name for name in ("sample", "log_propensity")}
        return session.run(fetches, feeds)


def log_traffic(version, random, count):
    """Serves `count` visits. Returns their features, actions, revenues and log-propensities."""
    features, chances = visits(random, count)
    reply = serve(version, features)
    shown = np.arange(count), reply["sample"][:, 0]
    revenue = features["prices"][shown] * (random.random(count) < chances[shown])
    return features, reply["sample"], revenue, reply["log_propensity"]


def train(policy, features, actions, revenue, log_propensity):
    def loss(targets, outputs):
        log_prob, extras = outputs["total_log_probs"][:, 0], targets.extras
        return tpd.losses.importance_weighted(log_prob, extras["logged"], extras["gain"], 10.0)

    # Subtracting the mean lowers the variance. The bonus, in units of revenue, keeps the next
    # version exploring, so that its logs can judge other policies.
    extras = {"logged": log_propensity, "gain": revenue - revenue.mean()}
    policy.compile(keras.optimizers.Adam(0.005), loss, entropy_bonus=1.5)
    policy.fit(features, tpd.Targets(actions, extras), batch_size=500, epochs=5, verbose=0)


def judge(name, policy, logs):
    report, truth = tpd.evaluate_logs(policy, *logs), true_revenue(policy)
    print(f"\n{name}\n{report}\nEstimate: {report.snips.value:.2f}. True value: {truth:.2f}.")
    return report, truth


def main(folder, seed=0):
    keras.utils.set_random_seed(seed)
    random = np.random.default_rng(seed)
    policy = policy_with(learned_scores)  # Untrained, it shows each offer about equally often.
    first = tpd.export_saved_model(policy, folder)
    training_logs, test_logs = (log_traffic(first, random, 30_000) for _ in range(2))
    print(f"Version {first.name} earns {test_logs[2].mean():.2f} a visit.", end=" ")
    print(f"True value: {true_revenue(policy):.2f}.")

    by_price = policy_with(lambda inputs: inputs["prices"] / 5)
    results = {"candidate": judge("A candidate that favours dear offers", by_price, test_logs)}

    # On the logs that it was trained on, a policy would look better than it is.
    train(policy, *training_logs)
    results["trained"] = report, _ = judge("The trained policy, on other logs", policy, test_logs)
    if report.snips.low > report.logged.high:
        second = tpd.export_saved_model(policy, folder)
        logs = log_traffic(second, random, 30_000)
        print(f"\nVersion {second.name} is live, and earns {logs[2].mean():.2f} a visit.")
        earlier = tpd.load_policy(first)
        results["first"] = judge("Version 1, on the logs of version 2", earlier, logs)
    return results


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as models:
        main(models)
