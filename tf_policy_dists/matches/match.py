"""Plays whole games from each seat, and decides who won."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from tf_policy_dists.acting.policy import Policy
from tf_policy_dists.matches.legal_moves import LegalMoves
from tf_policy_dists.matches.players import RANDOM, Players
from tf_policy_dists.matches.results import LOSS, WIN, Results
from tf_policy_dists.spaces.description import describe_space
from tf_policy_dists.spaces.observation_checks import IndexCheck
from tf_policy_dists.specs.action_spaces import check_action_spaces_match
from tf_policy_dists.training.envs.action_masks import without_mask
from tf_policy_dists.training.envs.environment import (
    Agents,
    Behavior,
    Environment,
    Steps,
    compare_returns,
)
from tf_policy_dists.training.envs.games.agent_mapping import (
    check_names_match,
    default_behavior,
    matching_keys,
)
from tf_policy_dists.training.envs.games.api import (
    Agent,
    Event,
    Exit,
    Rewards,
    Turn,
    declared_part,
    open_game,
)
from tf_policy_dists.training.envs.gymnasium_api import ActionWriter

logger = logging.getLogger(__name__)

# The seat of the agents that `seats` leaves out.
_OTHERS = ""

# `play_episodes`, with any step limit and video.
Play = Callable[..., np.ndarray]


class _Game(NamedTuple):
    """One finished game: each seat's return, the seats that moved illegally, and a hash of it."""

    returns: dict[str, float]
    forfeits: set[str]
    fingerprint: int

    def outcome(self, seat: str) -> int:
        if self.forfeits:
            return LOSS if seat in self.forfeits else WIN
        own = self.returns[seat]
        best = max((value for other, value in self.returns.items() if other != seat), default=own)
        return compare_returns(own, best)


class _Table(Environment):
    """One game as one episode. It shows the turns that are due, and takes a move for each.

    The training adapter can't serve here: it batches observations, whereas an outside player gets
    the game's own, and it starts the next game before a video has the last frame.

    Attributes:
        totals: The return so far of every agent that has been in the game.
        fouls: The agents that made an illegal move, which ends the game.
        fingerprint: A hash of the moves.
    """

    num_agents = 1

    def __init__(self, game: Any, on_exit: Callable[[Agent], None]) -> None:
        self._game, self._on_exit, self.name = game, on_exit, game.name
        self.behaviors = {self.name: Behavior(gymnasium.Space(), gymnasium.Space())}
        self.totals: dict[Agent, float] = defaultdict(float)
        self.fouls: list[Agent] = []
        self.fingerprint = 0

    def reset(self, seed: int) -> Mapping[str, Steps]:
        return self._steps(self._game.reset(seed))

    def step(self, actions: Mapping[str, Any]) -> Mapping[str, Steps]:
        moves = {agent: move for agent, (move, _) in actions[self.name].items()}
        self.fouls = [agent for agent, (_, is_legal) in actions[self.name].items() if not is_legal]
        self.fingerprint = hash((self.fingerprint, str(moves)))
        return self._steps([] if self.fouls else self._game.step(moves))

    def close(self) -> None:
        """The game is its owner's to close."""

    def _steps(self, events: Sequence[Event]) -> Mapping[str, Steps]:
        for event in events:
            if isinstance(event, Rewards):
                for agent, reward in (event.by_agent | event.for_leavers).items():
                    self.totals[agent] += reward
            else:
                self.totals.setdefault(event.agent, 0.0)
            if isinstance(event, Exit):
                self._on_exit(event.agent)
        table = Agents([0], [x for x in events if isinstance(x, Turn)], np.zeros(1))
        return {self.name: Steps(table) if table.observations else Steps(None, table)}


