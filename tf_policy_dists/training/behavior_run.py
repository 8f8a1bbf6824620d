"""One behaviour's part of a run: its settings, its networks, and how far it has come."""

from __future__ import annotations

import collections
import logging
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from tf_policy_dists.layers.head import PolicyHead
from tf_policy_dists.training.algorithms.building import build_algorithm
from tf_policy_dists.training.algorithms.signals_and_cloning import AuxiliaryLearning
from tf_policy_dists.training.checkpoints import state
from tf_policy_dists.training.checkpoints.architecture import (
    shaping_settings,
    shaping_signal_settings,
)
from tf_policy_dists.training.checkpoints.files import (
    CHECKPOINTS,
    Checkpoint,
    delete_older_replay_buffers,
    write_checkpoint,
)
from tf_policy_dists.training.checkpoints.state import Header, SelfPlayState
from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.data.actor import Actor
from tf_policy_dists.training.data.collector import Collector
from tf_policy_dists.training.data.episodes import Episodes
from tf_policy_dists.training.data.recorded_statistics import RecordedStatistics
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.envs.environment import Behavior, Environment, Steps
from tf_policy_dists.training.networks.design import NetworkDesign
from tf_policy_dists.training.networks.user_model import choose_normalizers
from tf_policy_dists.training.run_folder import RunFolder
from tf_policy_dists.training.self_play.window import PolicyWindow
from tf_policy_dists.training.settings.behavior import (
    NO_EVALUATION,
    BehaviorSettings,
    EvaluationSettings,
)
from tf_policy_dists.training.settings.schema import Settings, without_team

logger = logging.getLogger(__name__)

RECENT_EPISODES = 100
# An off-policy update is too brief to be worth a copy of every variable, so they are copied this
# seldom. On-policy variables are copied after every update.
OFF_POLICY_UPDATES_PER_COPY = 100


class BehaviorPlan(NamedTuple):
    """What the user's settings and arguments mean for one of the environment's behaviours.

    Attributes:
        name: Its name in the environment.
        policy_name: The name of its folder and its export. Under self-play the teams share a
            policy, so this leaves out the "?team=N".
        custom: The user's model or head for it, if any.
        is_only: Whether the run has no other policy.
    """

    name: str
    policy_name: str
    folder: Path
    behavior: Behavior
    settings: BehaviorSettings
    custom: keras.Model | PolicyHead | None
    is_only: bool
    is_unity: bool

    @classmethod
    def of(
        cls,
        name: str,
        environment: Environment,
        run_settings: Settings,
        run_folder: RunFolder,
        custom: Any,
        has_eval_env: bool,
    ) -> BehaviorPlan:
        """The plan for a behaviour, given the others that the environment has so far."""
        names, default = list(environment.behaviors), run_settings.default_settings
        may_share = any(x and x.self_play for x in (default, *run_settings.behaviors.values()))
        is_only = len(set(map(without_team, names)) if may_share else names) == 1
        # A lone entry may name a behaviour that hasn't appeared yet, so don't apply it to this
        # behaviour if `default_settings` exists.
        is_only &= environment.has_fixed_behaviors or default is None
        settings = run_settings.for_behavior(name, is_only)
        if has_eval_env and settings.evaluation is None:
            settings = settings.model_copy(update={"evaluation": EvaluationSettings()})
        policy_name = without_team(name) if settings.self_play else name
        policies = set(map(without_team, names) if settings.self_play else names)
        if isinstance(custom, Mapping):
            custom = _entry_for(policy_name, custom, names)
        elif custom is not None and len(policies) > 1:
            raise ValueError(
                f"With the behaviours {names}, `model` or `head` must be a dict by name."
            )
        is_only &= len(policies) == 1
        folder, behavior = run_folder.behavior_folder(policy_name), environment.behaviors[name]
        return cls(
            name, policy_name, folder, behavior, settings, custom, is_only, environment.is_unity
        )

    def check_self_play(self, others: Iterable[BehaviorPlan]) -> None:
        """Raises unless this behaviour can share its policy with the same one on other teams."""
        if self.settings.evaluation is not None:  # The settings alone were checked on loading.
            raise ValueError(f"`eval_env` {NO_EVALUATION}.")
        for other in (x for x in others if x.policy_name == self.policy_name):
            shared = f"Under `self_play`, {other.name!r} and {self.name!r} share one policy"
            if other.settings != self.settings:
                raise ValueError(
                    f"{shared}, but their settings differ. Give them one entry, "
                    f"{self.policy_name!r}."
                )
            for part in ("observation_space", "action_space", "sensor_types"):
                first, second = getattr(other.behavior, part), getattr(self.behavior, part)
                if first != second:
                    raise ValueError(
                        f"{shared}, but their {part} differs: {first} and {second}. Give the teams "
                        "different behaviour names."
                    )

    def header(self, source: Checkpoint | None = None) -> Header:
        """Decides how the networks are built: as in the `source` checkpoint, if there is one."""
        if source is None:
            design, normalizers = (
                NetworkDesign(for_unity=self.is_unity),
                choose_normalizers(self.custom),
            )
        else:
            design, normalizers = source.header.design, source.header.model_normalizers
        return Header(
            trainer_type=self.settings.trainer_type,
            network_settings=shaping_settings(self.settings.network_settings),
            reward_signals=shaping_signal_settings(self.settings.reward_signals),
            design=design,
            model_normalizers=normalizers,
            is_unity=self.is_unity,
            is_evaluated=self.settings.evaluation is not None,
        )


