"""Each reward signal, and cloning, beside the sparse reward alone, on a lock of ten doors.

    python -m benchmarks.reward_signals [RUN ...] [--seeds SEED ...]

It trains what has no result yet in benchmarks/results/reward_signals, then prints the table. The
measure is the share of the last 100 training episodes that open the lock. The demonstrations are
one perfect episode, in a Minari data set, so this needs the `minari` extra.
"""

import argparse
import os
import statistics
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np

from benchmarks.returns import HERE, SEEDS, results_of, run_missing

KEYS = (2, 0, 1, 1, 3, 0, 2, 3, 1, 0)
TIME_LIMIT, STEPS = 20, 30_000

HYPERPARAMETERS = {
    "ppo": {"batch_size": 64, "buffer_size": 256, "beta": 0.01},
    "sac": {"batch_size": 64, "steps_per_update": 4, "init_entcoef": 0.01, "tau": 0.05},
}
SIGNAL = {"gamma": 0.9, "strength": 0.1, "network_settings": {"hidden_units": 32}}
# For each addition: its key under `reward_signals`, and its options. Cloning is not a signal.
ADDITIONS = {
    "none": None,
    "curiosity": ("curiosity", {"strength": 1.0}),
    "rnd": ("rnd", {"strength": 1.0, "learning_rate": 1e-3}),
    "gail": ("gail", {}),
    "gail_actions_vail": ("gail", {"use_actions": True, "use_vail": True}),
    "cloning": None,
}
RUNS = [f"{algorithm}_{addition}" for algorithm in HYPERPARAMETERS for addition in ADDITIONS]


class Lock(gymnasium.Env):
    """One of four keys opens each door, and any other sends the agent back to the first.

    Only the last door pays, so a random policy is paid about once in 100,000 episodes.
    """

    observation_space = gymnasium.spaces.Discrete(len(KEYS) + 1)
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.door = self.time = 0
        return self.door, {}

    def step(self, action):
        self.door = self.door + 1 if action == KEYS[self.door] else 0
        self.time += 1
        is_open = self.door == len(KEYS)
        return self.door, float(is_open), is_open, self.time == TIME_LIMIT, {}


def write_demonstration(folder):
    import minari

    is_last = [False] * (len(KEYS) - 1) + [True]
    episode = minari.data_collector.EpisodeBuffer(
        observations=np.arange(len(KEYS) + 1),
        actions=np.array(KEYS),
        rewards=list(map(float, is_last)),
        terminations=is_last,
        truncations=[False] * len(KEYS),
    )
    spaces = {"observation_space": Lock.observation_space, "action_space": Lock.action_space}
    # Minari warns of each optional field that is left out, such as the author.
    quietly = warnings.catch_warnings(action="ignore")
    with mock.patch.dict(os.environ, MINARI_DATASETS_PATH=folder), quietly:
        minari.create_dataset_from_buffers("lock-v0", [episode], **spaces)
    return Path(folder, "lock-v0")


def settings_for(name, demo_path):
    algorithm, addition = name.split("_", 1)
    rate = {"learning_rate": 3e-3, "learning_rate_schedule": "constant"}
    behavior = {
        "trainer_type": algorithm,
        "max_steps": STEPS,
        "hyperparameters": HYPERPARAMETERS[algorithm] | rate,
        "network_settings": {"hidden_units": 32, "num_layers": 1},
        "reward_signals": {"extrinsic": {"gamma": 0.9}},
    }
    if addition == "cloning":
        behavior["behavioral_cloning"] = {"demo_path": demo_path, "steps": STEPS // 2}
    elif ADDITIONS[addition]:
        key, options = ADDITIONS[addition]
        demonstrations = {"demo_path": demo_path} if key == "gail" else {}
        behavior["reward_signals"][key] = SIGNAL | options | demonstrations
    return {"defaults": "mlagents", "default_settings": behavior, "env_settings": {"num_envs": 8}}


def run(name, seed):
    import tf_policy_dists as tpd

    class FirstSuccess(tpd.Callback):
        step = None

        def on_episode_end(self, run, episode):
            if episode.reward and self.step is None:
                self.step = run.steps

    first = FirstSuccess()
    with tempfile.TemporaryDirectory() as folder:
        settings = settings_for(name, write_demonstration(folder))
        options = {"results_dir": folder, "export_dir": None, "progress": False}
        trained = tpd.train(Lock, settings, seed=seed, callbacks=[first], **options)["Lock"]
    mean_return = round(statistics.fmean(trained.returns), 2)
    return {"steps": trained.steps, "mean_return": mean_return, "first_success": first.step}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"any of {RUNS}")
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--results", type=Path, default=HERE / "results" / "reward_signals")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(RUNS):
        parser.error(f"unknown names {sorted(unknown)}; choose from {RUNS}")
    run_missing(run, arguments.names or RUNS, arguments.seeds, arguments.results)

    print("| run | steps | share opened, each seed | first opened at step |\n|---|---|---|---|")
    for name in RUNS:
        if runs := results_of(name, arguments.results):
            shares = ", ".join(f"{run['mean_return']:.2f}" for run in runs)
            firsts = ", ".join(str(run["first_success"] or "never") for run in runs)
            print(f"| {name} | {round(runs[0]['steps'], -3):,} | {shares} | {firsts} |")


if __name__ == "__main__":
    main()