class Match:
    """A policy and an opponent in one PettingZoo environment. See `evaluate` for the arguments."""

    def __init__(
        self,
        env: Any,
        policy: Any,
        opponent: Any,
        seats: str | Sequence[str] | None,
        deterministic: bool,
    ) -> None:
        self._game = open_game(env, lambda _, observation: observation)
        self._policy = Players(policy, "policy")
        self._opponent = None if opponent is None else Players(opponent, "opponent")
        self._deterministic = deterministic
        self._legal_moves: dict[Agent, LegalMoves] = {}
        self._writers: dict[tuple[Players, Agent], ActionWriter] = {}
        self._index_checks: dict[Agent, IndexCheck] = {}
        self._agents = self._game.possible_agents or []
        self._patterns = [seats] if isinstance(seats, str) else list(map(str, seats or ()))
        if self._agents:
            check_names_match(self._patterns, self._agents, "`seats`", self._game.name)
        self._has_one_behavior = len(set(map(default_behavior, self._agents))) == 1

    def play(self, games: int, seed: int, play: Play) -> Results:
        """Game i of every seat starts from `reset(seed=seed + i)`."""
        if self._opponent is None:
            played = self._play_games(None, games, seed, play)
            seats = self._patterns or dict.fromkeys(s for game in played for s in game.returns)
            return Results.of_seats({seat: _results(seat, played) for seat in seats})
        return Results.of_seats(
            {
                seat: _results(seat, self._play_games(seat, games, seed, play))
                for seat in self._seats()
            }
        )

    def _seats(self) -> list[str]:
        """The seats that the policy takes in turn, against the opponent."""
        name, everyone = self._game.name, list(dict.fromkeys(map(self._seat_of, self._agents)))
        if len(everyone) == 1:
            raise ValueError(
                f"All the agents of {name} are in one seat, so none is left for `opponent`. Leave "
                "it out, or name fewer agents in `seats`."
            )
        if self._patterns:
            return self._patterns
        if not self._agents:
            raise ValueError(
                f"{name} has no possible_agents, so name the policy's agents in `seats`, with a "
                "pattern such as 'red_*'."
            )
        lacking = {self._seat_of(agent) for agent in self._agents if not self._policy.plays(agent)}
        # If the policy has no seat at all, playing the first one says what is missing.
        return [seat for seat in everyone if seat not in lacking] or everyone

    def _seat_of(self, agent: Agent) -> str:
        if self._patterns:
            return [_OTHERS, *matching_keys(self._patterns, agent)][-1]
        return str(agent) if self._has_one_behavior else default_behavior(agent)

    def _play_games(self, seat: str | None, games: int, seed: int, play: Play) -> list[_Game]:
        played = [self._play_game(seat, seed + index, play) for index in range(games)]
        if seat is not None and games > 1 and len({game.fingerprint for game in played}) == 1:
            logger.warning(
                "All %d games as %s had the same moves, so they say no more than one game does. "
                "To vary them, give deterministic=False (--stochastic).",
                *(games, seat),
            )
        return played

    def _play_game(self, seat: str | None, seed: int, play: Play) -> _Game:
        # Not default_rng(seed), whose numbers the game itself may be drawing.
        random = np.random.default_rng([seed, 1])
        for players in filter(None, (self._policy, self._opponent)):
            players.reset()

        def act(_: str, steps: Steps) -> Any:
            turns = steps.deciding.observations if steps.deciding else ()
            return {turn.agent: self._move(seat, turn, random) for turn in turns}

        table = _Table(self._game, lambda agent: self._players(seat, agent).forget(agent))
        play(table, act, table.name, 1, seed)
        forfeits = set(map(self._seat_of, table.fouls))
        return _Game(self._returns_by_seat(table.totals), forfeits, table.fingerprint)

    def _players(self, seat: str | None, agent: Agent) -> Players:
        is_ours = self._opponent is None or self._seat_of(agent) == seat
        return self._policy if is_ours else self._opponent  # type: ignore[return-value]

    def _move(self, seat: str | None, turn: Turn, random: np.random.Generator) -> tuple[Any, bool]:
        """The agent's action, and whether it is legal."""
        agent, env = turn.agent, self._game.env
        players = self._players(seat, agent)
        if agent not in self._legal_moves:
            self._legal_moves[agent] = LegalMoves(env.action_space(agent))
        legal_moves, player = self._legal_moves[agent], players.of(agent)
        if player is RANDOM:
            return legal_moves.sample(turn.mask, random), True
        try:
            if isinstance(player, Policy) and (players, agent) not in self._writers:
                space = env.action_space(agent)
                check_action_spaces_match(player.description["action_space"], describe_space(space))
                self._writers[players, agent] = ActionWriter(space)
            action = players.act(turn, self._deterministic)
        except ValueError as error:
            error.add_note(
                f"`{players.argument}` was playing {agent!r} in {self._game.name}. If the policy "
                "is made for only some agents, name those in `seats` (--seat)."
            )
            raise
        if writer := self._writers.get((players, agent)):
            self._check_indices(turn)
            action = writer.members(action, 1)[0]  # In the shapes and dtypes of the game's space.
        return action, legal_moves.allows(action, turn.mask)

    def _check_indices(self, turn: Turn) -> None:
        """A network may read an index outside its space without an error, as all zeros."""
        agent, space = turn.agent, self._game.env.observation_space(turn.agent)
        if agent not in self._index_checks:
            owner = f"{agent} in {self._game.name}"
            self._index_checks[agent] = IndexCheck(without_mask(space), owner)
        self._index_checks[agent](declared_part(turn.observation, space))

    def _returns_by_seat(self, totals: dict[Agent, float]) -> dict[str, float]:
        """The mean over each seat's agents that took part, or 0 if none did."""
        seats = [*self._patterns, *map(self._seat_of, self._agents)]
        by_seat: dict[str, list[float]] = {seat: [] for seat in seats}
        for agent, total in totals.items():
            if not math.isfinite(total):
                raise FloatingPointError(f"{self._game.name} gave {agent!r} the return {total}.")
            by_seat.setdefault(self._seat_of(agent), []).append(total)
        return defaultdict(
            float, {seat: float(np.mean(each or 0)) for seat, each in by_seat.items()}
        )


def _results(seat: str, games: Sequence[_Game]) -> Results:
    return Results(
        np.array([game.returns[seat] for game in games]),
        np.array([game.outcome(seat) for game in games]),
        sum(seat in game.forfeits for game in games),
        sum(bool(game.forfeits - {seat}) for game in games),
    )
