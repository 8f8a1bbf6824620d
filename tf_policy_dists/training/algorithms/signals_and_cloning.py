"""The learning that goes on beside an algorithm: of reward signals, and by cloning."""

from __future__ import annotations

import collections

import numpy as np
import optree

from tf_policy_dists.training.algorithms.algorithm import Algorithm
from tf_policy_dists.training.algorithms.behavioral_cloning import DEFAULT_EPOCHS, BehavioralCloning
from tf_policy_dists.training.data.episodes import EpisodeSums
from tf_policy_dists.training.data.trajectory import Trajectory, take_rows
from tf_policy_dists.training.gradients.gradient_loop import shuffled_minibatches
from tf_policy_dists.training.networks.variable_names import Variables
from tf_policy_dists.training.rewards.extrinsic import ExtrinsicReward
from tf_policy_dists.training.rewards.learned_signal import LearnedSignal

# An off-policy algorithm hands over a few steps at a time. They are gathered into this many.
OBSERVED_BATCH = 128


class AuxiliaryLearning:
    """Trains an algorithm's reward signals and clones demonstrations, at ML-Agents' pace.

    | | on-policy | off-policy |
    |---|---|---|
    | a signal | has the policy's epochs and batch size | a replayed batch for every
      `reward_signal_steps_per_update` steps |
    | cloning | follows each update | follows every `steps_per_update` steps |

    Call `observe` with all new steps, and `update` whenever the algorithm has learned from them.
    """

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm, setup = algorithm, algorithm.setup
        self._hyper = algorithm.hyperparameters
        self._signals = [x for x in setup.reward_signals if not isinstance(x, ExtrinsicReward)]
        self._learned = [x for x in self._signals if isinstance(x, LearnedSignal)]
        self._cloning = BehavioralCloning(setup) if setup.settings.behavioral_cloning else None
        self._unobserved: list[Trajectory] = []
        self._running_sums = [EpisodeSums() for _ in self._signals]
        self._episode_sums: dict[str, list[float]] = collections.defaultdict(list)
        self._last_step: int | None = None

    def variables(self) -> Variables:
        """The variables that a checkpoint must hold, by name."""
        return {name: x for signal in self._signals for name, x in signal.variables().items()}

    def observe(self, trajectory: Trajectory) -> None:
        """Adds new steps to the signals' normalisers, and to each episode's sum of rewards."""
        if not self._signals:
            return
        self._unobserved.append(trajectory)
        if self._algorithm.is_on_policy or sum(x.size for x in self._unobserved) >= OBSERVED_BATCH:
            if len(self._unobserved) > 1:
                trajectory = optree.tree_map(lambda *x: np.concatenate(x), *self._unobserved)  # type: ignore[arg-type,assignment]
            self._unobserved.clear()
            for signal in self._signals:
                signal.observe(trajectory)
            self._sum_rewards(trajectory)

    def update(
        self, trajectory: Trajectory, step: int, random: np.random.Generator
    ) -> dict[str, float]:
        """Learns, and returns metrics by tag. The arguments are those of the algorithm's update."""
        if not self._signals and self._cloning is None:
            return {}
        if self._last_step is None:
            workers = self._algorithm.setup.cluster
            self._last_step = step - int(workers.sum([trajectory.size])[0])
        last_step, self._last_step = self._last_step, step
        results = []
        if self._algorithm.is_on_policy:
            results += self._learn_from_rollout(trajectory, random)
            cloning_rounds = 1
        elif self._learned or self._cloning is not None:
            period = self._hyper.steps_per_update
            signal_period = self._hyper.reward_signal_steps_per_update or period
            for _ in range(_multiples_between(last_step, step, signal_period)):
                results += self._learn_from_replay(random)
            cloning_rounds = _multiples_between(last_step, step, period)
        if self._cloning is not None:
            # As in ML-Agents, the rate is that of the last update, so the first is at full rate.
            results += [self._cloning.update(last_step, random) for _ in range(cloning_rounds)]
        return self._means(results)

    def _learn_from_rollout(
        self, trajectory: Trajectory, random: np.random.Generator
    ) -> list[dict[str, float]]:
        if not self._learned:
            return []
        # The same number of steps in every update and worker keeps the compiled shapes fixed.
        # With memory, padding counts towards an update, so there may be fewer and some repeat.
        count = self._algorithm.steps_per_update
        steps = take_rows(trajectory, np.resize(random.permutation(trajectory.size), count))
        size = max(self._hyper.batch_size // self._algorithm.setup.cluster.size, 1)
        epochs = getattr(self._hyper, "num_epoch", DEFAULT_EPOCHS)
        schedule = shuffled_minibatches(count, count // size, size, epochs, random)
        return [signal.learn(steps, schedule, random) for signal in self._learned]

    def _learn_from_replay(self, random: np.random.Generator) -> list[dict[str, float]]:
        if not self._learned:
            return []
        steps = self._algorithm.replayed(self._hyper.batch_size, random)
        schedule = np.arange(steps.size, dtype=np.int32)[None]
        return [signal.learn(steps, schedule, random) for signal in self._learned]

    def _sum_rewards(self, trajectory: Trajectory) -> None:
        ends = trajectory.ends_episode
        for signal, running in zip(self._signals, self._running_sums, strict=True):
            rewards = signal.rewards(trajectory) * signal.strength
            sums = running.add(rewards, trajectory.agent_ids, ends)
            self._episode_sums[f"Policy/{signal.name} Reward"] += sums[ends].tolist()

    def _means(self, results: list[dict[str, float]]) -> dict[str, float]:
        """The mean of each tag in `results`, and of the episodes' sums since the last call."""
        values, self._episode_sums = self._episode_sums, collections.defaultdict(list)
        for result in results:
            for tag, value in result.items():
                values[tag].append(value)
        return {tag: sum(each) / len(each) for tag, each in values.items() if each}


def _multiples_between(last_step: int, step: int, period: float) -> int:
    return int(step // period - last_step // period)