def _entry_for(policy_name: str, custom: Mapping[str, Any], behaviors: list[str]) -> Any:
    for name in (policy_name, without_team(policy_name)):
        if name in custom:
            return custom[name]
    if unknown := sorted(custom.keys() - {*behaviors, *map(without_team, behaviors)}, key=str):
        raise ValueError(
            f"`model` or `head` has no entry for {policy_name!r}, but has {unknown}, which the "
            "environment hasn't shown. Correct the name or, for the standard network, add "
            f"{{{policy_name!r}: None}}."
        )
    return None


def first_masks(all_steps: Mapping[str, Steps]) -> dict[str, Any]:
    """The action mask, or None, of each behaviour with a deciding agent. Networks need it."""
    return {name: x.action_mask for name, (x, _) in all_steps.items() if x and len(x.ids)}


class BehaviorRun:
    """One policy in training. Callbacks receive it as `run`.

    Attributes:
        behavior: The behaviour's name.
        model: The policy, with any observation normaliser inside.
        steps: The agent steps so far, over all workers and from before a resume.
        first_step: What `steps` was when this process began.
        returns: The returns of this worker's latest episodes.
        header: What a checkpoint records about the networks.
        folder: Where its files go. Only the chief may touch it.
        export_path: The SavedModel's version folder, once there is one.
        statistics: What the environment and the curriculum report for the next summary.
        has_lessons_left: Whether a curriculum has yet to reach its last lesson.
        window: The past policies and ratings of a run with self-play, or None.
        random: The source of the run's noise, minibatches and opponents.
        rollout: The steps that were too few for an on-policy update when the run last ended.
        keeps_rollout: Whether checkpoints hold those. Several workers end only at an update.
        wants_stop, is_stopped: Whether `stop` was called, and whether that has taken effect.
    """

    collector: Collector
    random: np.random.Generator

    def __init__(
        self, name: str, plan: BehaviorPlan, mask: Any, header: Header, cluster: Cluster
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
            self.policy, self.settings.jit_compile, algorithm.is_on_policy, is_greedy
        )
        self.actor.check_fits(plan.behavior.action_space)
        self._auxiliary = AuxiliaryLearning(algorithm)
        self.variables = algorithm.variables() | self._auxiliary.variables()
        self_play = self.settings.self_play
        self.window = None if self_play is None else PolicyWindow(self_play, self.model)

        self.steps = self.first_step = self._updates = 0
        self.returns: collections.deque[float] = collections.deque(maxlen=RECENT_EPISODES)
        self.export_path: Path | None = None
        self.statistics, self.has_lessons_left = RecordedStatistics(), False
        self.wants_stop = self.is_stopped = False
        self.rollout: state.Arrays = {}
        self.keeps_rollout = algorithm.is_on_policy and cluster.size == 1
        self._saved_progress: tuple[int, int, SelfPlayState | None] | None = None

    @property
    def is_done(self) -> bool:
        return self.is_stopped or self.steps >= self.settings.max_steps

    @property
    def is_update_due(self) -> bool:
        waiting = self.collector.waiting
        collected = waiting + self.collector.padding + (self._rollout_size if self.rollout else 0)
        return waiting > 0 and collected >= self.algorithm.steps_per_update

    @property
    def _rollout_size(self) -> int:
        return len(self.rollout.get("replay/rewards", ()))

    def stop(self) -> None:
        """Ends this behaviour's training as if it had had all its steps.

        Several workers stop together, at their next update.
        """
        self.wants_stop = True
        self.is_stopped |= self._cluster.size == 1

    def begin(self, seed: int, keeps_steps: bool) -> None:
        """Starts collecting, from the present weights and step count."""
        self.first_step, self._good_values = self.steps, state.values_of(self.variables)
        # With the step count in the seed, a resumed run doesn't repeat its first noise.
        entropy = [seed, self._cluster.rank, self.steps, *self.behavior.encode()]
        self.random = np.random.default_rng(entropy)
        self.collector = Collector(
            self.behavior,
            self.actor,
            self.random,
            self.settings.time_horizon,
            self.settings.network_settings.seed_hold_steps,
            self.algorithm.sequence_length,
            self.algorithm.needs_groups,
        )
        self.collector.keeps_steps = keeps_steps

    def record(self, steps: Steps) -> Episodes:
        """Collects one step of the environment, and returns the episodes that it ended."""
        if episodes := self.collector.receive(steps):
            self.returns.extend(episodes.rewards[-RECENT_EPISODES:].tolist())
        if self._cluster.size == 1:  # Several workers add up their steps at each update.
            self.steps = self.first_step + self.collector.step_count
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
        self.algorithm.observe(trajectory)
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
            self.mark_as_saved()
        if getattr(self.settings.hyperparameters, "save_replay_buffer", None) is not True:
            delete_older_replay_buffers(base)

    def write_to(self, base: Path, keep: int, with_replay: bool, **header: Any) -> None:
        """Adds a checkpoint to the folder `base`. `header` holds further entries of its header."""
        arrays, buffer = self._finite_values(), self.algorithm.replay_buffer
        replay: state.Arrays = {}
        if with_replay:
            replay = state.replay_arrays(buffer.oldest_first()) if buffer else self.rollout
        if self.window is not None:
            arrays |= self.window.arrays()
            header["self_play"] = self.window.state()
        header |= {"steps": self.steps, "returns": list(self.returns)}
        full_header = self.header.model_copy(update=header)
        write_checkpoint(base, full_header, arrays, replay, self.model, keep)

    def mark_as_saved(self) -> None:
        """Says that the newest checkpoint holds the present state."""
        self._saved_progress = self._progress()

    def warn_if_it_may_not_learn(self) -> None:
        settings, name, steps_left = (
            self.settings,
            self.behavior,
            self.settings.max_steps - self.steps,
        )
        if settings.network_settings.deterministic:
            logger.warning(
                "%s takes only greedy actions, so it won't explore. `deterministic` is meant for "
                "`inference`.",
                name,
            )
        # Padding counts towards an update, so a step may count as a whole sequence.
        needed = self.algorithm.steps_per_update - self._rollout_size
        if steps_left <= 0:
            logger.warning(
                "%s has had its %d steps. To train it further, raise max_steps.",
                *(name, settings.max_steps),
            )
        elif self.algorithm.is_on_policy and steps_left * self.algorithm.sequence_length < needed:
            logger.warning(
                "%s may not learn: its %d steps to go don't fill the buffer_size of %d.",
                *(name, steps_left, settings.hyperparameters.buffer_size),
            )
        if settings.self_play and settings.self_play.team_change_steps >= settings.max_steps:
            logger.warning(
                "%s has all its %d steps before the first team_change, after %d, so its teams "
                "won't take turns to learn. Lower team_change.",
                *(name, settings.max_steps, settings.self_play.team_change_steps),
            )

    def _drain(self) -> Trajectory:
        """Takes every step that awaits an update."""
        steps, earlier, self.rollout = self.collector.drain(), self.rollout, {}
        return state.with_earlier_steps(earlier, steps) if earlier else steps

    def _set_rollout_aside(self) -> None:
        """Keeps a finished run's waiting steps for a resume, so that short stretches add up."""
        if self.keeps_rollout and self.collector.waiting:
            self.rollout = state.replay_arrays(self._drain())

    def _progress(self) -> tuple[int, int, SelfPlayState | None]:
        """An opponent's ratings and counters change while its step count stands still."""
        return self.steps, self._rollout_size, None if self.window is None else self.window.state()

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
