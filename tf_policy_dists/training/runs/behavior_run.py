"""One policy in training: it records steps, learns from them, and saves and restores itself."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.training.algorithms.building import build_algorithm
from tf_policy_dists.training.algorithms.memory_limit import require_memory
from tf_policy_dists.training.algorithms.signals_and_cloning import AuxiliaryLearning
from tf_policy_dists.training.checkpoints import state
from tf_policy_dists.training.checkpoints.architecture import (
    arrays_to_resume,
    arrays_to_start_from,
)
from tf_policy_dists.training.checkpoints.files import (
    CHECKPOINTS,
    Checkpoint,
    delete_older_replay_buffers,
    newest_checkpoint,
    write_checkpoint,
)
from tf_policy_dists.training.checkpoints.state import Header, SelfPlayState
from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.data.actor import Actor
from tf_policy_dists.training.data.collector import Collector, blank_trajectory
from tf_policy_dists.training.data.episodes import Episodes
from tf_policy_dists.training.data.recorded_statistics import RecordedStatistics
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.envs.environment import Steps
from tf_policy_dists.training.gradients.compilation import compiled
from tf_policy_dists.training.runs.behavior_plan import BehaviorPlan
from tf_policy_dists.training.runs.policy_window import PolicyWindow

RECENT_EPISODES = 100
# An off-policy update is too brief to be worth a copy of every variable, so they are copied this
# seldom. On-policy variables are copied after every update.
OFF_POLICY_UPDATES_PER_COPY = 100


class BehaviorRun:
    """One policy in training. Callbacks receive it as `run`.

    Args:
        name: Becomes `behavior`.
        plan, header: Say how the networks are built. The run starts at the header's step count.
        mask: An action mask as the environment gives it, or None.
        cluster: The workers.
        seed: The seed of the whole run.
        learns: If False, it only acts.

    Attributes:
        behavior: The behaviour's name.
        model: The policy, with any observation normaliser inside.
        steps: The agent steps so far, over all workers and from before a resume.
        returns: The returns of this worker's latest episodes.
        header: What a checkpoint records about the networks and the lessons.
        folder: Where its files go. Only the chief may touch it.
        export_path: The SavedModel's version folder, once there is one.
        statistics: What the environment and the curriculum report for the next summary.
        has_lessons_left: Whether a curriculum has yet to reach its last lesson.
        window: The past policies and ratings of a run with self-play, or None.
        random: The source of the run's noise, minibatches and opponents.
        wants_stop: Whether `stop` was called on this worker.
    """

    def __init__(
        self,
        name: str,
        plan: BehaviorPlan,
        header: Header,
        mask: Any,
        cluster: Cluster,
        seed: int,
        learns: bool,
    ) -> None:
        self.behavior, self.header, self.folder, self._cluster = name, header, plan.folder, cluster
        self.algorithm = algorithm = build_algorithm(
            plan.behavior,
            plan.settings,
            mask,
            plan.custom,
            header.design,
            header.model_normalizers,
            cluster,
        )
        self.settings, self.policy = algorithm.setup.settings, algorithm.setup.policy
        self.model: keras.Model = self.policy.model
        is_greedy = self.settings.network_settings.deterministic
        self.actor = Actor(
            self.policy,
            self.settings.jit_compile,
            algorithm.is_on_policy,
            is_greedy,
            algorithm.setup.in_xla,
        )
        self.actor.check_fits(plan.behavior.action_space)
        self._auxiliary = AuxiliaryLearning(algorithm)
        self.variables = variables = algorithm.setup.saved.by_name
        # They are read after every update, and one call is quicker than one for each.
        self._read_variables = compiled(lambda: list(map(tf.convert_to_tensor, variables.values())))
        self_play = self.settings.self_play
        self.window = None if self_play is None else PolicyWindow(self_play, self.model)
        if learns:
            require_memory(algorithm)

        # With the step count in the seed, a resumed run doesn't repeat its first noise.
        self.random = np.random.default_rng([seed, cluster.rank, header.steps, *name.encode()])
        self.collector = Collector(
            name,
            self.actor,
            self.random,
            self.settings.time_horizon,
            self.settings.network_settings.seed_hold_steps,
            # A replay buffer packs its sequences, so off-policy there is no padding to count.
            algorithm.sequence_length if algorithm.is_on_policy else 1,
            algorithm.needs_groups,
        )
        self.collector.keeps_steps = learns
        self.steps = self._first_step = header.steps
        self.returns: collections.deque[float] = collections.deque(maxlen=RECENT_EPISODES)
        self.export_path: Path | None = None
        self.statistics, self.has_lessons_left = RecordedStatistics(), False
        self.wants_stop = self._is_stopped = False
        self._updates, self._good_values = 0, state.values_of(self.variables)
        # The steps that were too few for an update when the run last ended. Several
        # workers end only at an update, so they never have any.
        self._rollout: state.Arrays = {}
        keeps_steps = algorithm.is_on_policy or algorithm.replay_buffer is not None
        self._keeps_rollout = keeps_steps and cluster.size == 1
        # A replay buffer is saved in the same file, so beside one the rollout needs other names.
        self._rollout_prefix = "" if algorithm.replay_buffer is None else "rollout/"
        self._saved_progress: tuple[int, int, SelfPlayState | None] | None = None

    @property
    def is_done(self) -> bool:
        return self._is_stopped or self.steps >= self.settings.max_steps

    @property
    def is_update_due(self) -> bool:
        waiting = self.collector.waiting
        collected = waiting + self.collector.padding + (self.rollout_size if self._rollout else 0)
        return waiting > 0 and collected >= self.algorithm.steps_per_update

    @property
    def rollout_size(self) -> int:
        """How many steps from before the run last ended still await an update."""
        return len(self._rollout.get("replay/rewards", ()))

    def stop(self) -> None:
        """Ends this behaviour's training as if it had had all its steps.

        Several workers stop together, at their next update.
        """
        self.wants_stop = True
        self._is_stopped |= self._cluster.size == 1

    def stop_now(self) -> None:
        """Carries out `stop`, once all workers know of it."""
        self._is_stopped = True

    def count_steps(self, collected: int) -> None:
        """Sets `steps`, from how many all workers have collected since they started."""
        self.steps = self._first_step + collected

    def set_lessons(self, lessons: Mapping[str, int], has_lessons_left: bool) -> None:
        """Puts the lesson of each parameter with a curriculum into later checkpoints."""
        self.header = self.header.model_copy(update={"lessons": lessons})
        self.has_lessons_left = has_lessons_left

    def record(self, steps: Steps) -> Episodes:
        """Collects one step of the environment, and returns the episodes that it ended."""
        if episodes := self.collector.receive(steps):
            self.returns.extend(episodes.rewards[-RECENT_EPISODES:].tolist())
        if self._cluster.size == 1:  # Several workers add up their steps at each update.
            self.steps = self._first_step + self.collector.step_count
        return episodes

    def play_on(self, steps: Steps) -> None:
        """Follows the agents of a finished behaviour, so that they act while others finish."""
        self._set_rollout_aside()
        self.collector.keeps_steps = False
        self.collector.receive(steps)

    def update(self) -> dict[str, float]:
        """Learns from the waiting steps, and returns the metrics; none if nothing was learned.

        Raises:
            FloatingPointError: If the update isn't finite. The last good weights are then restored.
        """
        trajectory = self._drain()
        self._auxiliary.observe(trajectory)
        if metrics := _as_floats(self.algorithm.update(trajectory, self.steps, self.random)):
            metrics |= self._auxiliary.update(trajectory, self.steps, self.random)
        self.actor.refresh()
        if faults := [f"{tag} is {x}" for tag, x in metrics.items() if not math.isfinite(x)]:
            raise self._rolled_back(", ".join(faults))
        if metrics and not self._updates:
            self.policy.record_training()
        self._updates += bool(metrics)
        period = 1 if self.algorithm.is_on_policy else OFF_POLICY_UPDATES_PER_COPY
        if metrics and self._updates % period == 0:
            self._good_values = self._finite_values()
        return metrics

    def save_checkpoint(self) -> None:
        """Writes a checkpoint, unless the newest one is up to date.

        Raises:
            FloatingPointError: If a variable isn't finite, after saving the last good weights.
        """
        if self.is_done:
            self._set_rollout_aside()
        if self._saved_progress == self._progress():
            return
        base = self.folder / CHECKPOINTS
        try:
            self._finite_values()
        finally:
            self.write_to(base, self.settings.keep_checkpoints, with_replay=True)
            self._saved_progress = self._progress()
        if getattr(self.settings.hyperparameters, "save_replay_buffer", None) is not True:
            delete_older_replay_buffers(base)

    def write_to(self, base: Path, keep: int, with_replay: bool, **header: Any) -> None:
        """Adds a checkpoint to the folder `base`. `header` holds further entries of its header."""
        arrays, self_play = self.saved_state()
        replay: state.Arrays = {}
        if with_replay:
            replay = {self._rollout_prefix + name: x for name, x in self._rollout.items()}
            if buffer := self.algorithm.replay_buffer:
                replay |= state.replay_arrays(buffer.oldest_first())
        header |= {"steps": self.steps, "returns": list(self.returns), "self_play": self_play}
        full_header = self.header.model_copy(update=header)
        write_checkpoint(base, full_header, arrays, replay, self.model, keep)

    def saved_state(self) -> tuple[state.Arrays, SelfPlayState | None]:
        """The values of all variables and of self-play's snapshots, and self-play's numbers."""
        if self.window is None:
            return self._finite_values(), None
        return self._finite_values() | self.window.arrays(), self.window.state()

    def load_state(self, arrays: state.Arrays, self_play: SelfPlayState | None = None) -> None:
        """The reverse of `saved_state`. A variable that isn't in `arrays` keeps its value."""
        if self.window is not None and self_play is not None:
            self.window.restore(self_play, arrays)
        state.assign(self.variables, arrays)
        self._good_values = state.values_of(self.variables)
        self.actor.refresh()

    def resume_from(self, checkpoint: Checkpoint) -> None:
        """Takes over everything in `checkpoint`, or raises and leaves the model as it was."""
        header, buffer = checkpoint.header, self.algorithm.replay_buffer
        arrays = arrays_to_resume(checkpoint, self.header, self.model, self.variables)
        # A best policy is saved without the replay buffer, which the newest checkpoint has.
        is_newest = checkpoint.path.parent.name == CHECKPOINTS
        newest = checkpoint if is_newest else newest_checkpoint(self.folder / CHECKPOINTS)
        if buffer is not None and newest is not None:
            blank = functools.partial(blank_trajectory, self.actor)
            if (steps := newest.replay_steps(blank, self.settings)) is not None:
                buffer.add(steps)
        if self._keeps_rollout:
            self._rollout = checkpoint.rollout(self._rollout_prefix)
        with checkpoint.reading():
            self.load_state(arrays, header.self_play)
        self.policy.record_training()
        self.returns.extend(header.returns)
        if is_newest:
            self._saved_progress = self._progress()

    def initialize_from(self, checkpoint: Checkpoint) -> None:
        """Takes over the trained weights of another run, but none of its progress."""
        self.load_state(arrays_to_start_from(checkpoint, self.header, self.model, self.variables))
        self.policy.record_training()

    def _drain(self) -> Trajectory:
        """Takes every step that awaits an update."""
        steps, earlier, self._rollout = self.collector.drain(), self._rollout, {}
        return state.with_earlier_steps(earlier, steps) if earlier else steps

    def _set_rollout_aside(self) -> None:
        """Keeps a finished run's waiting steps for a resume, so that short stretches add up."""
        if self._keeps_rollout and self.collector.waiting:
            self._rollout = state.replay_arrays(self._drain())

    def _progress(self) -> tuple[int, int, SelfPlayState | None]:
        """Changes whenever a new checkpoint is needed. Self-play goes on between a team's turns."""
        return self.steps, self.rollout_size, None if self.window is None else self.window.state()

    def _finite_values(self) -> state.Arrays:
        arrays = (np.asarray(tensor.numpy()) for tensor in self._read_variables())
        values = dict(zip(self.variables, arrays, strict=True))
        if faults := [name for name, value in values.items() if not np.isfinite(value).all()]:
            raise self._rolled_back(f"the variable {faults[0]} is not finite")
        return values

    def _rolled_back(self, fault: str) -> FloatingPointError:
        """Restores the last good weights, and returns the error to raise."""
        state.assign(self.variables, self._good_values)
        if self.algorithm.replay_buffer is not None:
            self.algorithm.replay_buffer.clear()  # It probably holds the cause.
        return FloatingPointError(
            f"{self.behavior}, step {self.steps}: an update diverged: {fault}. The last good "
            "weights are restored. Try a lower learning_rate, or smaller rewards and observations."
        )


def _as_floats(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """What `Algorithm.update` returned, with each tensor or array as a float."""
    if not isinstance(metrics, Mapping | None):
        raise TypeError(
            f"`update` must return a dict of metrics by tag, or None. Received: {metrics!r:.200}."
        )
    arrays = {tag: np.asarray(value) for tag, value in (metrics or {}).items()}
    for tag, array in arrays.items():
        if array.size != 1 or array.dtype.kind in "cOSU":
            raise ValueError(
                f"The metric {tag!r} that `update` returned must be one number, such as a mean. "
                f"Received: {array!r:.200}."
            )
    return {tag: float(array.item()) for tag, array in arrays.items()}
