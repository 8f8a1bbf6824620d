"""Decides who won each game of self-play, and which snapshots played it."""

from __future__ import annotations

import bisect
import collections
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tf_policy_dists.training.envs.environment import GameResult, Steps, compare_returns
from tf_policy_dists.training.runs.policy_window import Rating
from tf_policy_dists.training.sides import Side, Sides

# Who played: a behaviour, with the rating of its snapshot, or with None if it is learning.
# The dict is an ordered set, so that one seed gives the same ratings to the last bit.
_Lineup = dict[tuple[str, Rating | None], None]

# A penalty below this share of what a teammate wins at the same step is a cost of playing.
_SMALL_PENALTY = 0.1


class Verdict(NamedTuple):
    """One game, as far as it was between the learning team and one other team.

    Attributes:
        learners: The learning behaviours that played.
        opponents: The ratings of the other team's snapshots.
        score: 1 if the learning team won, 0.5 for a draw, and 0 if it lost.
        share: 1 divided by the number of other teams.
    """

    learners: list[str]
    opponents: list[Rating]
    score: float
    share: float


class _Ending(NamedTuple):
    """A side that has ended, in a game whose other side is yet to be found.

    Attributes:
        absent_lineup: Who would have played the other side, if that never gets a turn.
        is_scorers_mate: Whether it seems to be a part of another side's win, which is rated anyway.
    """

    team: int
    time: int
    reward: float
    lineup: _Lineup
    absent_lineup: _Lineup
    is_scorers_mate: bool


_reward = operator.attrgetter("reward")


