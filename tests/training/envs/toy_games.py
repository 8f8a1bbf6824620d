"""PettingZoo games that follow a script, so that their transitions can be worked out by hand.

An agent observes [the number of moves so far, the game's `level`].
"""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class _Scripted:
    """`moves` has a dict for each move, with any of these keys:

    rewards: by agent. terminated, truncated, joins, vanishes: lists of agents. next: whose turn
    follows, in a turn-based game. After the last move, all remaining agents terminate.
    """

    metadata: ClassVar = {"name": "scripted"}
    render_mode = None

    def __init__(self, agents, moves, late=(), masks=None, sizes=None):
        self.possible_agents, self._first = [*agents, *late], list(agents)
        self._moves, self._masks, self._sizes = moves, masks, sizes or {}
        self.level, self.seeds, self.actions = 0, [], []

    def observation_space(self, agent):
        space = spaces.Box(0, 99, (2,))
        if self._masks == "observation":
            return spaces.Dict(observation=space, action_mask=spaces.MultiBinary(3))
        return space

    def action_space(self, agent):
        return spaces.Discrete(self._sizes.get(agent, 3))

    def observe(self, agent):
        self._observation[:] = self._time, self.level  # One array, as a thrifty game would keep.
        if self._masks in ("observation", "undeclared"):
            return {"observation": self._observation, "action_mask": self._mask(agent)}
        return self._observation

    def _mask(self, agent):
        """Allows one action, the time modulo 3. A finished agent is allowed none."""
        return np.int8(np.arange(3) == self._time % 3) * (agent not in self._finished)

    def _infos(self, agents):
        if self._masks == "info":
            return {agent: {"action_mask": self._mask(agent)} for agent in agents}
        return {agent: {"time": self._time} for agent in agents}

    def _start(self, seed):
        self.seeds.append(seed)
        self.agents, self._time, self._finished = list(self._first), 0, []
        self._observation = np.zeros(2, np.float32)

    def _move(self, action):
        self.actions.append(action)
        move = self._moves[self._time]
        self._time += 1
        self.agents = [agent for agent in self.agents if agent not in move.get("vanishes", ())]
        self.agents += move.get("joins", ())
        truncated = move.get("truncated", ())
        rest = [agent for agent in self.agents if agent not in truncated]
        terminated = move.get("terminated", rest if self._time == len(self._moves) else ())
        self._finished = [*terminated, *truncated]
        return (
            dict.fromkeys(self.agents, 0) | move.get("rewards", {}),
            {agent: agent in terminated for agent in self.agents},
            {agent: agent in truncated for agent in self.agents},
        )


class TurnBased(_Scripted, AECEnv):
    def reset(self, seed=None, options=None):
        self._start(seed)
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in "ab")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "ab")
        self.infos, self.agent_selection = self._infos(self.agents), self.agents[0]

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
            return
        following = self.agents[(self.agents.index(mover) + 1) % len(self.agents)]
        self.agent_selection = self._moves[self._time].get("next", following)
        self.rewards, self.terminations, self.truncations = self._move({mover: action})
        self.infos = self._infos(self.agents)
        kept = self._cumulative_rewards | {mover: 0}
        self._cumulative_rewards = {agent: kept.get(agent, 0) for agent in self.rewards}
        self._accumulate_rewards()
        self._deads_step_first()


class Simultaneous(_Scripted, ParallelEnv):
    def reset(self, seed=None, options=None):
        self._start(seed)
        return {agent: self.observe(agent) for agent in self.agents}, self._infos(self.agents)

    def step(self, actions):
        assert list(actions) == self.agents
        results = self._move(actions)
        observations = {agent: self.observe(agent) for agent in self.agents}
        infos = self._infos(self.agents)
        self.agents = [agent for agent in self.agents if agent not in self._finished]
        return observations, *results, infos


class Bids(ParallelEnv):
    """One move, which pays each agent its action. Every agent observes 0."""

    metadata: ClassVar = {"name": "bids"}

    def __init__(self, agents=("player_0", "player_1"), mask=None, moves=1, actions=None):
        self.possible_agents, self._mask, self._moves = list(agents), mask, moves
        self._actions = actions or spaces.Discrete(3)

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return self._actions

    def reset(self, seed=None, options=None):
        self.agents, self._time = list(self.possible_agents), 0
        return self._each(np.zeros(1, np.float32)), self._each({"action_mask": self._mask})

    def step(self, actions):
        self._time += 1
        observations, infos = self._each(np.zeros(1)), self._each({"action_mask": self._mask})
        ends, cuts = self._each(self._time == self._moves), self._each(False)
        if self._time == self._moves:
            self.agents = []
        return observations, {a: float(np.sum(actions[a])) for a in actions}, ends, cuts, infos

    def _each(self, value):
        return dict.fromkeys(self.agents, value)
