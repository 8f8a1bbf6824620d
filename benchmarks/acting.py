"""Times `policy.act` on one observation, in each format, against Stable-Baselines3's `predict`.

    python -m benchmarks.acting

Both sides sample from one network: 17 inputs, two tanh layers of 64 and a Gaussian over 6 actions.
The weights are Stable-Baselines3's own, and the greedy actions must agree before timing starts.
The contenders take turns in short rounds, so that a busy machine slows all of them alike.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.peers import add_peer_option, peer_python
from benchmarks.timing import median_seconds

OBSERVATION = np.linspace(-1, 1, 17)  # float64, as MuJoCo environments give it
ACTION_SIZE = 6
ROUND_SECONDS = 0.1
PEER = "Stable-Baselines3"


def median_microseconds(act):
    return 1e6 * median_seconds(ROUND_SECONDS, act, OBSERVATION)


def serve_peer():
    """Prints the peer's network, then times one round for each line on standard input."""
    import stable_baselines3
    import torch
    from gymnasium.spaces import Box
    from stable_baselines3.common.policies import ActorCriticPolicy

    torch.set_num_threads(1)  # Its fastest setting for one observation.
    observations = Box(-np.inf, np.inf, OBSERVATION.shape, np.float64)
    policy = ActorCriticPolicy(observations, Box(-1, 1, (ACTION_SIZE,)), lambda _: 0.0)
    layers = [*policy.mlp_extractor.policy_net[::2], policy.action_net]
    network = {
        "weights": [[layer.weight.T.tolist(), layer.bias.tolist()] for layer in layers],
        "greedy_action": policy.predict(OBSERVATION, deterministic=True)[0].tolist(),
        "versions": {
            "stable-baselines3": stable_baselines3.__version__,
            "torch": torch.__version__,
        },
    }
    print(json.dumps(network), flush=True)
    for _ in sys.stdin:
        print(median_microseconds(policy.predict), flush=True)


def load_our_policies(weights, folder):
    import keras

    import tf_policy_dists as tpd

    layers = [
        keras.layers.Dense(64, "tanh"),
        keras.layers.Dense(64, "tanh"),
        tpd.GaussianHead(ACTION_SIZE, condition_sigma=False),
    ]
    model = keras.Sequential([keras.Input(OBSERVATION.shape), *layers])
    for layer, (kernel, bias) in zip(layers, weights, strict=True):
        layer.kernel.assign(np.float32(kernel))
        layer.bias.assign(np.float32(bias))
    return {
        "LiteRT": tpd.load_policy(tpd.export_litert(model, folder / "policy.tflite")),
        "ONNX": tpd.load_policy(tpd.export_onnx(model, folder / "policy.onnx")),
        "SavedModel": tpd.load_policy(tpd.export_saved_model(model, folder / "saved_model")),
    }


def network_alone(folder):
    """The limit for ONNX: the same runtime, on the part of the file that computes `params`."""
    from tf_policy_dists.serving.runtime.onnx import OnnxRuntime

    file = folder / "policy.onnx"
    runtime = OnnxRuntime(file.read_bytes(), file)
    inputs = {"observation": np.float32([OBSERVATION]), "deterministic": np.zeros(1, bool)}
    return lambda _: runtime.run(inputs, ["params"])


def compare(python, rounds):
    command = [python, "-m", "benchmarks.acting", "--as-peer"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as peer, tempfile.TemporaryDirectory() as folder:
        if not (first_line := peer.stdout.readline()):
            sys.exit(f"{python} could not run {PEER}. Pass one that can as --peer-python.")
        network = json.loads(first_line)
        policies = load_our_policies(network["weights"], Path(folder))
        for policy in policies.values():
            greedy_action = policy.act(OBSERVATION, deterministic=True)
            np.testing.assert_allclose(greedy_action, network["greedy_action"], atol=1e-5)
        calls = {name: policy.act for name, policy in policies.items()}
        calls["ONNX, network alone"] = network_alone(Path(folder))
        timings = {name: [] for name in (PEER, *calls)}
        for _ in range(rounds):
            print(file=peer.stdin, flush=True)
            timings[PEER].append(float(peer.stdout.readline()))
            for name, call in calls.items():
                timings[name].append(median_microseconds(call))
    medians = {name: statistics.median(values) for name, values in timings.items()}
    ours = ("tensorflow", "ai-edge-litert", "onnxruntime")
    return {
        "machine": f"{platform.machine()}, {os.cpu_count()} cores",
        "versions": network["versions"] | {name: importlib.metadata.version(name) for name in ours},
        "rounds": rounds,
        "median_microseconds": {name: round(value, 1) for name, value in medians.items()},
        "times_faster": {name: round(medians[PEER] / medians[name], 2) for name in calls},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_peer_option(parser)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--output", type=Path, help="also write the result to this JSON file")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_peer:
        serve_peer()
        return
    result = json.dumps(compare(peer_python(arguments.peer_python), arguments.rounds), indent=2)
    print(result)
    if arguments.output:
        arguments.output.write_text(result + "\n")


if __name__ == "__main__":
    main()
