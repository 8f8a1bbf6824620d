"""State-dependent exploration beside the plain Gaussian on MountainCarContinuous-v0, three seeds.

    python -m benchmarks.exploration [POLICY ...] [--seeds SEED ...]

It trains what has no result yet in benchmarks/results/exploration, then prints the table. Every
policy is squashed, and gets 20,000 steps of PPO with settings/mountain_car.yaml. It is judged by
its export's greedy actions over 20 episodes, which start from the seeds 1000 to 1019.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from ruamel.yaml import YAML

from benchmarks.returns import FIRST_EPISODE_SEED, HERE, SEEDS, results_of, run_missing

ENV, EPISODES, TARGET = "MountainCarContinuous-v0", 20, 88
WIDE = {"class_name": "Constant", "config": {"value": 1.5}}
# What each policy changes in `network_settings`. State-dependent noise starts with a sigma near
# 3.5, so the wide Gaussian, with 4.5, tells the size of the noise from its persistence.
POLICIES = {
    "state_dependent": {},
    "gaussian": {"head": {"family": "gaussian"}, "seed_hold_steps": 1},
    "wide_gaussian": {
        "head": {"family": "gaussian", "log_sigma_initializer": WIDE},
        "seed_hold_steps": 1,
    },
}


def run(name, seed):
    import tf_policy_dists as tpd

    config = YAML(typ="safe").load(HERE / "settings" / "mountain_car.yaml")
    config["default_settings"]["network_settings"] |= POLICIES[name]
    with tempfile.TemporaryDirectory() as folder:
        folders = {"results_dir": folder, "export_dir": Path(folder, "exports")}
        trained = tpd.train(ENV, config, seed=seed, progress=False, **folders)[ENV]
        returns = tpd.evaluate(trained.export_path, ENV, EPISODES, seed=FIRST_EPISODE_SEED)
    return {"steps": trained.steps, "mean_return": round(statistics.fmean(returns), 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"any of {list(POLICIES)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--results", type=Path, default=HERE / "results" / "exploration")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(POLICIES):
        parser.error(f"unknown names {sorted(unknown)}; choose from {list(POLICIES)}")
    run_missing(run, arguments.names or POLICIES, arguments.seeds, arguments.results)

    print(f"| policy | steps | median return (target {TARGET}) | each seed |\n|---|---|---|---|")
    for name in POLICIES:
        if runs := results_of(name, arguments.results):
            means = [run["mean_return"] for run in runs]
            each = ", ".join(f"{mean:.1f}" for mean in means)
            print(f"| {name} | {runs[0]['steps']:,} | {statistics.median(means):.1f} | {each} |")


if __name__ == "__main__":
    main()
