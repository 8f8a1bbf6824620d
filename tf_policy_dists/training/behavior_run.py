"""The training of one behaviour: its collector, its algorithm and how far it has come."""

from __future__ import annotations

import collections
import functools
import math
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tf_policy_dists.training.algorithms.algorithm import Algorithm
from tf_policy_dists.training.auxiliary import AuxiliaryLearning
from tf_policy_dists.training.checkpoints import state
from tf_policy_dists.training.checkpoints.architecture import Difference, signal_difference
from tf_policy_dists.training.checkpoints.files import (
    CHECKPOINTS,
    Checkpoint,
    delete_older_replay_buffers,
    newest_checkpoint,
    write_checkpoint,
)
from tf_policy_dists.training.checkpoints.header import Header, SelfPlayState
from tf_policy_dists.training.data.actor import Actor
from tf_policy_dists.training.data.collector import Collector, blank_trajectory
from tf_policy_dists.training.data.episodes import Episodes
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.envs.environment import Steps
from tf_policy_dists.training.policy_window import PolicyWindow
from tf_policy_dists.training.recorded_statistics import RecordedStatistics

RECENT_EPISODES = 100
# An off-policy update is too brief to be worth a copy of every variable, so they are copied this
# seldom. On-policy variables are copied after every update.
OFF_POLICY_UPDATES_PER_COPY = 100


