"""Elo, and which snapshots a window keeps and draws."""

import collections

import keras
import numpy as np
import pytest

from tf_policy_dists.training.runs.policy_window import PolicyWindow, Rating, rate_game
from tf_policy_dists.training.settings.behavior import SelfPlaySettings


@pytest.mark.parametrize(
    ("opponents", "score", "gains"),
    [
        ([1200], 1, [1 / 2]),
        ([1200], 0.5, [0]),
        # 400 points are odds of 10 to 1, and 800 are 100 to 1.
        ([1600], 1, [10 / 11]),
        ([1600], 0.5, [1 / 2 - 1 / 11]),
        ([400], 0, [-100 / 101]),
        ([1600, 800], 1, [5 / 11, 1 / 22]),
        ([1e9], 1, [1]),
    ],
)
def test_a_game_moves_as_many_points_as_its_result_was_unexpected(opponents, score, gains):
    player, others = Rating(1200), list(map(Rating, opponents))
    rate_game(player, others, score)
    assert player.elo == pytest.approx(1200 + sum(gains), abs=1e-9)
    assert [x.elo for x in others] == pytest.approx(np.subtract(opponents, gains), abs=1e-9)


def filled_window(**settings):
    """The window of a policy whose one weight, and rating, are its step count."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    window = PolicyWindow(SelfPlaySettings(**settings), model)
    for steps in range(0, 50, 4):
        model.weights[0].assign([[steps]])
        window.rating.elo = steps
        window.save_if_due(steps)
    return window


def described(snapshots):
    return [(x.weights.values[0].item(), x.rating.elo) for x in snapshots]


def test_the_window_has_the_newest_snapshots_with_the_ratings_that_they_had():
    assert described(filled_window(save_steps=10, window=9).snapshots) == [
        (steps, steps) for steps in (0, 12, 24, 36, 48)
    ]
    assert described(filled_window(save_steps=20, window=2).snapshots) == [(20, 20), (40, 40)]


def test_an_opponent_is_the_latest_policy_by_the_ratio_and_otherwise_any_snapshot():
    window = filled_window(save_steps=20, play_against_latest_model_ratio=0.7)
    random = np.random.default_rng(0)
    counts = collections.Counter(described(window.draw(48, random) for _ in range(10_000)))
    expected = {(48, 48): 7000, (0, 0): 1000, (20, 20): 1000, (40, 40): 1000}
    assert counts == pytest.approx(expected, abs=190)  # Four standard deviations.


def test_a_game_against_the_latest_policy_leaves_its_rating_alone():
    window = filled_window(play_against_latest_model_ratio=1)
    rate_game(window.rating, [window.draw(48, np.random.default_rng(0)).rating], 1)
    assert window.rating.elo == 48


def test_a_smaller_window_restores_the_newest_snapshots():
    saved = filled_window(save_steps=20)
    window = filled_window(window=2)
    window.restore(saved.state(), saved.arrays())
    assert described(window.snapshots) == [(20, 20), (40, 40)]