class Referee:
    """Gives each finished game one verdict for each opposing team. It lasts until the next reset.

    If the environment reports its games, the team with the higher return wins. Otherwise the sides
    report their endings separately, in any order, and a side that never moved reports nothing. Each
    ending is then paired with the other team's ending that best mirrors it, so that the two count
    as one game. An ending that stays alone is a game too, decided by the sign of its reward.

    Args:
        teams: The team of each behaviour in self-play.
        opponents: For each of them that isn't learning, the rating of the snapshot that its new
            episodes start with. Both mappings may change.
    """

    def __init__(self, teams: Mapping[str, int], opponents: Mapping[str, Rating]) -> None:
        self._teams, self._opponents = teams, opponents
        self._sides = Sides(teams.__getitem__)
        self._lineups: dict[int | Side | None, _Lineup] = collections.defaultdict(dict)
        # By opposing team, and by whether they are that team's or the learning team's: endings in
        # the order of their rewards, and of equal ones the newest first.
        self._unpaired: dict[tuple[int, bool], list[_Ending]] = collections.defaultdict(list)

    def watch(
        self, all_steps: Mapping[str, Steps], finished_games: Sequence[GameResult] | None
    ) -> Iterator[Verdict]:
        """Call it at each step, before any opponent swaps its snapshot."""
        all_steps = {name: steps for name, steps in all_steps.items() if name in self._teams}
        started, ended = self._sides.receive(all_steps)
        for member in started:
            key = member.side if finished_games is None else member.game
            self._lineups[key][self._player(member.behavior)] = None
        if finished_games is None and ended:
            sides = dict.fromkeys(member.side for member in ended if not member.side.playing)
            yield from self._judge_sides(list(sides))
        for result in finished_games or ():
            lineup = self._lineups.pop(result.game, {})
            if not result.is_cut_short:
                yield from self._judge_game(result, lineup)

    def close(self) -> Iterator[Verdict]:
        """The verdicts on the endings that still wait for their other side."""
        for endings in self._unpaired.values():
            for ending in endings:
                yield from self._judge_endings(ending)

    def _judge_game(self, result: GameResult, lineup: _Lineup) -> Iterator[Verdict]:
        never_moved = result.returns.keys() - {name for name, _ in lineup}
        lineup |= {self._player(name): None for name in self._teams if name in never_moved}
        learners = [name for name, rating in lineup if rating is None]
        rivals: dict[int, list[Rating]] = collections.defaultdict(list)
        for name, rating in lineup:
            if rating is not None:
                rivals[self._teams[name]].append(rating)
        for team, ratings in rivals.items() if learners else ():
            own, other = (result.team_returns[x] for x in (self._teams[learners[0]], team))
            yield Verdict(learners, ratings, _score(own, other), 1 / len(rivals))

    def _judge_sides(self, ended: list[Side]) -> Iterator[Verdict]:
        lineups = {side: self._lineups.pop(side) for side in ended}
        time, rivals = self._sides.time, self._rival_teams()
        finished = [side for side in ended if side.cut_short_at != time]
        mates = _mates_of_scorers(finished)
        for rival in rivals:
            ours, theirs = self._present_lineup(None), self._present_lineup(rival)
            new = [
                _Ending(
                    side.team,
                    time,
                    side.final_reward,
                    lineups[side],
                    absent_lineup=ours if side.team == rival else theirs,
                    is_scorers_mate=side in mates,
                )
                for side in finished
                if ours and (side.team == rival or side.team not in rivals)
            ]
            yield from self._pair(new, rival)
            yield from self._stop_waiting(rival, rivals)

    def _pair(self, endings: list[_Ending], rival: int) -> Iterator[Verdict]:
        """Judges the new `endings` whose other side is known. The rest wait for it."""
        endings.sort(key=_reward)
        new = {x: [each for each in endings if (each.team == rival) == x] for x in (False, True)}
        # Winners choose first, so that a loser isn't paired with the loser of another game.
        for ending in reversed(endings):
            is_rivals, reward = ending.team == rival, ending.reward
            if not new[is_rivals] or new[is_rivals][-1] is not ending:
                continue  # It has been chosen.
            new[is_rivals].pop()
            others, earlier = new[not is_rivals], self._unpaired[rival, not is_rivals]
            choices = [(others[i], others, i) for i in _nearest(others, -reward)]
            waiting = [(earlier[i], earlier, i) for i in _nearest(earlier, -reward)]
            choices += [choice for choice in waiting if choice[0].reward * reward <= 0]
            if choices:  # Of two that mirror it equally well, the later one is chosen.
                _, source, index = min(
                    choices, key=lambda x: (abs(x[0].reward + reward), -x[0].time)
                )
                yield from self._judge_endings(ending, source.pop(index))
            else:
                bisect.insort_left(self._unpaired[rival, is_rivals], ending, key=_reward)

    def _stop_waiting(self, rival: int, rivals: list[int]) -> Iterator[Verdict]:
        """Judges an ending alone, once every side that may have been in its game has ended."""
        playing = self._sides.playing
        for is_rivals, other_teams in ((False, [rival]), (True, playing.keys() - rivals)):
            oldest = [next(iter(playing[x].values())) for x in other_teams if playing[x]]
            since = min((side.started_at for side in oldest), default=self._sides.time + 1)
            unpaired = self._unpaired[rival, is_rivals]
            self._unpaired[rival, is_rivals] = [x for x in unpaired if x.time >= since]
            for ending in (x for x in unpaired if x.time < since):
                yield from self._judge_endings(ending)

    def _judge_endings(self, ending: _Ending, other: _Ending | None = None) -> Iterator[Verdict]:
        both = [ending, other] if other else [ending]
        if any(x.is_scorers_mate for x in both) and all(x.reward <= 0 for x in both):
            return
        lineup = ending.lineup | (other.lineup if other else ending.absent_lineup)
        score, rivals = _score(ending.reward, other.reward if other else 0.0), self._rival_teams()
        yield Verdict(
            [name for name, rating in lineup if rating is None],
            [rating for _, rating in lineup if rating is not None],
            1 - score if ending.team in rivals else score,
            1 / len(rivals),
        )

    def _rival_teams(self) -> list[int]:
        return sorted({self._teams[name] for name in self._opponents})

    def _present_lineup(self, rival: int | None) -> _Lineup:
        """Who would start a game now, for the team `rival` or else for the learning team."""
        return {
            self._player(name): None
            for name, team in self._teams.items()
            if (team if name in self._opponents else None) == rival
        }

    def _player(self, behavior: str) -> tuple[str, Rating | None]:
        return behavior, self._opponents.get(behavior)


def _nearest(endings: list[_Ending], reward: float) -> list[int]:
    """In sorted `endings`, the first with the next lower reward, and the first that isn't lower."""
    above = bisect.bisect_left(endings, reward, key=_reward)
    below = [bisect.bisect_left(endings, endings[above - 1].reward, key=_reward)] if above else []
    return [*below, above] if above < len(endings) else below


def _mates_of_scorers(sides: Sequence[Side]) -> set[Side]:
    """The lone agents that end with a small penalty, at the step at which a teammate wins.

    A team without a group may pay only its scorer. Taken alone, each mate would look like a loser.
    """
    lone = [side for side in sides if len(side.last_rewards) == 1]
    prizes: dict[int, float] = collections.defaultdict(float)
    for side in lone:
        prizes[side.team] = max(prizes[side.team], side.final_reward)
    return {side for side in lone if 0 < -side.final_reward < _SMALL_PENALTY * prizes[side.team]}


def _score(own: float, other: float) -> float:
    return (compare_returns(own, other) + 1) / 2
