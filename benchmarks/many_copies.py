"""Warm PPO on many copies of CartPole, against a bare loop over arrays and against rejax.

    python -m benchmarks.many_copies
    python -m benchmarks.many_copies --envpool  # Ours and the bare loop, after: pip install envpool

Policy and critic are each 64-64 tanh. An update takes 32 steps of every copy, for one epoch of four
minibatches. The bare loop uses our head and losses, with no checks, statistics or checkpoints.
rejax compiles its environment into the update. Each runs in its own process, on one core. A figure
is the median of several turns, in steps for each second of CPU time, after two updates of warm-up.
The step in which a copy resets doesn't count.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.peers import add_peer_option, peer_python

HERE = Path(__file__).parent
HORIZON, MINIBATCHES, WIDTH, WARM_UP = 32, 4, 64, 2
RATE, GAMMA, LAMBDA, EPSILON, BETA = 1e-3, 0.99, 0.95, 0.2, 0.01


def cartpoles(copies, envpool):
    if envpool:
        import envpool

        return envpool.make_gymnasium("CartPole-v1", num_envs=copies, num_threads=1, seed=0)
    import gymnasium

    return gymnasium.make_vec("CartPole-v1", copies, vectorization_mode="vector_entry_point")


def ours(copies, updates, envpool):
    """Each contender returns the CPU time and the steps so far, after each update."""
    import tf_policy_dists as tpd

    marks = []

    class Clock(tpd.Callback):
        def on_update(self, run, metrics):
            marks.append((time.process_time(), run.steps))
            if len(marks) == updates:
                run.stop()

    hyperparameters = {
        "buffer_size": HORIZON * copies,
        "batch_size": HORIZON * copies // MINIBATCHES,
        "num_epoch": 1,
        "learning_rate": RATE,
        "lambd": LAMBDA,
        "epsilon": EPSILON,
        "beta": BETA,
    }
    behavior = {
        "max_steps": 10**9,
        "summary_freq": 10**6,
        "checkpoint_interval": 10**9,
        "hyperparameters": hyperparameters,
        "network_settings": {"hidden_units": WIDTH, "num_layers": 2, "activation": "tanh"},
        "reward_signals": {"extrinsic": {"gamma": GAMMA}},
    }
    with tempfile.TemporaryDirectory() as folder:
        tpd.train(
            cartpoles(copies, envpool),
            {"defaults": "mlagents", "default_settings": behavior},
            seed=0,
            results_dir=folder,
            export_dir=None,
            progress=False,
            callbacks=[Clock()],
        )
    return marks


def bare_loop(copies, updates, envpool):
    import keras
    import numpy as np
    import tensorflow as tf

    import tf_policy_dists as tpd

    def network(*last):
        hidden = [keras.layers.Dense(WIDTH, "tanh") for _ in range(2)]
        return keras.Sequential([keras.Input((4,)), *hidden, *last])

    body, critic, head = network(), network(keras.layers.Dense(1)), tpd.MultiCategoricalHead([2])
    head.build((None, WIDTH))
    weights = [*body.trainable_weights, *head.trainable_weights, *critic.trainable_weights]
    optimizer = keras.optimizers.Adam(RATE)
    optimizer.build(weights)

    @tf.function(jit_compile=True)
    def act(x):
        out = head(body(x))
        return out["sample"][:, 0], out["total_log_probs"][:, 0]

    @tf.function(jit_compile=True)
    def update(seen, actions, old, rewards, terminated, truncated, is_real, order):
        values = tf.reshape(critic(tf.reshape(seen, [-1, 4])), [HORIZON + 1, copies])
        advantages = tpd.losses.generalized_advantages(
            rewards, values[:-1], values[1:], terminated, truncated, GAMMA, LAMBDA
        )
        targets = advantages + values[:-1]
        advantages = (advantages - tf.reduce_mean(advantages)) / tf.math.reduce_std(advantages)
        columns = (seen[:-1], actions, old, advantages, targets, is_real)
        columns = [tf.reshape(x, [-1, *x.shape[2:]]) for x in columns]
        for index in tf.range(MINIBATCHES):
            x, action, before, advantage, target, real = (
                tf.gather(x, order[index]) for x in columns
            )
            with tf.GradientTape() as tape:
                out = head(body(x), given_action=action[:, None])
                new = out["total_log_probs"][:, 0]
                loss = tpd.losses.clipped_surrogate(new, before, advantage, EPSILON)
                loss += 0.5 * tpd.losses.value_loss(critic(x)[:, 0], target) - BETA * out["entropy"]
                loss = tf.reduce_mean(loss * real)
            optimizer.apply(tape.gradient(loss, weights), weights)
        return tf.convert_to_tensor(optimizer.iterations)

    envs, random = cartpoles(copies, envpool), np.random.default_rng(0)
    seen = np.empty((HORIZON + 1, copies, 4), np.float32)
    actions = np.empty((HORIZON, copies), np.int64)
    old, rewards, is_real = np.empty((3, HORIZON, copies), np.float32)
    terminated, truncated = np.zeros((2, HORIZON, copies), bool)
    seen[-1], marks, steps = envs.reset()[0], [], 0
    for _ in range(updates):
        seen[0] = seen[-1]
        for t in range(HORIZON):
            is_real[t] = ~(terminated[t - 1] | truncated[t - 1])
            actions[t], old[t] = act(seen[t])
            seen[t + 1], rewards[t], terminated[t], truncated[t], _ = envs.step(actions[t])
        order = random.permutation(HORIZON * copies).reshape(MINIBATCHES, -1)
        update(seen, actions, old, rewards, terminated, truncated, is_real, order).numpy()
        marks.append((time.process_time(), steps := steps + int(is_real.sum())))
    return marks


def rejax(copies, updates, _envpool):
    import jax
    from rejax import PPO

    algorithm = PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (WIDTH, WIDTH)},
        num_envs=copies,
        num_steps=HORIZON,
        num_minibatches=MINIBATCHES,
        num_epochs=1,
        learning_rate=RATE,
    )
    iterate, marks = jax.jit(algorithm.train_iteration), []
    state = algorithm.init_state(jax.random.PRNGKey(0))
    for done in range(1, updates + 1):
        state = jax.block_until_ready(iterate(state))
        marks.append((time.process_time(), done * HORIZON * copies))
    return marks


CONTENDERS = {contender.__name__: contender for contender in (ours, bare_loop, rejax)}


def measure_here(name, copies, arguments):
    if hasattr(os, "sched_setaffinity"):  # The libraries then size their thread pools for one core.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    updates = WARM_UP + max(arguments.steps // (HORIZON * copies), 2)
    marks = CONTENDERS[name](copies, updates, arguments.envpool)
    (start, first), (end, last) = marks[WARM_UP - 1], marks[-1]
    return (last - first) / (end - start)


def measure(python, name, copies):
    command = [python, "-m", "benchmarks.many_copies", *sys.argv[1:], "--child", name, str(copies)]
    done = subprocess.run(command, cwd=HERE.parent, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return float(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_peer_option(parser)
    parser.add_argument("--copies", nargs="+", type=int, default=[256, 1024, 4096])
    parser.add_argument("--steps", type=int, default=2**20, help="how many are timed in a turn")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--envpool", action="store_true", help="step EnvPool's CartPole")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(measure_here(arguments.child[0], int(arguments.child[1]), arguments))
        return
    pythons = dict.fromkeys(["ours", "bare_loop"], sys.executable)
    if not arguments.envpool:
        pythons["rejax"] = peer_python(arguments.peer_python)
    report = {}
    for copies in arguments.copies:
        turns = [
            {name: measure(python, name, copies) for name, python in pythons.items()}
            for _ in range(arguments.turns)
        ]
        rates = {name: statistics.median(turn[name] for turn in turns) for name in pythons}
        ratios = {name: round(rates["ours"] / rates[name], 2) for name in list(rates)[1:]}
        report[copies] = {"steps_per_second": {k: round(x) for k, x in rates.items()}, **ratios}
        print(copies, report[copies], flush=True)
    name = "many_copies_envpool.json" if arguments.envpool else "many_copies.json"
    (HERE / "results" / name).write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
