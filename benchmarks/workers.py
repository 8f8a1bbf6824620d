"""Two workers, each in a network namespace of its own: the bytes they send, a kill, and a resume.

It needs Linux, root and iproute2: sudo python -m benchmarks.workers [ppo poca self_play]

The namespaces are joined only to each other, by a veth pair, and are deleted afterwards.
"""

import argparse
import contextlib
import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from benchmarks.heads_report import print_table

ADDRESSES, PORT, LINK = ("192.0.2.1", "192.0.2.2"), 2222, "veth0"
BUFFER_SIZE, BATCH_SIZE, EPOCHS = 2048, 256, 3
UPDATES_BEFORE_KILL, UPDATES = 5, 8
SECONDS_TO_END = 200


class Choir(ParallelEnv):
    """Three agents hear one note, and each is paid for singing it."""

    metadata = {"name": "choir"}  # noqa: RUF012
    possible_agents = ("singer_0", "singer_1", "singer_2")

    def observation_space(self, agent):
        return spaces.Discrete(4)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents, self.note = list(self.possible_agents), np.random.default_rng(seed).integers(4)
        return dict.fromkeys(self.agents, self.note), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.agents = []
        rewards = {agent: float(action == self.note) for agent, action in actions.items()}
        notes, ended, cut = (dict.fromkeys(actions, x) for x in (self.note, True, False))
        return notes, rewards, ended, cut, {agent: {} for agent in actions}


CASES = {
    "ppo": ("CartPole-v1", {}),
    "poca": (Choir, {"trainer_type": "poca"}),
    "self_play": (
        "classic/tictactoe_v3",
        {"self_play": {"save_steps": BUFFER_SIZE, "team_change": 2 * BUFFER_SIZE}},
    ),
}


