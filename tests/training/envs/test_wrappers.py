"""Wrappers with running statistics, and the facts that a run records about its environment."""

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers.utils import RunningMeanStd
from pettingzoo.utils import BaseParallelWrapper

from tests.training.envs.test_autoreset import play
from tests.training.envs.toy_envs import Fixed
from tf_policy_dists.training.envs.opening import open_environment


def normalized():
    return wrappers.TimeLimit(wrappers.NormalizeObservation(Fixed()), 5)


def holding(wrapper, env, **attributes):
    """A hand-written wrapper with these attributes."""
    vars(wrapped := wrapper(env)).update(attributes)
    return wrapped


class Resetting(gymnasium.Wrapper):
    def reset(self, **options):
        return self.env.reset(**options)


def normalized_game():
    statistics = {"first": RunningMeanStd(shape=(2,))}
    return holding(BaseParallelWrapper, None, by_agent=statistics)


NORMALIZED = {
    "object": normalized,
    "function": lambda: normalized,
    "one copy of two": lambda: SyncVectorEnv(
        [lambda: Fixed(normalized().observation_space), normalized]
    ),
    "processes": lambda: AsyncVectorEnv([normalized]),
    "vector": lambda: wrappers.vector.DictInfoToList(
        wrappers.vector.NormalizeObservation(SyncVectorEnv([Fixed]))
    ),
    "by hand": lambda: holding(gymnasium.ObservationWrapper, Fixed(), n=0, mean=0.0, m2=0.0),
    "another name": lambda: holding(Resetting, Fixed(), scale=RunningMeanStd(shape=(2,))),
    "game": normalized_game,
}


@pytest.mark.parametrize("evaluates", [False, True])
@pytest.mark.parametrize("kind", NORMALIZED)
def test_running_statistics_of_observations_are_refused(kind, evaluates):
    remedy = "update_running_mean=False" if evaluates else "normalize: true"
    with pytest.raises(ValueError, match=f"running statistics.*{remedy}"):
        open_environment(env := NORMALIZED[kind](), evaluates=evaluates).__enter__()
    if kind == "processes":
        env.close()


def test_running_statistics_are_refused_in_a_subprocess():
    with pytest.raises(ValueError, match="running statistics"):
        open_environment(normalized, subprocesses=True).__enter__()


def test_frozen_statistics_can_be_played_behind_but_not_trained_behind():
    env = wrappers.NormalizeObservation(Fixed(observation=np.float32([5, 7])))
    env.obs_rms.mean[:], env.update_running_mean = 5, False
    (step,) = play(open_environment(env, evaluates=True), 1)
    np.testing.assert_allclose(step.deciding.observations, [[0, 2]], rtol=1e-6)
    play(open_environment(lambda: env, subprocesses=True, evaluates=True), 1)
    with pytest.raises(ValueError, match="running statistics"):
        open_environment(env).__enter__()


@pytest.mark.parametrize(
    "make",
    [
        lambda: wrappers.NormalizeReward(Fixed()),
        lambda: wrappers.RecordEpisodeStatistics(wrappers.FrameStackObservation(Fixed(), 2)),
        lambda: holding(gymnasium.ObservationWrapper, Fixed(), mean=np.ones(2), std=np.ones(2)),
        lambda: holding(Resetting, Fixed(), lengths=RunningMeanStd()),
        lambda: holding(gymnasium.ObservationWrapper, Fixed(), mean=0.5, std=0.2, n=4),
        # A bonus for novelty keeps statistics of observations that it doesn't change.
        lambda: holding(gymnasium.RewardWrapper, Fixed(), obs_rms=RunningMeanStd(shape=(2,))),
    ],
)
def test_other_statistics_and_fixed_scales_are_accepted(make):
    with open_environment(make()) as environment:
        assert environment.name == "Fixed"


def test_normalized_rewards_keep_one_scale_while_a_policy_is_scored():
    def rewards(opened):
        return [step.deciding.rewards[0] for step in play(opened, 3)]

    env = wrappers.NormalizeReward(Fixed())
    np.testing.assert_allclose(rewards(open_environment(env, evaluates=True)), 0.5)
    with open_environment(lambda: wrappers.NormalizeReward(Fixed())) as environment:
        copy = open_environment(environment.new_copy())
        np.testing.assert_allclose(rewards(copy), 0.5)
    assert len(set(rewards(open_environment(env)))) == 3


def test_one_problem_has_the_same_facts_in_every_form():
    def facts(env, **env_kwargs):
        with open_environment(env, env_kwargs=env_kwargs) as environment:
            return environment.made_with

    def make(**env_kwargs):
        return gymnasium.make("Pendulum-v1", **{"g": 3.7} | env_kwargs)

    expected = facts("Pendulum-v1", g=3.7)
    assert (expected["g"], expected["max_episode_steps"]) == ("3.7", "200")
    watched = wrappers.RecordEpisodeStatistics(make(render_mode="rgb_array"))
    for env in (make, watched, SyncVectorEnv([make]), gymnasium.make_vec("Pendulum-v1", 2, g=3.7)):
        assert facts(env) == expected
    others = [make(g=1.0), wrappers.TimeLimit(make(), 9)]
    others += [wrappers.FrameStackObservation(make(), size) for size in (2, 3)]
    assert len({str(each) for each in [expected, *map(facts, others)]}) == 5
