"""Collects each agent's experience under its id, so agents may come, go and decide at any step."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree

from tf_policy_dists.training.data.actor import Actor, Decision, FrozenWeights
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.envs.environment import Agents, Steps

# One agent's row of each array in a batch.
Row = tuple[Any, ...]


class Episode(NamedTuple):
    """A finished episode.

    Attributes:
        reward: The return: the sum of the environment's rewards, undiscounted.
        length: The number of steps.
        info: The `info` of the last step.
        number: How many episodes the collector had seen start before this one.
        group_reward: The sum of its group's rewards, or None if the environment gave none.
        left_early: Whether other members of its group played on. Only POCA keeps track of that.
    """

    reward: float
    length: int
    info: Mapping[str, Any]
    number: int
    group_reward: float | None = None
    left_early: bool = False


@dataclasses.dataclass(slots=True)
class _Agent:
    """One agent's episode. `steps` holds (inputs, decision, reward, next inputs) until a drain."""

    id: int
    episode_number: int
    inputs: Row = ()
    decision: Row = ()
    noise: np.ndarray | None = None
    steps: list[tuple[Row, Row, float, Row]] = dataclasses.field(default_factory=list)
    total_reward: float = 0.0
    group_reward: float | None = None
    length: int = 0
    has_ended: bool = False
    terminated: bool = False


