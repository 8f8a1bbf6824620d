"""Self-play: one team learns at a time, against snapshots of the other teams' policies."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.data.collector import Collector
from tf_policy_dists.training.envs.environment import (
    Aggregation,
    GameResult,
    Statistic,
    Steps,
)
from tf_policy_dists.training.runs.behavior_run import BehaviorRun
from tf_policy_dists.training.runs.policy_window import PolicyWindow, Rating, rate_game
from tf_policy_dists.training.self_play.referee import Referee, Verdict

logger = logging.getLogger(__name__)

ELO = "Self-play/ELO"
# Unity reports a team only once one of its agents asks for an action. A team that hasn't appeared
# after this many steps of the environment is taken not to exist.
STEPS_TO_APPEAR = 1000


class _Member(NamedTuple):
    """One of the environment's behaviours. Those of a symmetric game have the same run."""

    team: int
    run: BehaviorRun
    window: PolicyWindow


class SelfPlay:
    """Changes the learning team, saves and swaps snapshots, and rates games.

    An opponent's agent plays a whole episode with one snapshot, so its recurrent state always comes
    from the network that reads it.

    Args:
        turn: The learning team, and how often that has changed. A new run has None and 0.
        cluster: The workers, whose games all count for the ratings.

    Attributes:
        opponents: What acts for each behaviour of the teams that aren't learning, by name.
        wants_reset: True after a team change, until `abandon_episodes` is called.
    """

    def __init__(self, turn: tuple[int | None, int], cluster: Cluster) -> None:
        self._learning_team, self._team_changes = turn
        self._cluster, self._has_two_teams, self._time = cluster, False, 0
        self._verdicts: list[Verdict] = []
        self._shared_at: list[int] = []
        self._members: dict[str, _Member] = {}
        self._teams: dict[str, int] = {}
        self.opponents: dict[str, Collector] = {}
        # For each opponent, the rating of the snapshot that its new episodes start with.
        self._drawn: dict[str, Rating] = {}
        self._referee = Referee(self._teams, self._drawn)
        self.wants_reset = False

    def add(self, name: str, team: int, run: BehaviorRun, window: PolicyWindow) -> None:
        """Adds one of the environment's behaviours. In a new run, the first one's team learns."""
        if self._learning_team is None:
            self._learning_team = team
        saved_turn = window.counters.learning_team, window.counters.team_changes
        if saved_turn != (self._learning_team, self._team_changes):
            self._record_team(run, window)
        window.save_if_due(run.steps)
        self._members[name], self._teams[name] = _Member(team, run, window), team
        self._give_role(name)
        self._shared_at = self._step_counts()

    def end_step(
        self, all_steps: Mapping[str, Steps], finished_games: Sequence[GameResult] | None
    ) -> None:
        """Call it after every behaviour has recorded `all_steps`."""
        if not self._members:
            return
        self._time += 1
        if not self._has_two_teams:
            self._wait_for_teams()
        self._verdicts += self._referee.watch(all_steps, finished_games)
        self._rate()
        learning = [x for x in self._members.values() if x.team == self._learning_team]
        for _, run, window in learning:
            window.save_if_due(run.steps)
        self._swap_opponents()
        if self._is_turn_over(learning):
            self._change_team()

    def abandon_episodes(self) -> None:
        """Forgets the games under way, before a reset, and draws new opponents."""
        self.wants_reset = False
        self._verdicts += self._referee.close()
        self._rate()
        self.opponents.clear()
        self._drawn.clear()
        self._referee = Referee(self._teams, self._drawn)
        for name in self._members:
            self._give_role(name)

    def _give_role(self, name: str) -> None:
        team, run, _ = self._members[name]
        if team != self._learning_team:
            hold = run.settings.network_settings.seed_hold_steps
            self.opponents[name] = Collector(name, run.actor, run.random, seed_hold_steps=hold)
            self.opponents[name].keeps_steps = False
            self._draw(name)

    def _draw(self, name: str) -> None:
        _, run, window = self._members[name]
        self.opponents[name].weights, self._drawn[name] = window.draw(run.steps, run.random)

    def _wait_for_teams(self) -> None:
        self._has_two_teams = len(set(self._teams.values())) > 1
        if self._time >= STEPS_TO_APPEAR or all(x.run.is_done for x in self._members.values()):
            check_teams(self._teams)

    def _swap_opponents(self) -> None:
        windows = {name: self._members[name].window for name in self.opponents}
        for name, opponent in self.opponents.items():
            # Each worker takes an equal share of `swap_steps`.
            windows[name].counters.opponent_steps += opponent.step_count * self._cluster.size
            opponent.step_count = 0
        due = [
            name
            for name, x in windows.items()
            if x.counters.opponent_steps >= x.settings.swap_steps
        ]
        for name in due:
            windows[name].counters.opponent_steps = 0
            self._draw(name)

    def _is_turn_over(self, learning: list[_Member]) -> bool:
        if not learning:  # A resumed run's learning team has yet to appear.
            return self._time >= STEPS_TO_APPEAR
        return all(member.run.is_done for member in learning) or any(
            run.steps - window.counters.team_changed_at >= window.settings.team_change_steps
            for _, run, window in learning
        )

    def _change_team(self) -> None:
        """Moves on to the next team, in the order of their numbers, that has steps left."""
        present = self._learning_team
        teams = {member.team for member in self._members.values() if not member.run.is_done}
        if others := sorted(teams - {present}):
            later = [team for team in others if present is not None and team > present]
            self._learning_team, self.wants_reset = (later or others)[0], True
            self._team_changes += 1
            for _, run, window in self._members.values():
                self._record_team(run, window)
            logger.debug("Team %d is now learning.", self._learning_team)

    def _record_team(self, run: BehaviorRun, window: PolicyWindow) -> None:
        counters = window.counters
        counters.learning_team, counters.team_changes = self._learning_team, self._team_changes
        counters.team_changed_at, counters.opponent_steps = run.steps, 0

    def _step_counts(self) -> list[int]:
        return [member.run.steps for member in self._members.values()]

    def _take_verdicts(self) -> list[Verdict]:
        """The games to rate. Several workers pool theirs after each update, in the same order."""
        if self._cluster.size > 1 and self._shared_at == self._step_counts():
            return []
        verdicts, self._verdicts = self._verdicts, []
        if self._cluster.size == 1:
            return verdicts
        self._shared_at = self._step_counts()
        ratings = [x for member in self._members.values() for x in member.window.ratings]
        places = {rating: place for place, rating in enumerate(ratings)}
        own = [(x.learners, [places[y] for y in x.opponents], x.score, x.share) for x in verdicts]
        return [
            Verdict(learners, [ratings[place] for place in opponents], score, share)
            for games in self._cluster.exchange(own, "the results of games")
            for learners, opponents, score, share in games
        ]

    def _rate(self) -> None:
        for learners, opponents, score, share in self._take_verdicts():
            for name in learners:
                _, run, window = self._members[name]
                rate_game(window.rating, opponents, score, share)
                if self._cluster.is_chief and not run.is_done:
                    run.statistics.add([Statistic(ELO, window.rating.elo, Aggregation.AVERAGE)])


def check_teams(teams: Mapping[str, int]) -> None:
    """Raises unless the behaviours with `self_play`, given with their teams, have an opponent."""
    if len(set(teams.values())) == 1:
        raise ValueError(
            f"`self_play` needs at least two teams, but it is set only for {list(teams)}, on team "
            f"{next(iter(teams.values()))}. Put the opposing agents on another team (in Unity, by "
            "their Team Id) and give their behaviour `self_play` too, or remove `self_play`."
        )
