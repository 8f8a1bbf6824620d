"""Turns the steps of any number of agents into actions and trajectories, on whole arrays.

Each observation that an agent reports is a *sighting*, numbered in order of arrival. A step leads
from one of an agent's sightings to its next, so each observation is stored only once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import optree

from tf_policy_dists.training.data.actor import Actor, Decision, FrozenWeights
from tf_policy_dists.training.data.agent_table import AgentTable
from tf_policy_dists.training.data.episodes import NO_EPISODES, Episodes
from tf_policy_dists.training.data.groups import Groups, Report
from tf_policy_dists.training.data.step_log import StepLog
from tf_policy_dists.training.data.trajectory import NO_SIGHTING, Trajectory
from tf_policy_dists.training.envs.environment import Agents, Steps

# After this many steps of the same agents, a collector expects more, and books them together.
_CALM_STEPS = 4


class Collector:
    """Follows one behaviour's agents, which may come, go and decide at any step.

    Call `receive` and then `act` at each step. An update may come between the two.

    Args:
        name: The behaviour's name, for errors.
        actor: Chooses the actions.
        random: The source of the actions' noise.
        time_horizon: After how many of an agent's steps a trajectory is truncated.
        seed_hold_steps: For how many steps an agent keeps the same noise.
        sequence_length: The steps in each sequence that trains recurrent state.
        with_groups: Whether trajectories have a `group`.

    Attributes:
        step_count: The agent steps received so far.
        waiting: How many steps `drain` would return.
        padding: The steps of padding that bring the finished trajectories among those to a
            multiple of `sequence_length`.
        keeps_steps: Set it to False to act, from then on, without storing anything.
        weights: What the episodes that start from now on act with. None is the policy's own.
    """

    def __init__(
        self,
        name: str,
        actor: Actor,
        random: np.random.Generator,
        time_horizon: int = 1,
        seed_hold_steps: int = 1,
        sequence_length: int = 1,
        with_groups: bool = False,
    ) -> None:
        self._name, self._actor, self._policy, self._random = name, actor, actor.policy, random
        self._time_horizon, self._seed_hold_steps = time_horizon, seed_hold_steps
        self._sequence_length = sequence_length
        self.step_count = self.waiting = self.padding = self._episodes_started = 0
        self.keeps_steps = True
        self.weights: FrozenWeights | None = None
        self._has_frozen_weights = False
        self._groups = Groups() if with_groups else None

        self._formats = {
            name: (tuple(spec.shape[1:]), spec.dtype.as_numpy_dtype)
            for name, spec in self._policy.input_specs.items()
        }
        self._takes_masks = bool(self._policy.contract.roles.masks)
        # Where each part of a decision is among the actor's flat outputs.
        positions: Any = actor.layout.unflatten(range(actor.layout.num_leaves))
        self._state_positions: dict[str, int] = positions.next_states
        self._no_action_position = positions.has_no_action
        self._action_positions, self._action_layout = optree.tree_flatten(
            positions.environment_actions
        )
        stored: Any = (positions.actions, positions.raw_actions, positions.log_probs)
        self._stored_positions: list[int] = optree.tree_leaves(stored)
        self._log = StepLog(list(self._formats), optree.tree_structure(stored), self._groups)

        blanks = {
            "sighting": np.array(NO_SIGHTING),
            **dict.fromkeys(("episode", "length"), np.array(0)),
            "return": np.array(0.0),
            "group_return": np.array(np.nan),
            "weights": np.array(None),
            **{f"state/{name}": np.zeros(*self._formats[name]) for name in self._state_positions},
        }
        if sequence_length > 1:
            blanks["drained_length"] = np.array(0)
        if seed_hold_steps > 1:
            blanks["noise"] = np.zeros(actor.noise_width, np.float32)
        self._table = AgentTable(blanks)
        self._agents = self._table.columns
        # The ids of the latest deciding agents, as bytes, and their rows.
        self._latest_ids, self._rows = b"", np.empty(0, np.intp)
        self._deciding_inputs: list[np.ndarray] | None = None
        # Groups, padding and held noise need the agents' rows up to date at every step.
        self._may_defer = not with_groups and sequence_length == seed_hold_steps == 1
        self._calm_steps, self._deferred_rewards = 0, list[np.ndarray]()

    def receive(self, steps: Steps) -> Episodes:
        """Records the rewards and observations of one step, and returns the episodes that ended."""
        deciding, ended = steps
        episodes, self._deciding_inputs = NO_EPISODES, None
        leaving = staying = None
        if ended is None and deciding is not None and self._defer(deciding):
            return episodes
        self._book_deferred()
        if ended is not None and len(ended.ids) and (ending := self._end_episodes(ended)):
            episodes, leaving = ending
        if deciding is not None and len(deciding.ids):
            staying = self._await_decisions(deciding)
        if self._groups is not None and (leaving or staying):
            episodes.left_early[:] = self._groups.receive(leaving, staying, self.keeps_steps)
        return episodes

    def act(self) -> Any:
        """The actions of the agents that last asked for one, or None if none did."""
        if (inputs := self._deciding_inputs) is None:
            return None
        outputs = self._decide(inputs, self._noise())
        if (position := self._no_action_position) is not None:
            self._refuse_no_action(outputs[position] | self._policy.breaks_own_masks(inputs))
        for name, position in self._state_positions.items():
            self._agents[f"state/{name}"][self._rows] = outputs[position]
        if self.keeps_steps:
            self._log.add_decisions([outputs[i] for i in self._stored_positions])
        # The environment may change the actions that it is given.
        return self._action_layout.unflatten([outputs[i].copy() for i in self._action_positions])

    def drain(self) -> Trajectory:
        """Hands over the completed steps. An action that awaits its reward stays behind."""
        self._book_deferred()
        self._calm_steps = 0
        trajectory = self._log.drain(self._time_horizon)
        self._log.compact(self._agents["sighting"])
        if self._sequence_length > 1:
            self._agents["drained_length"][:] = self._agents["length"]
        self.waiting = self.padding = 0
        return trajectory

    def abandon_episodes(self) -> None:
        """Forgets every episode, before a reset. Their steps are kept, but none counts as ended."""
        self._book_deferred()
        self._table.free(slice(None))
        self._deciding_inputs, self._calm_steps = None, 0
        if self._groups is not None:
            self._groups.abandon_episodes()

    def _defer(self, deciding: Agents) -> bool:
        """Takes a step of the same agents as before, without touching their rows, if it can.

        With few agents, a step's time is mostly its number of NumPy calls, and this halves it.
        """
        is_usual = self._may_defer and self.keeps_steps and deciding.group_rewards is None
        is_usual = is_usual and len(self._rows) > 0
        if not (is_usual and np.asarray(deciding.ids, np.int64).tobytes() == self._latest_ids):
            self._calm_steps = 0
            return False
        self._calm_steps += 1
        if self._calm_steps <= _CALM_STEPS:
            return False
        inputs = self._deciding_inputs = self._decision_inputs(deciding)
        self._deferred_rewards.append(self._finite(deciding.rewards, None, deciding, "agent"))
        count = len(self._rows)
        self._log.count += count
        self._log.add_inputs(inputs)
        self.step_count += count
        self.waiting += count
        return True

    def _book_deferred(self) -> None:
        """Does what `_record` would have done for each deferred step."""
        if not self._deferred_rewards:
            return
        agents, rows, rewards = self._agents, self._rows, np.array(self._deferred_rewards)
        self._deferred_rewards.clear()
        sightings = np.arange(self._log.count - rewards.size, self._log.count)
        previous = np.concatenate([agents["sighting"][rows], sightings[: -len(rows)]])
        episodes = np.tile(agents["episode"][rows], len(rewards))
        self._log.add_steps(previous, rewards.ravel(), episodes)
        agents["sighting"][rows] = sightings[-len(rows) :]
        agents["return"][rows] += rewards.sum(axis=0)
        agents["length"][rows] += len(rewards)

    def _end_episodes(self, ended: Agents) -> tuple[Episodes, Report] | None:
        self._calm_steps = 0
        rows, is_known = self._table.find(np.asarray(ended.ids, np.int64))
        is_playing = is_known & (self._agents["sighting"][rows] != NO_SIGHTING)
        if np.count_nonzero(is_playing) < len(rows) or _has_repeats(rows):
            # An agent that ends without having acted is ignored.
            _, first = np.unique(rows[is_playing], return_index=True)
            if not len(kept := np.flatnonzero(is_playing)[np.sort(first)]):
                return None
            ended, rows = _take_agents(ended, kept), rows[kept]
        report = self._record(ended, rows, self._inputs(ended, rows), has_ended=True)
        if self.keeps_steps:
            terminated = np.logical_not(False if ended.truncated is None else ended.truncated)
            self._log.add_endings(report.sightings, terminated)
        agents = self._agents
        episodes = Episodes(
            agents["return"][rows],
            agents["length"][rows],
            ended.infos,
            report.episodes,
            agents["group_return"][rows],
            left_early=np.zeros(len(rows), bool),
        )
        self._table.free(rows)
        return episodes, report

    def _await_decisions(self, deciding: Agents) -> Report:
        ids = np.asarray(deciding.ids, np.int64)
        if (as_bytes := ids.tobytes()) != self._latest_ids:
            if _has_repeats(ids):
                raise ValueError(f"{self._name} gave one id to two agents that decide: {ids}.")
            self._rows, self._latest_ids = self._table.rows_for(ids), as_bytes
        self._deciding_inputs = self._decision_inputs(deciding)
        return self._record(deciding, self._rows, self._deciding_inputs, has_ended=False)

    def _record(
        self, step: Agents, rows: np.ndarray, inputs: list[np.ndarray], has_ended: bool
    ) -> Report:
        """Logs a sighting of each agent, which completes its last step or starts its episode."""
        agents = self._agents
        previous, sightings = agents["sighting"][rows], self._log.count + np.arange(len(rows))
        self._log.count += len(rows)
        agents["sighting"][rows] = sightings
        is_new = previous == NO_SIGHTING
        if newcomers := int(np.count_nonzero(is_new)):
            agents["episode"][rows[is_new]] = self._episodes_started + np.arange(newcomers)
            agents["weights"][rows[is_new]] = self.weights
            self._episodes_started += newcomers
            self._has_frozen_weights |= self.weights is not None
        report = Report(step, previous, sightings, agents["episode"][rows])
        completed = len(rows) - newcomers
        self.step_count += completed

        rewards = self._finite(step.rewards, is_new if newcomers else None, step, "agent")
        agents["return"][rows] += rewards
        agents["length"][rows] += ~is_new
        if step.group_rewards is not None:
            # The agent learns from its group's reward too, but its return counts only its own.
            shared = self._finite(step.group_rewards, is_new, step, "the group of agent")
            agents["group_return"][rows] = np.nan_to_num(agents["group_return"][rows]) + shared
            rewards = rewards + shared
        if self.keeps_steps:
            self._log.add_inputs(inputs)
            self._log.add_steps(previous, rewards, report.episodes)
            self.waiting += completed
            if self._sequence_length > 1:
                self.padding += self._padding_of(rows[~is_new], has_ended)
        return report

    def _padding_of(self, rows: np.ndarray, has_ended: bool) -> int:
        """The padding of the trajectories that these agents' latest steps have finished."""
        waiting = self._agents["length"][rows] - self._agents["drained_length"][rows]
        lengths = (waiting - 1) % self._time_horizon + 1
        finished = lengths if has_ended else lengths[lengths == self._time_horizon]
        return int((-finished % self._sequence_length).sum())

    def _refuse_no_action(self, has_no_action: np.ndarray) -> None:
        if np.count_nonzero(has_no_action):
            agent = np.frombuffer(self._latest_ids, np.int64)[has_no_action.argmax()]
            raise ValueError(
                f"The action mask of {self._name} allows agent {agent} no action, though its "
                "episode goes on. Allow at least one action in every branch, or end the episode. "
                "If a branch may be out of play, give the head `optional_branches`. With "
                "`points_at`, only an entity that is present counts as an action."
            )

    def _finite(self, given: Any, is_new: Any, step: Agents, receiver: str) -> np.ndarray:
        """A checked float64 copy of rewards. Those at an episode's start become 0."""
        rewards = np.array(given if is_new is None else np.where(is_new, 0, given), np.float64)
        if np.count_nonzero(is_finite := np.isfinite(rewards)) < len(rewards):
            row = int(is_finite.argmin())
            raise FloatingPointError(
                f"{self._name}: the environment gave {receiver} {step.ids[row]} the reward "
                f"{rewards[row]}."
            )
        return rewards

    def _decision_inputs(self, deciding: Agents) -> list[np.ndarray]:
        if (deciding.action_mask is None) == self._policy.has_masks:
            raise ValueError(
                f"{self._name} must give an action mask with every decision or with none."
            )
        return self._inputs(deciding, self._rows)

    def _inputs(self, step: Agents, rows: np.ndarray) -> list[np.ndarray]:
        """A new array for each input of the policy, with a row for each agent."""
        masks = self._policy.read_masks(step.action_mask, len(rows)) if self._takes_masks else {}
        inputs = []
        for name, (_, dtype) in self._formats.items():
            if name in masks:
                inputs.append(masks[name].astype(dtype, order="C"))
            elif name in self._state_positions:
                inputs.append(self._agents[f"state/{name}"][rows])
            else:
                inputs.append(self._observation(name, step))
        return inputs

    def _observation(self, name: str, step: Agents) -> np.ndarray:
        values, count = step.observations, len(step.ids)
        for key in self._policy.observation_paths[name]:
            values = values[key]
        if values.shape != (expected := (count, *self._policy.spaces[name].shape)):
            raise ValueError(
                f"{self._name}: {name!r} must have shape {expected}, one row per agent. "
                f"The environment gave {values.shape}."
            )
        shape, dtype = self._formats[name]
        batch = values.astype(dtype, order="C").reshape(count, *shape)
        if batch.dtype.kind == "f" and np.count_nonzero(np.isfinite(batch)) < batch.size:
            row, *index = np.argwhere(~np.isfinite(batch))[0].tolist()
            raise FloatingPointError(
                f"{self._name}: the environment gave agent {step.ids[row]} a non-finite "
                f"{name!r}: {batch[row][tuple(index)]} at index {index}."
            )
        return batch

    def _noise(self) -> np.ndarray:
        rows = self._rows
        noise = self._random.random((len(rows), self._actor.noise_width), np.float32)
        if self._seed_hold_steps == 1:
            return noise
        held = self._agents["noise"]
        is_due = self._agents["length"][rows] % self._seed_hold_steps == 0
        held[rows[is_due]] = noise[is_due]
        return held[rows]

    def _decide(self, inputs: list[np.ndarray], noise: np.ndarray) -> Sequence[np.ndarray]:
        """Calls the actor once for each set of weights that the deciding agents have."""
        if not self._has_frozen_weights:
            return self._actor(inputs, noise, None)
        weights, outputs = self._agents["weights"][self._rows], None
        is_left = np.ones(len(weights), bool)
        while is_left.any():
            chosen = weights[is_left.argmax()]
            rows = np.flatnonzero(weights == chosen)
            parts = self._actor([x[rows] for x in inputs], noise[rows], chosen)
            outputs = outputs or [np.empty((len(weights), *x.shape[1:]), x.dtype) for x in parts]
            for output, part in zip(outputs, parts, strict=True):
                output[rows] = part
            is_left[rows] = False
        assert outputs is not None
        return outputs


def _take_agents(agents: Agents, rows: np.ndarray) -> Agents:
    """The agents in these `rows`."""
    lists = {name: getattr(agents, name) for name in ("ids", "truncated", "groups", "games")}
    arrays = {name: np.asarray(x) for name, x in lists.items() if x is not None}
    infos = agents.infos and [agents.infos[row] for row in rows]
    taken: Any = agents._replace(infos=None, **arrays)
    taken = optree.tree_map(lambda array: array[rows], taken)
    return taken._replace(infos=infos)


def _has_repeats(values: np.ndarray) -> bool:
    is_rising = np.count_nonzero(values[1:] > values[:-1]) == len(values) - 1
    return not is_rising and len(np.unique(values)) < len(values)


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
