"""Keeps several workers in step, though their episodes differ.

Workers meet at the start, and then only at updates. There they add up their steps and agree to
stop. Lessons, snapshots and team changes all follow from those totals, so they happen at the same
update on every worker.
"""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from tf_policy_dists.training.algorithms.table import ALGORITHMS
from tf_policy_dists.training.checkpoints.state import Header, SelfPlayState
from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.runs.behavior_plan import BehaviorPlan
from tf_policy_dists.training.runs.behavior_run import BehaviorRun

_ONE_PROCESS = "unset TF_CONFIG and raise num_envs"


def check_can_train(plan: BehaviorPlan, others: Iterable[BehaviorPlan]) -> None:
    """Raises unless several workers can train this behaviour beside the `others`."""
    trainer_type = plan.settings.trainer_type
    if not ALGORITHMS[trainer_type].supports_workers:
        raise ValueError(
            f"{trainer_type.upper()} can't run on several workers, as it doesn't average its "
            f"gradients over them (`supports_workers`). Use PPO or POCA, or else {_ONE_PROCESS}."
        )
    for other in others:
        take_turns = plan.settings.self_play and other.settings.self_play
        if not take_turns or plan.behavior.team == other.behavior.team:
            raise ValueError(
                f"Several workers can train only one behaviour at a time, but {other.name!r} and "
                f"{plan.name!r} would learn at once. Give them one behaviour, or `self_play` on "
                f"different teams, or else {_ONE_PROCESS}."
            )


def late_behavior(name: str) -> ValueError:
    """The error for a behaviour that appears only after the workers have started."""
    return ValueError(
        f"The behaviour {name!r} has appeared in mid-run, but several workers must start all "
        f"behaviours together. To train it, {_ONE_PROCESS}."
    )


def absent_behaviors(names: Iterable[str], seen: Iterable[str], steps: int) -> ValueError:
    """The error for behaviours that the workers have waited for in vain."""
    return ValueError(
        f"Several workers must start all of {list(names)} together, but only {list(seen)} acted "
        f"in the first {steps} steps. To train them, {_ONE_PROCESS}."
    )


def header_of_chief(header: Header, cluster: Cluster) -> Header:
    """The chief's `header`, which follows the checkpoint that only the chief can read."""
    text = cluster.from_chief(header.model_dump_json(), "the design of the networks")
    return header if cluster.is_chief else Header.model_validate_json(text)


def copy_chief(run: BehaviorRun, cluster: Cluster) -> None:
    """Gives every worker the chief's variables and snapshots."""
    _check_same_work(run, cluster)
    (arrays, self_play), file = run.saved_state(), io.BytesIO()
    numbers = cluster.from_chief(self_play and self_play.model_dump(), "the state of self-play")
    if cluster.is_chief:
        np.savez(file, allow_pickle=False, **arrays)
    content = cluster.exchange_bytes(file.getvalue(), "the weights")[0]
    if not cluster.is_chief:
        with np.load(io.BytesIO(content)) as archive:
            run.load_state(dict(archive), numbers and SelfPlayState(**numbers))


def update_together(
    run: BehaviorRun, runs: Sequence[BehaviorRun], cluster: Cluster
) -> dict[str, float]:
    """Waits for the others, and updates `run`. Any worker's wish to stop any of `runs` counts."""
    report = [run.collector.step_count, [each.wants_stop for each in runs]]
    counts, votes = zip(*cluster.exchange(report, "an update"), strict=True)
    run.count_steps(sum(counts))
    for each in itertools.compress(runs, np.any(votes, axis=0)):
        each.stop_now()
    # If the update raises, the other workers may be in the middle of theirs.
    cluster.is_in_step = False
    metrics = run.update()
    cluster.is_in_step = True
    return metrics


def _check_same_work(run: BehaviorRun, cluster: Cluster) -> None:
    """Workers that differ here would make different exchanges inside an update, and hang."""
    settings = run.settings
    work = {key: repr(x) for key, x in settings.hyperparameters.model_dump().items()}
    work |= {
        key: repr(getattr(settings, key)) for key in ("trainer_type", "max_steps", "self_play")
    }
    work["normalize"] = repr(settings.network_settings.normalize)
    cloning = settings.behavioral_cloning
    work["behavioral_cloning"] = repr(cloning and cloning.model_dump(exclude={"demo_path"}))
    work |= {name: str(tuple(variable.shape)) for name, variable in run.variables.items()}
    chiefs, *others = cluster.exchange(work, "the settings")
    for rank, other in enumerate(others, 1):
        for key in chiefs | other:
            if chiefs.get(key) != other.get(key):
                raise ValueError(
                    f"All workers must have the same settings and model, but {key} is "
                    f"{chiefs.get(key)} on the chief and {other.get(key)} on worker {rank}. Start "
                    "each with the same command."
                )