def work(case, resume):
    """One worker. It prints a line of JSON at the start and after each update."""
    import tf_policy_dists as tpd

    class Report(tpd.Callback):
        def on_start(self, run):
            self.on_update(run, {})

        def on_update(self, run, metrics):
            arrays = [variable.numpy() for variable in run.variables.values()]
            arrays += run.window.arrays().values() if run.window else []
            owners = ("policy/", "critic/")
            trained = [x for k, x in run.variables.items() if k.startswith(owners) and x.trainable]
            line = {
                "steps": run.steps,
                "sent": int(Path(f"/sys/class/net/{LINK}/statistics/tx_bytes").read_text()),
                "weights": sum(int(np.prod(variable.shape)) for variable in trained),
                "digest": hashlib.sha256(b"".join(x.tobytes() for x in arrays)).hexdigest(),
            }
            print(json.dumps(line), flush=True)

    env, keys = CASES[case]
    sizes = {"buffer_size": BUFFER_SIZE, "batch_size": BATCH_SIZE, "num_epoch": EPOCHS}
    network = {"hidden_units": 128, "num_layers": 2}
    # The first run is one that can't finish before the kill.
    steps = (UPDATES if resume else 1000) * BUFFER_SIZE
    settings = {"hyperparameters": sizes, "network_settings": network, "max_steps": steps, **keys}
    settings["checkpoint_interval"] = 2 * BUFFER_SIZE
    options = {"num_envs": 16, "seed": 0, "export_dir": None, "progress": False, "run_id": case}
    tpd.train(env, {"default_settings": settings}, resume=resume, callbacks=[Report()], **options)


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@contextlib.contextmanager
def linked_namespaces():
    names = [f"tpd-workers-{os.getpid()}-{rank}" for rank in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", LINK, "type", "veth", "peer", LINK, "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/30", "dev", LINK)
            for link in ("lo", LINK):
                ip("-n", name, "link", "set", link, "up")
        yield names


@contextlib.contextmanager
def started(case, namespaces, folder, *flags):
    """The two workers, each with a folder of its own, which gets its errors as errors.txt."""
    jobs, workers = {"worker": [f"{address}:{PORT}" for address in ADDRESSES]}, []
    with contextlib.ExitStack() as stack:
        for rank, namespace in enumerate(namespaces):
            (own := folder / str(rank)).mkdir(exist_ok=True)
            variables = os.environ | {
                "TF_CONFIG": json.dumps(
                    {"cluster": jobs, "task": {"type": "worker", "index": rank}}
                ),
                "PYTHONPATH": str(Path(__file__).parent.parent),
                "no_proxy": ",".join(ADDRESSES),
            }
            command = ["ip", "netns", "exec", namespace, sys.executable, "-m", "benchmarks.workers"]
            worker = subprocess.Popen(
                [*command, case, "--work", *flags],
                cwd=own,
                env=variables,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context((own / "errors.txt").open("w")),
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        yield workers


def measure(case, namespaces, folder, victim, unplugs):
    """Kills the worker `victim`, checks the other and the resume, and returns a table row."""

    def require(condition, fault):
        if not condition:
            errors = [path.read_text()[-3000:] for path in sorted(folder.glob("*/errors.txt"))]
            sys.exit("\n\n".join([*errors, f"{case}: {fault}"]))

    with started(case, namespaces, folder) as workers:
        lines = [workers[0].stdout.readline() for _ in range(1 + UPDATES_BEFORE_KILL)]
        require(all(lines), "the workers didn't train")
        ip("-n", namespaces[victim], "link", "set", LINK, "down" if unplugs else "up")
        workers[victim].kill()
        status = workers[1 - victim].wait(SECONDS_TO_END)
        ip("-n", namespaces[victim], "link", "set", LINK, "up")
    errors = (folder / str(1 - victim) / "errors.txt").read_text()
    require(status == 1 and "ConnectionError: Another worker" in errors, f"status {status}")
    require(victim == 0 or "A checkpoint is saved" in errors, "the chief saved no checkpoint")
    before = list(map(json.loads, lines))

    with started(case, namespaces, folder, "--resume") as workers:
        outputs = [worker.communicate(timeout=SECONDS_TO_END)[0] for worker in workers]
        require(not any(worker.returncode for worker in workers), "the resume failed")
    chief, other = ([json.loads(line) for line in text.splitlines()] for text in outputs)
    require([x["digest"] for x in chief] == [x["digest"] for x in other], "the workers differ")
    require(victim == 0 or chief[0]["steps"] >= before[-1]["steps"], "the resume lost steps")
    require(chief[-1]["steps"] >= UPDATES * BUFFER_SIZE, "the resumed run ended early")
    require(not (folder / "1" / "results").exists(), "the second worker wrote results")

    weights, count = before[0]["weights"], len(namespaces)
    formula = EPOCHS * (BUFFER_SIZE // BATCH_SIZE) * 2 * (count - 1) / count * 4 * weights
    sent = statistics.median(np.diff([line["sent"] for line in before[1:]]).tolist())
    figures = (weights, formula, sent, before[-1]["steps"], chief[0]["steps"])
    cells = [f"{figure:,.0f}" for figure in figures]
    return [case, *cells[:3], f"{sent / formula:.3f}", *cells[3:]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--kill", type=int, choices=(0, 1), default=1, help="0 is the chief")
    parser.add_argument(
        "--unplug", action="store_true", help="cut its link first, so that it dies in silence"
    )
    parser.add_argument("--work", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--resume", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"The cases are {list(CASES)}. Received: {sorted(unknown)}.")
    if arguments.work:
        work(arguments.cases[0], arguments.resume)
        return
    if os.geteuid() != 0:
        parser.error("Making network namespaces needs root.")
    rows = []
    with linked_namespaces() as namespaces:
        for case in arguments.cases:
            with tempfile.TemporaryDirectory() as folder:
                rows.append(
                    measure(case, namespaces, Path(folder), arguments.kill, arguments.unplug)
                )
    header = [
        "case",
        "weights",
        "formula, bytes",
        "sent, bytes",
        "ratio",
        "killed at",
        "resumed at",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