class BehaviorRun:
    """One behaviour's part of a run. Callbacks receive it as `run`.

    Only the chief of a cluster may touch `folder`.

    Attributes:
        behavior: The behaviour's name.
        model: The policy, with any observation normaliser inside.
        steps: The agent steps so far, over all workers and from before a resume.
        returns: The returns of this worker's latest episodes.
        header: What a checkpoint records about the networks.
        export_path: The SavedModel's version folder, once there is one.
        statistics: What the environment and the curriculum report for the next summary.
        has_lessons_left: Whether a curriculum has yet to reach its last lesson.
        window: The past policies and ratings of a run with self-play, or None.
        random: The source of the run's noise, minibatches and opponents.
    """

    collector: Collector
    random: np.random.Generator

    def __init__(self, behavior: str, algorithm: Algorithm, header: Header, folder: Path) -> None:
        self.behavior, self.algorithm, self.header, self.folder = (
            behavior,
            algorithm,
            header,
            folder,
        )
        setup = algorithm.setup
        self.settings, self.policy, self._cluster = setup.settings, setup.policy, setup.cluster
        self.model: keras.Model = setup.policy.model
        is_greedy = self.settings.network_settings.deterministic
        self.actor = Actor(
            self.policy, self.settings.jit_compile, algorithm.is_on_policy, is_greedy
        )
        self.actor.check_fits(setup.action_space)
        self._auxiliary = AuxiliaryLearning(algorithm)
        self.variables = algorithm.variables() | self._auxiliary.variables()
        self_play = self.settings.self_play
        self.window = None if self_play is None else PolicyWindow(self_play, self.model)

        self.steps = 0
        self.returns: collections.deque[float] = collections.deque(maxlen=RECENT_EPISODES)
        self.export_path: Path | None = None
        self.statistics, self.has_lessons_left = RecordedStatistics(), False
        self._wants_stop = self._is_stopped = False
        self._counted_steps = self._updates = 0
        self._saved_progress: tuple[int, int, SelfPlayState | None] | None = None
        # The steps that were too few for an on-policy update when the run last ended.
        self._rollout: state.Arrays = {}

    @property
    def is_done(self) -> bool:
        return self._is_stopped or self.steps >= self.settings.max_steps

    @property
    def steps_until_update(self) -> int:
        collected = self._rollout_size + self.collector.waiting + self.collector.padding
        return self.algorithm.steps_per_update - collected

    @property
    def is_update_due(self) -> bool:
        return self.steps_until_update <= 0 < self.collector.waiting

    @property
    def _rollout_size(self) -> int:
        return len(self._rollout.get("replay/rewards", ()))

    @property
    def _keeps_rollout(self) -> bool:
        """Several workers stop only at an update, and count no step before it."""
        return self.algorithm.is_on_policy and self._cluster.size == 1

    def stop(self) -> None:
        """Ends this behaviour's training as if it had had all its steps.

        Several workers stop together, at their next update.
        """
        self._wants_stop = True
        self._is_stopped |= self._cluster.size == 1

    def resume_from(self, checkpoint: Checkpoint) -> None:
        """Takes over everything in `checkpoint`, or raises and changes nothing."""
        remedy = (
            "Resume with the environment, model and network settings that the run started with."
        )
        types = (checkpoint.header.trainer_type, self.header.trainer_type)
        if types[0] != types[1]:
            raise state.mismatch(checkpoint, Difference("trainer_type", *types), remedy)
        if difference := self._signal_difference(checkpoint):
            remedy = "To change the reward signals, start a new run with `initialize_from`."
            raise state.mismatch(checkpoint, difference, remedy)
        saved = state.SavedState(checkpoint, self.variables)
        saved.check_fits(self.header, self.model, lambda _: True, remedy)
        # A best policy is saved without the replay buffer, which the newest checkpoint has.
        is_newest = checkpoint.path.parent.name == CHECKPOINTS
        newest = checkpoint if is_newest else newest_checkpoint(self.folder / CHECKPOINTS)
        if self.algorithm.replay_buffer is not None and newest is not None:
            blank = functools.partial(blank_trajectory, self.actor)
            extrinsic = self.settings.reward_signals.extrinsic
            strength = extrinsic.strength if extrinsic else 1.0
            if (steps := state.replay_steps(newest, blank, strength)) is not None:
                self.algorithm.replay_buffer.add(steps)
        rollout = checkpoint.replay_arrays() if self._keeps_rollout else {}
        if self.window is not None and checkpoint.header.self_play is not None:
            try:
                self.window.restore(checkpoint.header.self_play, saved.arrays)
            except (KeyError, ValueError) as error:
                raise checkpoint.damaged(error) from error
        saved.restore(lambda _: True)
        self.steps, self._rollout = checkpoint.header.steps, rollout
        self._saved_progress = self._progress() if is_newest else None
        self.returns.extend(checkpoint.header.returns)

    def initialize_from(self, checkpoint: Checkpoint) -> None:
        """Takes over the networks of another run. With another algorithm or rewards, its policy."""
        is_same_algorithm = checkpoint.header.trainer_type == self.header.trainer_type
        takes_all = is_same_algorithm and not self._signal_difference(checkpoint)

        def is_wanted(name: str) -> bool:
            group = name.partition("/")[0]
            return group == "policy" or (takes_all and group != "optimizer")

        saved = state.SavedState(checkpoint, self.variables)
        remedy = (
            "To start from its weights, use its model, and the network settings in its "
            "configuration.yaml, since defaults differ between environments and releases."
        )
        saved.check_fits(self.header, self.model, is_wanted, remedy)
        saved.restore(is_wanted)

    def begin(self, seed: int) -> None:
        """Gives every worker the chief's step count and weights, and starts collecting."""
        cluster = self._cluster
        self.steps = int(cluster.from_chief([self.steps])[0])
        if cluster.size > 1:
            for variable in self.variables.values():
                variable.assign(cluster.from_chief(variable.numpy()).astype(variable.dtype))
        self._good_values = state.values_of(self.variables)
        # With the step count in the seed, a resumed run doesn't repeat its first noise.
        entropy = [seed, cluster.rank, self.steps, *self.behavior.encode()]
        self.random = np.random.default_rng(entropy)
        hold = self.settings.network_settings.seed_hold_steps
        self.collector = Collector(
            self.behavior,
            self.actor,
            self.random,
            self.settings.time_horizon,
            hold,
            self.algorithm.sequence_length,
            self.algorithm.needs_groups,
        )

    def receive(self, steps: Steps) -> Episodes:
        """Collects one step of the environment, and returns the episodes that it ended."""
        episodes = self.collector.receive(steps)
        if episodes:
            self.returns.extend(episodes.rewards.tolist())
        new_steps = self.collector.step_count - self._counted_steps
        if self._cluster.size > 1:
            # Workers meet only at updates, so only there can they count steps or agree to stop.
            if not self.is_update_due:
                return episodes
            new_steps, stop_votes = map(int, self._cluster.sum([new_steps, self._wants_stop]))
            self._is_stopped = stop_votes > 0
        self.steps += new_steps
        self._counted_steps = self.collector.step_count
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
        if metrics := self.algorithm.update(trajectory, self.steps, self.random):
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
        arrays, buffer = self._finite_values(), self.algorithm.replay_buffer
        replay: state.Arrays = {}
        if with_replay:
            replay = state.replay_arrays(buffer.oldest_first()) if buffer else self._rollout
        if self.window is not None:
            arrays |= self.window.arrays()
            header["self_play"] = self.window.state()
        header |= {"steps": self.steps, "returns": list(self.returns)}
        full_header = self.header.model_copy(update=header)
        write_checkpoint(base, full_header, arrays, replay, self.model, keep)

    def _drain(self) -> Trajectory:
        """Takes every step that awaits an update."""
        steps, earlier, self._rollout = self.collector.drain(), self._rollout, {}
        return state.with_earlier_steps(earlier, steps) if earlier else steps

    def _set_rollout_aside(self) -> None:
        """Keeps a finished run's waiting steps for a resume, so that short stretches add up."""
        if self._keeps_rollout and self.collector.waiting:
            self._rollout = state.replay_arrays(self._drain())

    def _progress(self) -> tuple[int, int, SelfPlayState | None]:
        """An opponent's ratings and counters change while its step count stands still."""
        return self.steps, self._rollout_size, None if self.window is None else self.window.state()

    def _signal_difference(self, checkpoint: Checkpoint) -> Difference | None:
        return signal_difference(checkpoint.header.reward_signals, self.header.reward_signals)

    def _finite_values(self) -> state.Arrays:
        values = state.values_of(self.variables)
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
