"""What learns beside an algorithm: the normalisers, the reward signals, and cloning."""

from __future__ import annotations

import collections
import math
from typing import Any

import numpy as np
import optree

from tf_policy_dists.training.algorithms.algorithm import Algorithm
from tf_policy_dists.training.algorithms.behavioral_cloning import DEFAULT_EPOCHS, BehavioralCloning
from tf_policy_dists.training.algorithms.off_policy import OffPolicyAlgorithm, replayed
from tf_policy_dists.training.data.episodes import EpisodeSums
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.envs.environment import take_rows
from tf_policy_dists.training.gradients.gradient_loop import shuffled_minibatches
from tf_policy_dists.training.rewards.learned_signal import LearnedSignal
from tf_policy_dists.training.rewards.reward_signal import ExtrinsicReward, checked_rewards

# An off-policy step is quicker than an update of the normalisers, so they wait for this many.
OBSERVED_BATCH = 128


class AuxiliaryLearning:
    """Trains an algorithm's reward signals and clones demonstrations, at ML-Agents' pace.

    | | on-policy | off-policy |
    |---|---|---|
    | a signal | has the policy's epochs and batch size | a replayed batch for every
      `reward_signal_steps_per_update` steps |
    | cloning | follows each update | follows every `steps_per_update` steps |

    Call `observe` with new steps before the algorithm gets them, and `update` once it has learned.
    """

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm, setup = algorithm, algorithm.setup
        self._hyper = algorithm.hyperparameters
        self._signals = [x for x in setup.reward_signals if not isinstance(x, ExtrinsicReward)]
        self._learned = [x for x in self._signals if isinstance(x, LearnedSignal)]
        has_pace = algorithm.is_on_policy or isinstance(algorithm, OffPolicyAlgorithm)
        if (self._learned or setup.settings.behavioral_cloning) and not has_pace:
            raise ValueError(
                f"{type(algorithm).__name__} can't train a reward signal's networks, or clone. "
                "Remove them from the settings, or derive it from OffPolicyAlgorithm."
            )
        builders = [setup.builder, *(x.builder for x in self._learned if x.updates_normalizers)]
        self._builders = [builder for builder in builders if builder.normalizers]
        self._cloning = BehavioralCloning(setup) if setup.settings.behavioral_cloning else None
        self._unobserved: list[Trajectory] = []
        self._running_sums = [EpisodeSums() for _ in self._signals]
        self._episode_sums: dict[str, list[float]] = collections.defaultdict(list)
        self._last_step: int | None = None

    def observe(self, trajectory: Trajectory) -> None:
        """Shows new steps to the signals, the normalisers, and each episode's sum of rewards."""
        for signal in self._signals:
            signal.observe(trajectory)
        if not self._signals and not self._builders:
            return
        self._unobserved.append(trajectory)
        cluster = self._algorithm.setup.cluster
        may_wait = not self._algorithm.is_on_policy and cluster.size == 1
        if may_wait and sum(x.size for x in self._unobserved) < OBSERVED_BATCH:
            return
        waiting, self._unobserved = self._unobserved, []
        inputs = _joined([steps.inputs for steps in waiting])
        for builder in self._builders:
            builder.update_normalizers(inputs, cluster.sum)
        if self._signals:
            self._sum_rewards(_joined(waiting))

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
        count = math.ceil(self._algorithm.steps_per_update)
        steps = take_rows(trajectory, np.resize(random.permutation(trajectory.size), count))
        size = min(max(self._hyper.batch_size // self._algorithm.setup.cluster.size, 1), count)
        epochs = getattr(self._hyper, "num_epoch", DEFAULT_EPOCHS)
        schedule = shuffled_minibatches(count, count // size, size, epochs, random)
        return self._learn(steps, schedule, random)

    def _learn_from_replay(self, random: np.random.Generator) -> list[dict[str, float]]:
        if not self._learned:
            return []
        assert isinstance(self._algorithm, OffPolicyAlgorithm)
        steps = replayed(self._algorithm, random)
        schedule = np.arange(steps.size, dtype=np.int32)[None]
        return self._learn(steps, schedule, random)

    def _learn(
        self, steps: Trajectory, schedule: np.ndarray, random: np.random.Generator
    ) -> list[dict[str, float]]:
        """Trains each learned signal on the minibatches `schedule` [M, B], and returns metrics."""
        return [
            x.gradient_loop(x.steps_of(steps), schedule, x.settings.learning_rate, random)
            for x in self._learned
        ]

    def _sum_rewards(self, trajectory: Trajectory) -> None:
        ends = trajectory.ends_episode
        for signal, running in zip(self._signals, self._running_sums, strict=True):
            rewards = checked_rewards(signal, trajectory) * signal.strength
            sums = running.add(rewards, trajectory.agent_ids, ends)
            self._episode_sums[f"Policy/{signal.name} Reward"] += sums[ends].tolist()

    def _means(self, results: list[dict[str, float]]) -> dict[str, float]:
        """The mean of each tag in `results`, and of the episodes' sums since the last call."""
        values, self._episode_sums = self._episode_sums, collections.defaultdict(list)
        for result in results:
            for tag, value in result.items():
                values[tag].append(value)
        return {tag: sum(each) / len(each) for tag, each in values.items() if each}


def _joined(nests: list[Any]) -> Any:
    """Nests of arrays, end to end."""
    return nests[0] if len(nests) == 1 else optree.tree_map(lambda *x: np.concatenate(x), *nests)


def _multiples_between(last_step: int, step: int, period: float) -> int:
    return int(step // period - last_step // period)
