"""One behaviour's past policies and Elo ratings, which self-play draws opponents from."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np

from tf_policy_dists.training.checkpoints.state import (
    WINDOW,
    Arrays,
    SelfPlayCounters,
    SelfPlayState,
    required,
    values_of,
)
from tf_policy_dists.training.data.actor import FrozenWeights
from tf_policy_dists.training.networks.variable_names import name_variables
from tf_policy_dists.training.settings.behavior import SelfPlaySettings


@dataclasses.dataclass(eq=False)
class Rating:
    """An Elo rating. Copies of the latest policy share the object of the policy itself."""

    elo: float


class Snapshot(NamedTuple):
    """A policy as it once was."""

    weights: FrozenWeights
    rating: Rating


def rate_game(player: Rating, opponents: Sequence[Rating], score: float, share: float = 1) -> None:
    """Moves the ratings after a game in which `player` scored 1, 0.5 or 0.

    The player gains `score - expected`, where expected = 1 / (1 + 10 ** ((opponent - player) /
    400)), and the opponent loses as much. That is Elo with K = 1, as in ML-Agents. Several
    opponents count equally, and together for the `share` of a game.
    """
    # The same logistic function as a tanh, which can't overflow.
    expected = [(1 + math.tanh((player.elo - x.elo) * math.log(10) / 800)) / 2 for x in opponents]
    for opponent, chance in zip(opponents, expected, strict=True):
        gain = share * (score - chance) / len(opponents)
        player.elo += gain
        opponent.elo -= gain


class PolicyWindow:
    """The latest `window` snapshots of a policy, and all else that self-play must checkpoint.

    Attributes:
        rating: The rating of the latest policy.
        ratings: `rating`, then the rating of every snapshot so far, even if it has left the window.
            Workers tell each other who played by an index into this list.
        snapshots: The past policies, oldest first.
        counters: The steps since the last snapshot, swap and team change.
    """

    def __init__(self, settings: SelfPlaySettings, model: keras.Model) -> None:
        self.settings, self._variables = settings, name_variables("policy", model.weights)
        self.rating = Rating(settings.initial_elo)
        self.ratings = [self.rating]
        self.snapshots: collections.deque[Snapshot] = collections.deque(maxlen=settings.window)
        self.counters = SelfPlayCounters()
        self._latest: tuple[int, FrozenWeights] | None = None

    def save_if_due(self, steps: int) -> None:
        """Takes a snapshot at the start, and whenever the behaviour has had `save_steps` more."""
        if not self.snapshots or steps - self.counters.saved_at >= self.settings.save_steps:
            self.ratings.append(Rating(self.rating.elo))
            self.snapshots.append(Snapshot(self._weights_at(steps), self.ratings[-1]))
            self.counters.saved_at = steps

    def draw(self, steps: int, random: np.random.Generator) -> Snapshot:
        """An opponent: a copy of the latest policy, or else any snapshot with equal chance."""
        if random.random() < self.settings.play_against_latest_model_ratio:
            return Snapshot(self._weights_at(steps), self.rating)
        return self.snapshots[random.integers(len(self.snapshots))]

    def state(self) -> SelfPlayState:
        """What a checkpoint's header holds."""
        elos = [snapshot.rating.elo for snapshot in self.snapshots]
        return SelfPlayState(elo=self.rating.elo, snapshot_elos=elos, **dict(self.counters))

    def arrays(self) -> Arrays:
        """The snapshots' weights, under their names in a checkpoint."""
        return {
            f"{WINDOW}/{index}/{name}": value
            for index, snapshot in enumerate(self.snapshots)
            for name, value in zip(self._variables, snapshot.weights.values, strict=True)
        }

    def restore(self, state: SelfPlayState, arrays: Mapping[str, np.ndarray]) -> None:
        """Takes over a checkpoint's window. A smaller `window` keeps the newest snapshots.

        Raises:
            ValueError: If a snapshot lacks a weight, or has one of another shape.
        """
        snapshots = []
        for index, elo in enumerate(state.snapshot_elos):
            values = required(arrays, [f"{WINDOW}/{index}/{name}" for name in self._variables])
            if [x.shape for x in values] != [tuple(x.shape) for x in self._variables.values()]:
                raise ValueError(f"snapshot {index} doesn't have the policy's shapes")
            snapshots.append(Snapshot(FrozenWeights(values), Rating(elo)))
        self.snapshots.extend(snapshots)
        self.ratings += [snapshot.rating for snapshot in self.snapshots]
        self.rating.elo, self.counters = state.elo, SelfPlayCounters.model_validate(dict(state))

    def _weights_at(self, steps: int) -> FrozenWeights:
        """The policy's weights, which change only when its behaviour has had more steps."""
        if self._latest is None or self._latest[0] != steps:
            self._latest = steps, FrozenWeights(list(values_of(self._variables).values()))
        return self._latest[1]
