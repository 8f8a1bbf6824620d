"""Returns and training times against ML-Agents 1.1.0, from the same settings files.

    python -m benchmarks.mlagents --peer-python PYTHON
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
"""

import argparse
import hashlib
import json
import os
import platform
import statistics
import subprocess
import sys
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
RETURN_MARGIN, SPEED_TARGET = 0.03, 3.0
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def settings_file(row):
    return HERE / "settings" / f"{row}.yaml"


def settings_digest(row):
    """Ties a result to the settings behind it. Comments and line endings don't count."""
    lines = [line for line in settings_file(row).read_text().splitlines() if "#" not in line]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:12]


def result_file(folder, row, library):
    return folder / f"{row}-{library}.json"


def measure(python, library, row):
    steps = load_settings(settings_file(row), defaults="mlagents").behaviors[BEHAVIOR].max_steps
    arguments = [
        library,
        row.rpartition("_")[0],
        settings_file(row),
        steps,
        *MORE_SEEDS.get(row, SEEDS),
    ]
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


def medians(folder, row, library):
    """The median of each measurement, or None without a result for the present settings."""
    path = result_file(folder, row, library)
    result = json.loads(path.read_text()) if path.exists() else {}
    if result.get("settings") != settings_digest(row):
        return None
    runs = result["runs"]
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def report(folder):
    """A Markdown table of medians over the seeds, and how they compare with the targets."""
    lines = [
        "| row | return | ML-Agents | CPU s | ML-Agents | times as fast | in the second half |",
        "|---|---|---|---|---|---|---|",
    ]
    ratios, behind, missing = [], [], []
    for row in ROWS:
        ours, peer = medians(folder, row, OURS), medians(folder, row, PEER)
        if ours is None or peer is None:
            missing.append(row)
            continue
        ratios.append([peer[key] / ours[key] for key in ("cpu_seconds", "second_half_cpu_seconds")])
        if (gap := peer["return"] - ours["return"]) > RETURN_MARGIN:
            behind.append(f"{row} by {gap:.3f}")
        cells = [f"{side['return']:.3f}" for side in (ours, peer)]
        cells += [f"{x:.1f}" for x in (ours["cpu_seconds"], peer["cpu_seconds"], *ratios[-1])]
        lines.append(f"| {' | '.join([row, *cells])} |")
    lines.append(f"\nMore than {RETURN_MARGIN} below ML-Agents: {', '.join(behind) or 'none'}.")
    if ratios:
        whole, second_half = map(statistics.geometric_mean, zip(*ratios, strict=True))
        lines.append(
            f"Times as fast, as a geometric mean: {whole:.2f} (the target is {SPEED_TARGET:g}), "
            f"and {second_half:.2f} in the second half of a run."
        )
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
    parser.add_argument("--report", action="store_true", help="only print the stored results")
    parser.add_argument("--output", type=Path, default=HERE.parent / "results" / "mlagents")
    arguments = parser.parse_args()
    libraries = () if arguments.report else arguments.libraries
    if PEER in libraries and not arguments.peer_python:
        parser.error("Running ML-Agents needs --peer-python. See --help for how to install it.")
    pythons = {OURS: sys.executable, PEER: arguments.peer_python}
    for row in arguments.rows:
        for library in libraries:
            result = measure(pythons[library], library, row)
            print(row, library, [run["return"] for run in result["runs"]], flush=True)
            arguments.output.mkdir(parents=True, exist_ok=True)
            result_file(arguments.output, row, library).write_text(json.dumps(result) + "\n")
    print(report(arguments.output))


if __name__ == "__main__":
    main()
