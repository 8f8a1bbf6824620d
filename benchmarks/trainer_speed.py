"""Training speed against Stable-Baselines3 and SBX, and memory over long and repeated runs.

    python -m benchmarks.trainer_speed
    python -m benchmarks.trainer_speed --memory --ppo-steps 20480

Each library trains in a process of its own, on one environment, with the same networks and
settings. The clock starts after the imports, so it covers building and compiling. Ours also covers
a checkpoint, but no export.
"""

import argparse
import importlib
import importlib.metadata
import json
import os
import platform
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.peers import add_peer_option, peer_python

HERE = Path(__file__).parent
OURS = "tf_policy_dists"
PEERS = {"stable_baselines3": "stable-baselines3", "sbx": "sbx-rl"}
ENVIRONMENTS = {"ppo": "CartPole-v1", "sac": "Pendulum-v1"}
# How many runs one process makes in the search for a leak, and the steps of each.
REPEATS, REPEATED_STEPS = 6, {"ppo": 2048, "sac": 260}


def our_training(algorithm, steps):
    from tf_policy_dists import train

    def run():
        with tempfile.TemporaryDirectory() as folder:
            train(
                ENVIRONMENTS[algorithm],
                HERE / "settings" / f"speed_{algorithm}.yaml",
                max_steps=steps,
                seed=0,
                results_dir=Path(folder, "results"),
                export_dir=None,  # The peers export nothing.
                progress=False,
            )

    return run


def peer_training(library, algorithm, steps):
    trainer = getattr(importlib.import_module(library), algorithm.upper())
    options = {"learning_starts": 256} if algorithm == "sac" else {}
    return lambda: trainer("MlpPolicy", ENVIRONMENTS[algorithm], seed=0, **options).learn(steps)


def resident_megabytes():
    """The process's size now, on Linux. Its peak would hide growth below the first run's."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() // 2**20


def measure_here(library, algorithm, steps, repeats):
    """Times the last of `repeats` runs, and notes the process's resident memory after each."""
    is_ours = library == OURS
    run = our_training(algorithm, steps) if is_ours else peer_training(library, algorithm, steps)
    residents = []
    for _ in range(repeats):
        wall, cpu = time.perf_counter(), time.process_time()
        run()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        if repeats > 1:
            residents.append(resident_megabytes())
    row = {
        "library": library,
        "version": importlib.metadata.version(PEERS.get(library, "tensorflow")),
        "algorithm": algorithm,
        "steps": steps,
        "seconds": round(wall, 2),
        "cpu_seconds": round(cpu, 2),
        "steps_per_second": round(steps / wall, 1),
        "peak_memory_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }
    return row | ({"resident_mb_after_each_run": residents} if residents else {})


def measure(python, library, algorithm, steps, repeats=1):
    command = [python, "-m", "benchmarks.trainer_speed", "--child", library, algorithm]
    command += [str(steps), str(repeats)]
    done = subprocess.run(command, cwd=HERE.parent, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    row = json.loads(done.stdout.splitlines()[-1])
    print(row, flush=True)
    return row


def compare_speed(arguments):
    report = {"runs": [], "ratio_to_faster_peer": {}}
    table = ["| task | ours | SB3 | SBX | ours / faster peer |", "|---|---|---|---|---|"]
    python = peer_python(arguments.peer_python)
    for algorithm in arguments.algorithms:
        steps = getattr(arguments, f"{algorithm}_steps")
        # This order runs ours next to SBX, so that a machine whose speed drifts treats them alike.
        peers = [measure(python, peer, algorithm, steps) for peer in PEERS]
        ours = measure(sys.executable, OURS, algorithm, steps)
        report["runs"] += [ours, *peers]
        ratio = min(peer["seconds"] for peer in peers) / ours["seconds"]
        report["ratio_to_faster_peer"][algorithm] = round(ratio, 2)
        task = f"{algorithm.upper()}, {ENVIRONMENTS[algorithm]}, {steps:,} steps"
        rates = " | ".join(f"{run['steps_per_second']:,.0f}" for run in (ours, *peers))
        table.append(f"| {task} | {rates} | {ratio:.2f} |")
    print("Steps a second:", *table, sep="\n")
    return report


def compare_memory(arguments):
    steps = arguments.ppo_steps
    runs = [measure(sys.executable, OURS, "ppo", count) for count in (steps, 10 * steps)]
    lines = [
        f"PPO peaked at {run['peak_memory_mb']} MB over {run['steps']:,} steps." for run in runs
    ]
    for algorithm in arguments.algorithms:
        runs.append(measure(sys.executable, OURS, algorithm, REPEATED_STEPS[algorithm], REPEATS))
        # Only the first run compiles, and it leaves memory that the second gives back.
        _, second, *_, last = runs[-1]["resident_mb_after_each_run"]
        growth = (last - second) / (REPEATS - 2)
        lines.append(f"Each further {algorithm.upper()} run in one process added {growth:.1f} MB.")
    print(*lines, sep="\n")
    return {"runs": runs}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_peer_option(parser)
    parser.add_argument("--memory", action="store_true", help="measure memory, not speed")
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    parser.add_argument("--algorithms", nargs="+", choices=ENVIRONMENTS, default=list(ENVIRONMENTS))
    parser.add_argument("--ppo-steps", type=int, default=49 * 2048, help="a multiple of 2048")
    parser.add_argument("--sac-steps", type=int, default=5000)
    parser.add_argument("--output", type=Path, help="by default, a file in benchmarks/results")
    arguments = parser.parse_args()
    if arguments.child:
        library, algorithm, steps, repeats = arguments.child
        print(json.dumps(measure_here(library, algorithm, int(steps), int(repeats))))
        return
    report = compare_memory(arguments) if arguments.memory else compare_speed(arguments)
    report["machine"] = {"processor": platform.machine(), "cores": os.cpu_count()}
    name = "trainer_memory.json" if arguments.memory else "trainer_speed.json"
    output = arguments.output or HERE / "results" / name
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
