"""Returns and training times against ML-Agents 1.1.0, from the same settings files.

    python -m benchmarks.mlagents --peer-python PYTHON
    python -m benchmarks.mlagents --peer-python PYTHON --first-seed --jobs 2
    python -m benchmarks.mlagents --libraries tf_policy_dists --rows memory_ppo
    python -m benchmarks.mlagents --libraries tf_policy_dists --rows group_poca group_ppo
    python -m benchmarks.mlagents --report

ML-Agents needs an environment of its own, with Python 3.10:

    uv venv --python 3.10 .venv-mlagents
    uv pip install --python .venv-mlagents mlagents==1.1.0 torch==2.8.0 "setuptools<80"

A row is a task and an algorithm. Each library trains a row's seeds in one process, on one
thread, with the environment in that process. A run's return is the mean of its last 100 training
episodes, or the mean score of its last 400 games. Its time is the process's CPU time from the call
that starts training to the environment's last step. That covers reading the settings, building,
compiling, acting, learning and the environment, but not imports, the final checkpoint or an export.

The headline compares whole cold runs: each row's first seed, which has a new process. A row's later
seeds show what a sweep gets. Returns are medians over the seeds.
"""

import argparse
import hashlib
import json
import os
import platform
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.mlagents.tasks import BEHAVIOR, TASKS
from benchmarks.mlagents.worker import OURS, PEER
from tf_policy_dists.training.settings.file import load_settings

HERE = Path(__file__).parent
ROWS = [f"{task}_{algorithm}" for task in TASKS for algorithm in ("ppo", "sac")]
ROWS.remove("corner_sac")
ROWS += ["group_poca", "self_play_ppo"]
# Run only by name, and not in the table: it is group_poca with PPO, to show what POCA adds.
CONTROLS = ["group_ppo"]
SEEDS = (1, 2, 3, 4, 5)
# Whether a run on this task has learned by its last step varies much with the seed.
MORE_SEEDS = {"corner_ppo": range(1, 11)}
RETURN_MARGIN, SPEED_TARGET, WORST_TARGET = 0.03, 2.5, 1.0
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def settings_file(row):
    return HERE / "settings" / f"{row}.yaml"


def settings_digest(row):
    """Ties a result to the settings behind it. Comments and line endings don't count."""
    lines = [line for line in settings_file(row).read_text().splitlines() if "#" not in line]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:12]


def result_file(folder, row, library):
    return folder / f"{row}-{library}.json"


def measure(python, library, row, seeds):
    steps = load_settings(settings_file(row), defaults="mlagents").behaviors[BEHAVIOR].max_steps
    arguments = [library, row.rpartition("_")[0], settings_file(row), steps, *seeds]
    done = subprocess.run(
        [python, "-m", "benchmarks.mlagents.worker", *map(str, arguments)],
        cwd=HERE.parents[1],
        env=os.environ | ONE_THREAD,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1]) | {
        "steps": steps,
        "settings": settings_digest(row),
        "machine": {"processor": platform.machine(), "cores": os.cpu_count()},
        # Even CPU time grows when other work shares the cores and their caches.
        "load_average": round(os.getloadavg()[0], 1),
    }


def stored_runs(folder, row, library):
    """A row's runs, the first seed's first. None without a result for the present settings."""
    path = result_file(folder, row, library)
    result = json.loads(path.read_text()) if path.exists() else {}
    return result["runs"] if result.get("settings") == settings_digest(row) else None


def median(runs, key):
    return statistics.median(run[key] for run in runs)


def report(folder):
    """A Markdown table, and how its figures compare with the targets."""
    lines = [
        "| row | return | ML-Agents | CPU s | ML-Agents | times as fast | in the second half "
        "| in later runs |",
        "|---|---|---|---|---|---|---|---|",
    ]
    cold, second_half, later, behind, missing = {}, {}, {}, [], []
    for row in ROWS:
        ours, peer = sides = [stored_runs(folder, row, library) for library in (OURS, PEER)]
        if ours is None or peer is None:
            missing.append(row)
            continue
        cold[row], second_half[row] = (
            peer[0][key] / ours[0][key] for key in ("cpu_seconds", "second_half_cpu_seconds")
        )
        if ours[1:] and peer[1:]:
            later[row] = median(peer[1:], "cpu_seconds") / median(ours[1:], "cpu_seconds")
        # Returns are compared over the seeds that both libraries ran.
        returns = [median(runs[: min(map(len, sides))], "return") for runs in sides]
        if (gap := returns[1] - returns[0]) > RETURN_MARGIN:
            behind.append(f"{row} by {gap:.3f}")
        cells = [f"{x:.3f}" for x in returns] + [f"{runs[0]['cpu_seconds']:.1f}" for runs in sides]
        cells += [f"{x[row]:.1f}" if row in x else "" for x in (cold, second_half, later)]
        lines.append(f"| {' | '.join([row, *cells])} |")
    lines.append("")
    if cold:
        worst = min(cold, key=cold.get)
        lines.append(
            f"Whole cold runs are {statistics.geometric_mean(cold.values()):.2f} times as fast as "
            f"a geometric mean (the target is {SPEED_TARGET:g}), and {cold[worst]:.2f} times in "
            f"the worst row, {worst} (the target is {WORST_TARGET:g})."
        )
    for label, ratios in (("In their second half", second_half), ("In later runs", later)):
        if ratios:
            lines.append(f"{label}: {statistics.geometric_mean(ratios.values()):.2f} times.")
    lines.append(f"Returns over {RETURN_MARGIN} below ML-Agents: {', '.join(behind) or 'none'}.")
    if missing:
        lines.append(f"Not measured with the present settings: {', '.join(missing)}.")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer-python", help="a Python that has mlagents")
    parser.add_argument("--libraries", nargs="+", choices=(OURS, PEER), default=(OURS, PEER))
    parser.add_argument("--rows", nargs="+", choices=ROWS + CONTROLS, default=ROWS, metavar="ROW")
    parser.add_argument("--first-seed", action="store_true", help="run only the cold runs")
    parser.add_argument("--jobs", type=int, default=1, help="how many rows run at a time")
    parser.add_argument("--report", action="store_true", help="only print the stored results")
    parser.add_argument("--output", type=Path, help="by default, a folder in benchmarks/results")
    arguments = parser.parse_args()
    folder = "mlagents_first_seed" if arguments.first_seed else "mlagents"
    arguments.output = arguments.output or HERE.parent / "results" / folder
    libraries = () if arguments.report else arguments.libraries
    if PEER in libraries and not arguments.peer_python:
        parser.error("Running ML-Agents needs --peer-python. See --help for how to install it.")
    pythons = {OURS: sys.executable, PEER: arguments.peer_python}

    def run_row(row):
        seeds = SEEDS[:1] if arguments.first_seed else MORE_SEEDS.get(row, SEEDS)
        for library in libraries:
            result = measure(pythons[library], library, row, seeds)
            print(row, library, [run["return"] for run in result["runs"]], flush=True)
            arguments.output.mkdir(parents=True, exist_ok=True)
            result_file(arguments.output, row, library).write_text(json.dumps(result) + "\n")

    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(run_row, arguments.rows))
    print(report(arguments.output))


if __name__ == "__main__":
    main()
