"""Environments made of the real `mlagents_envs.base_env` classes. Importing this skips without."""

import numpy as np
import pytest

from tf_policy_dists.training.envs.opening import open_environment

base_env = pytest.importorskip(
    "mlagents_envs.base_env",
    reason="needs: pip install --no-deps --ignore-requires-python mlagents-envs",
)


def behavior_spec(shapes=((1,),), continuous=0, branches=(), goals=(), buffers=()):
    """`goals` and `buffers` are the indices of the goal and the variable-length sensors."""
    sizes, kinds = base_env.DimensionProperty, base_env.ObservationType
    sensors = [
        base_env.ObservationSpec(
            shape,
            (sizes.VARIABLE_SIZE, sizes.NONE)
            if index in buffers
            else (sizes.UNSPECIFIED,) * len(shape),
            kinds.GOAL_SIGNAL if index in goals else kinds.DEFAULT,
            f"sensor {index}",
        )
        for index, shape in enumerate(shapes)
    ]
    return base_env.BehaviorSpec(sensors, base_env.ActionSpec(continuous, branches))


def decisions(ids, obs, reward=0.0, mask=None, group_reward=0.0):
    ids, obs, reward, groups, group_reward = _columns(ids, obs, reward, group_reward)
    return base_env.DecisionSteps(obs, reward, ids, mask, groups, group_reward)


def endings(ids, obs, reward=0.0, interrupted=False, group_reward=0.0):
    ids, obs, reward, groups, group_reward = _columns(ids, obs, reward, group_reward)
    interrupted = np.broadcast_to(interrupted, ids.shape)
    return base_env.TerminalSteps(obs, reward, interrupted, ids, groups, group_reward)


def _columns(ids, obs, *rewards):
    ids = np.array(ids, np.int32)
    reward, group_reward = (np.full(ids.shape, each, np.float32) for each in rewards)
    return ids, [np.array(x, np.float32) for x in obs], reward, np.zeros_like(ids), group_reward


class ScriptedEnv(base_env.BaseEnv):
    """Runs a generator, which yields {name: (decisions, endings)} and is sent the actions.

    A behaviour's spec shows only once the generator has named it, as in Unity.
    """

    def __init__(self, specs, script):
        self._specs, self._script = specs, script
        self.is_closed = False

    @property
    def behavior_specs(self):
        return base_env.BehaviorMapping({name: self._specs[name] for name in self._seen})

    def reset(self):
        self._running, self._seen, self._actions = self._script(), {}, None
        self.step()

    def step(self):
        self._steps, self._actions = self._running.send(self._actions), {}
        self._seen.update(self._steps)

    def get_steps(self, behavior_name):
        spec = self._specs[behavior_name]
        deciding, ended = self._steps.get(behavior_name, (None, None))
        return (
            deciding or base_env.DecisionSteps.empty(spec),
            ended or base_env.TerminalSteps.empty(spec),
        )

    def set_actions(self, behavior_name, action):
        spec, count = self._specs[behavior_name].action_spec, len(self.get_steps(behavior_name)[0])
        assert isinstance(action, base_env.ActionTuple)
        assert action.continuous.shape == (count, spec.continuous_size)
        assert action.discrete.shape == (count, spec.discrete_size)
        assert (np.abs(action.continuous) <= 1).all()
        self._actions[behavior_name] = action

    def set_action_for_agent(self, behavior_name, agent_id, action):
        raise NotImplementedError

    def close(self):
        self.is_closed = True


def walk_to_goal(continuous, branches, step_size=0.2):
    """One agent sees a goal of -1 or +1, and each action moves its own position towards an edge.

    A step costs 0.01. Once all positions are at an edge, the episode ends and pays 1.06 times the
    mean of position * goal. A random policy earns less than 0.
    """

    def script():
        rng, ended = np.random.default_rng(0), None
        while True:
            goal, positions, reward = rng.choice([-1.0, 1.0]), np.zeros(continuous + branches), 0.0
            while np.abs(positions).min() < 1 - 1e-6:
                action = (yield {"Walker": (decisions([0], [[[goal]]], reward), ended)})["Walker"]
                moves = np.concatenate([action.continuous[0], 2 * action.discrete[0] - 1])
                positions = np.clip(positions + np.clip(moves, -step_size, step_size), -1, 1)
                reward, ended = -0.01, None
            ended = endings([0], [[[goal]]], 1.06 * np.mean(positions * goal))

    return ScriptedEnv({"Walker": behavior_spec([(1,)], continuous, (2,) * branches)}, script)


def as_trainer_sees(scene):
    """`scene` behind the adapter that `train` gives it."""
    with open_environment(scene) as environment:  # This leaves an object open.
        return environment