class Collector:
    """Turns one behaviour's steps into actions, trajectories and episodes.

    Call `receive` and then `act` at each step. An update may come between the two.

    Args:
        name: The behaviour's name, for errors.
        actor: Chooses the actions.
        random: The source of the actions' noise.
        time_horizon: After how many of an agent's steps a trajectory is truncated.
        seed_hold_steps: For how many steps an agent keeps the same noise.
        sequence_length: Finished trajectories count as padded to a multiple of this.

    Attributes:
        step_count: The agent steps received so far.
        waiting: How many steps `drain` would return.
        padding: How many more steps the finished trajectories among those count as.
        keeps_steps: Set it to False to act without storing anything.
    """

    def __init__(
        self,
        name: str,
        actor: Actor,
        random: np.random.Generator,
        time_horizon: int = 1,
        seed_hold_steps: int = 1,
        sequence_length: int = 1,
    ) -> None:
        self._name, self._actor, self._policy, self._random = name, actor, actor.policy, random
        self._time_horizon, self._seed_hold_steps = time_horizon, seed_hold_steps
        self._sequence_length = sequence_length
        self._live: dict[int, _Agent] = {}
        self._ended: list[_Agent] = []
        self._deciding: list[_Agent] = []
        self._deciding_inputs: list[np.ndarray] = []
        self._episodes_started = 0
        self.step_count = self.waiting = self.padding = 0
        self.keeps_steps = True

        self._formats = {
            name: (tuple(spec.shape[1:]), spec.dtype.as_numpy_dtype)
            for name, spec in self._policy.input_specs.items()
        }
        self._takes_masks = bool(self._policy.contract.roles.masks)
        # Where each part of a decision is among the actor's flat outputs.
        positions: Any = actor.layout.unflatten(range(actor.layout.num_leaves))
        self._state_positions = positions.next_states
        self._no_action_position = positions.has_no_action
        self._action_positions, self._action_layout = optree.tree_flatten(
            positions.environment_actions
        )

    def receive(self, steps: Steps) -> list[Episode]:
        """Records the rewards and observations of one step, and returns the episodes that ended."""
        episodes = [] if steps.ended is None else self._end_episodes(steps.ended)
        self._deciding = []
        if (deciding := steps.deciding) is not None and len(deciding.ids):
            if (deciding.action_mask is None) == self._policy.has_masks:
                raise ValueError(
                    f"{self._name} must give an action mask with every decision or with none."
                )
            self._deciding = [self._live.get(id_) or self._new_agent(id_) for id_ in deciding.ids]
            self._deciding_inputs = self._record(self._deciding, deciding)
        return episodes

    def act(self, weights: Sequence[FrozenWeights] | None = None) -> Any:
        """The actions of the agents that last asked for one, or None if none did.

        Args:
            weights: What each of those agents acts with, in place of the policy's own weights.
        """
        if not self._deciding:
            return None
        outputs = self._actor(self._deciding_inputs, self._noise(), weights)
        has_no_action = outputs[self._no_action_position]
        self._check_has_action(has_no_action | self._policy.breaks_own_masks(self._deciding_inputs))
        for agent, decision in zip(self._deciding, _rows(outputs), strict=True):
            agent.decision = decision
        # The environment may change the actions that it is given.
        return self._action_layout.unflatten([outputs[i].copy() for i in self._action_positions])

    def _check_has_action(self, has_no_action: np.ndarray) -> None:
        if np.count_nonzero(has_no_action):
            raise ValueError(
                f"The action mask of {self._name} allows agent "
                f"{self._deciding[has_no_action.argmax()].id} no action, though its episode goes "
                "on. Allow at least one action in every branch, or end the episode. If a branch "
                "may be out of play, give the head `optional_branches`."
            )

    def drain(self) -> Trajectory:
        """Hands over the completed steps. An action that awaits its reward stays behind."""
        agents = self._agents_with_steps()
        steps = [step for agent in agents for step in agent.steps]
        inputs, decisions, rewards, next_inputs = zip(*steps, strict=True)
        decision: Any = self._actor.layout.unflatten(_columns(decisions))

        agent_ids = np.empty(len(steps), np.int64)
        terminated, is_cut, ends_episode = np.zeros((3, len(steps)), bool)
        start = 0
        for agent in agents:
            end = start + len(agent.steps)
            agent_ids[start:end] = agent.episode_number
            is_cut[start + self._time_horizon - 1 : end : self._time_horizon] = True
            is_cut[end - 1] = True
            terminated[end - 1], ends_episode[end - 1] = agent.terminated, agent.has_ended
            agent.steps.clear()
            start = end
        self._ended.clear()
        self.waiting = self.padding = 0
        return Trajectory(
            agent_ids=agent_ids,
            inputs=dict(zip(self._formats, _columns(inputs), strict=True)),
            actions=decision.actions,
            raw_actions=decision.raw_actions,
            log_probs=decision.log_probs,
            rewards=np.array(rewards),
            next_inputs=dict(zip(self._formats, _columns(next_inputs), strict=True)),
            terminated=terminated,
            truncated=is_cut & ~terminated,
            ends_episode=ends_episode,
        )

    def abandon_episodes(self) -> None:
        """Forgets every episode, before a reset. Their steps are kept, but none counts as ended."""
        self._ended += [agent for agent in self._live.values() if agent.steps]
        self._live.clear()

    def _agents_with_steps(self) -> list[_Agent]:
        """The agents whose steps `drain` would return, in its order."""
        return [agent for agent in (*self._ended, *self._live.values()) if agent.steps]

    def _new_agent(self, id_: int) -> _Agent:
        agent = self._live[id_] = _Agent(id_, self._episodes_started)
        self._episodes_started += 1
        return agent

    def _end_episodes(self, ended: Agents) -> list[Episode]:
        if not len(ended.ids):
            return []
        agents = [
            self._live.pop(id_) if id_ in self._live else _Agent(id_, -1) for id_ in ended.ids
        ]
        self._record(agents, ended)
        episodes = []
        for row, agent in enumerate(agents):
            if agent.length:
                agent.has_ended = True
                agent.terminated = ended.truncated is None or not ended.truncated[row]
                if agent.steps:
                    self._ended.append(agent)
                    self.padding += -(len(agent.steps) % self._time_horizon) % self._sequence_length
                info = {} if ended.infos is None else dict(ended.infos[row])
                episodes.append(
                    Episode(
                        agent.total_reward,
                        agent.length,
                        info,
                        agent.episode_number,
                        agent.group_reward,
                    )
                )
        return episodes

    def _record(self, agents: list[_Agent], step: Agents) -> list[np.ndarray]:
        """Completes the last step of each agent, and returns the policy's next inputs."""
        inputs = self._inputs(agents, step)
        for agent, row, reward in zip(agents, _rows(inputs), step.rewards.tolist(), strict=True):
            if agent.decision:
                if not math.isfinite(reward):
                    raise FloatingPointError(
                        f"{self._name}: the environment gave agent {agent.id} the reward {reward}."
                    )
                agent.total_reward += reward
                agent.length += 1
                self.step_count += 1
                if self.keeps_steps:
                    agent.steps.append((agent.inputs, agent.decision, reward, row))
                    self.waiting += 1
                    if len(agent.steps) % self._time_horizon == 0:
                        self.padding += -self._time_horizon % self._sequence_length
            agent.inputs = row
        if step.group_rewards is not None:
            self._add_group_rewards(agents, step.group_rewards.tolist())
        return inputs

    def _add_group_rewards(self, agents: list[_Agent], rewards: list[float]) -> None:
        """Adds each reward to the step that was just recorded, but not to the agent's return."""
        for agent, reward in zip(agents, rewards, strict=True):
            if agent.decision:
                if not math.isfinite(reward):
                    raise FloatingPointError(
                        f"{self._name}: the group of agent {agent.id} got the reward {reward}."
                    )
                agent.group_reward = (agent.group_reward or 0.0) + reward
                if self.keeps_steps:
                    inputs, decision, own_reward, next_inputs = agent.steps[-1]
                    agent.steps[-1] = inputs, decision, own_reward + reward, next_inputs

    def _inputs(self, agents: list[_Agent], step: Agents) -> list[np.ndarray]:
        """A new array for each input of the policy, with a row for each of `agents`."""
        policy, inputs = self._policy, []
        masks = policy.read_masks(step.action_mask, len(agents)) if self._takes_masks else {}
        for name, (shape, dtype) in self._formats.items():
            if name in masks:
                inputs.append(masks[name].astype(dtype, order="C"))
            elif name in self._state_positions:
                position, zeros = self._state_positions[name], np.zeros(shape, dtype)
                states = [agent.decision[position] if agent.decision else zeros for agent in agents]
                inputs.append(np.array(states, dtype))
            else:
                inputs.append(self._observation(name, agents, step.observations))
        return inputs

    def _observation(self, name: str, agents: list[_Agent], values: Any) -> np.ndarray:
        for key in self._policy.observation_paths[name]:
            values = values[key]
        if values.shape != (expected := (len(agents), *self._policy.spaces[name].shape)):
            raise ValueError(
                f"{self._name}: {name!r} must have shape {expected}, one row per agent. "
                f"The environment gave {values.shape}."
            )
        shape, dtype = self._formats[name]
        batch = values.astype(dtype, order="C").reshape(len(agents), *shape)
        if batch.dtype.kind == "f" and np.count_nonzero(np.isfinite(batch)) < batch.size:
            row, *index = np.argwhere(~np.isfinite(batch))[0].tolist()
            raise FloatingPointError(
                f"{self._name}: the environment gave agent {agents[row].id} a non-finite "
                f"{name!r}: {batch[row][tuple(index)]} at index {index}."
            )
        return batch

    def _noise(self) -> np.ndarray:
        noise = self._random.random((len(self._deciding), self._actor.noise_width), np.float32)
        if self._seed_hold_steps > 1:
            for agent, row in zip(self._deciding, noise, strict=True):
                if agent.length % self._seed_hold_steps == 0:
                    agent.noise = row
                row[:] = agent.noise
        return noise


def blank_trajectory(actor: Actor, size: int) -> Trajectory:
    """`size` steps of zeros, in the shapes and dtypes that a collector with `actor` gives."""

    def zeros(specs: Any) -> Any:
        return optree.tree_map(
            lambda spec: np.zeros((size, *spec.shape[1:]), spec.dtype.as_numpy_dtype), specs
        )

    decision: Decision = zeros(actor.specs)
    return Trajectory(
        np.zeros(size, np.int64),
        zeros(actor.policy.input_specs),
        decision.actions,
        decision.raw_actions,
        decision.log_probs,
        np.zeros(size),
        zeros(actor.policy.input_specs),
        *np.zeros((3, size), bool),
    )


def _rows(arrays: Sequence[np.ndarray]) -> list[Row]:
    # Faster than zip(*arrays), for which each array raises an IndexError at its end.
    return [tuple([array[row] for array in arrays]) for row in range(len(arrays[0]))]


def _columns(rows: Iterable[Row]) -> list[np.ndarray]:
    return [np.array(column) for column in zip(*rows, strict=True)]
