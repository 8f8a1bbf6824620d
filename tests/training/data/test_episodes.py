import numpy as np
import pytest

from tf_policy_dists.training.data.episodes import EpisodeSums


@pytest.mark.parametrize("gamma", [0.0, 0.9, 1.0])
def test_running_sums_follow_each_episode_across_trajectories(gamma):
    random, sums = np.random.default_rng(0), EpisodeSums(gamma)
    playing, totals = [0, 1, 2], {}
    for size in (1, 40, 3, 200, 7):
        values, ends = random.normal(size=size), random.random(size) < 0.05
        episodes, expected = [], []
        for value, is_last, seat in zip(values, ends, random.integers(3, size=size), strict=True):
            episodes.append(episode := playing[seat])
            totals[episode] = gamma * totals.get(episode, 0.0) + value
            expected.append(totals[episode])
            if is_last:
                playing[seat] = max(playing) + 1
        np.testing.assert_allclose(sums.add(values, np.array(episodes), ends), expected, atol=1e-12)
