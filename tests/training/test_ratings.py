"""Each finished game moves the ratings once, by each side's result."""

import itertools
import sys

import numpy as np
import pytest

from tests.training.duels import duel_config
from tests.training.envs.toy_games import Simultaneous, TurnBased
from tests.training.toy_tasks import saved
from tf_policy_dists.training.envs.environment import Agents, Steps
from tf_policy_dists.training.self_play.referee import Referee

TEAMS = ["red_0", "red_1", "red_2", "blue_0", "blue_1", "blue_2"]
BY_COLOUR = {"*": {"behavior": "p"}, "red_*": {"team": 0}, "blue_*": {"team": 1}}


def elo_after(scores):
    """The textbook rating of a player who starts level with its one opponent, with K = 1."""
    gain = 0.0
    for score in scores:
        gain += score - 1 / (1 + 10 ** (-2 * gain / 400))
    return 1200 + gain


def trained_elo(train, game, steps, agents=None, trainer_type="ppo"):
    """The rating of team 0 after `steps`, all against the first snapshot."""
    self_play = {"save_steps": 999, "team_change": 999, "play_against_latest_model_ratio": 0}
    settings = duel_config(trainer_type, steps, **self_play)
    # An update would take longer to trace than all these games take to play.
    settings["default_settings"]["hyperparameters"]["buffer_size"] = 999
    train(game, settings | {"agents": agents or {}}, run_id="rated")
    return saved("results/rated")[0]["self_play"]["elo"]


class TakesTurns(TurnBased):
    """Each game has the next of the `scripts`, each of which is (agents, moves)."""

    def __init__(self, *scripts):
        super().__init__(*scripts[0])
        self._scripts = itertools.cycle(scripts)

    def reset(self, seed=None, options=None):
        self._first, self._moves = next(self._scripts)
        super().reset(seed)


@pytest.mark.slow
def test_a_game_counts_even_if_one_side_never_moves(train):
    ours, theirs = "p_0", "p_1"
    won, lost = {"rewards": {ours: 1, theirs: -1}}, {"rewards": {ours: -1, theirs: 1}}
    game = TakesTurns(
        ([ours, theirs], [{}, lost]), ([theirs, ours], [won]), ([ours, theirs], [lost])
    )
    assert trained_elo(train, game, 12) == pytest.approx(elo_after([0, 1, 0] * 6))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moves", "steps", "scores"),
    [
        ([{"rewards": {"p_1": -1}, "terminated": ["p_1"]}, {"rewards": {"p_0": 1}}], 16, [1] * 8),
        # The survivor plays until the time limit.
        ([{"rewards": {"p_1": -1}, "terminated": ["p_1"]}, {"truncated": ["p_0"]}], 16, [1] * 8),
        # The points of all rounds decide, not those of the last.
        ([{"rewards": {"p_0": -2, "p_1": 2}}, {"rewards": {"p_0": 1, "p_1": -1}}], 16, [0] * 8),
        ([{"rewards": {"p_0": -0.01, "p_1": -0.01}}], 8, [0.5] * 8),
        ([{"rewards": {"p_0": 1}, "truncated": ["p_0", "p_1"]}], 8, []),
    ],
)
def test_the_higher_return_wins_a_game_that_is_not_cut_short(train, moves, steps, scores):
    elo = trained_elo(train, Simultaneous(["p_0", "p_1"], moves), steps)
    assert elo == pytest.approx(elo_after(scores))


@pytest.mark.slow
@pytest.mark.parametrize("trainer_type", ["ppo", "poca"])
def test_a_team_wins_once_though_only_its_scorer_is_paid(train, trainer_type):
    game = Simultaneous(TEAMS, [{"rewards": dict.fromkeys(TEAMS, -0.01) | {"red_0": 1}}])
    assert trained_elo(train, game, 12, BY_COLOUR, trainer_type) == pytest.approx(
        elo_after([1] * 4)
    )


class Scene:
    """A referee who isn't told of games. Team 0 learns.

    An opponent's snapshot is its id, and 0 is the snapshot that a new one would get.
    """

    def __init__(self, **teams):
        self.ratings = {name: 0 for name in teams if teams[name]}
        self.referee = Referee(teams, self.ratings)

    def start(self, starts, groups=None):
        """`starts` has ids by behaviour. The opponent swaps its snapshot before each."""
        for name, ids in starts.items():
            for id_ in ids:
                self.ratings |= dict.fromkeys(self.ratings, id_)
                self.step({name: [id_]}, groups=groups)
        self.ratings |= dict.fromkeys(self.ratings, 0)

    def step(self, starts=None, ends=None, groups=None, group_reward=0.0, truncated=()):
        """`ends` has the last reward of each id, by behaviour."""
        starts, ends, all_steps = starts or {}, ends or {}, {}
        for name in starts | ends:
            ids, last = starts.get(name, []), ends.get(name, {})
            numbers = [(groups or {}).get(id_, 0) for id_ in ids]
            all_steps[name] = Steps(
                Agents(ids, None, np.zeros(len(ids)), groups=numbers),
                Agents(
                    list(last),
                    None,
                    np.array(list(last.values())),
                    truncated=np.isin(list(last), truncated),
                    group_rewards=np.full(len(last), group_reward),
                ),
            )
        verdicts = self.referee.watch(all_steps, None)
        return sorted((x.opponents, x.score) for x in verdicts)


def test_games_that_end_together_are_each_rated_against_their_own_snapshot():
    scene = Scene(A=0, B=1)
    scene.start({"A": [1, 2, 3, 4], "B": [11, 12, 13, 14]})
    ends = {"A": {1: 1, 2: -1, 3: 0, 4: 1}, "B": {11: -1, 12: 1, 13: 0, 14: -1}}
    assert scene.step(ends=ends, truncated=[4, 14]) == [([11], 1), ([12], 0), ([13], 0.5)]


@pytest.mark.parametrize("first", ["A", "B"])
def test_sides_that_end_at_different_steps_are_one_game(first):
    scene, last = Scene(A=0, B=1), {"A": {1: 1}, "B": {11: -1}}
    scene.start({"A": [1, 2], "B": [11, 12]})
    assert scene.step(ends={first: last.pop(first)}) == []
    assert scene.step(ends=last) == [([11], 1)]
    assert list(scene.referee.close()) == []


def test_a_side_whose_other_side_never_moved_is_a_game():
    scene = Scene(A=0, B=1)
    scene.start({"B": [11]})
    assert scene.step(ends={"B": {11: -1}}) == [([11], 1)]
    scene.start({"A": [1, 2], "B": [12]})
    assert scene.step(ends={"A": {1: -1}}) == []  # Agent 12 may have been in its game.
    assert scene.step(ends={"A": {2: 1}, "B": {12: -1}}) == [([0], 0), ([12], 1)]


def test_a_group_of_several_behaviours_is_one_side():
    scene = Scene(Striker=0, Goalie=0, B=1)
    scene.start({"Striker": [1, 2], "Goalie": [3], "B": [11]}, groups={1: 7, 2: 7, 3: 7})
    assert scene.step(ends={"Striker": {1: 1}}) == []
    ends = {"Striker": {2: -0.01}, "Goalie": {3: -0.01}, "B": {11: 0}}
    assert scene.step(ends=ends) == [([11], 1)]


def test_a_group_reward_outweighs_the_penalties_of_those_who_left():
    scene = Scene(A=0, B=1)
    scene.start({"A": [1, 2, 3], "B": [11]}, groups={1: 7, 2: 7, 3: 7})
    scene.step(ends={"A": {1: -1, 2: -1}})
    scene.step(ends={"B": {11: 0}})
    assert scene.step(ends={"A": {3: 0}}, group_reward=1) == [([11], 1)]


@pytest.mark.parametrize("losers", [[0] * 3, [-0.01] * 3, [-1] * 3, [-1]], ids=str)
@pytest.mark.parametrize(("winner", "loser", "score"), [("A", "B", 1), ("B", "A", 0)])
def test_a_team_without_a_group_wins_once_if_only_its_scorer_is_paid(winner, loser, score, losers):
    scene = Scene(A=0, B=1)
    ends = {winner: {1: 1, 2: -0.01, 3: -0.01}, loser: dict(enumerate(losers, 11))}
    scene.start({name: list(rewards) for name, rewards in ends.items()})
    assert [result for _, result in scene.step(ends=ends)] == [score]
    assert list(scene.referee.close()) == []


def lines_of_python(function):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("finished_games", [None, []])
def test_agents_that_play_on_cost_the_referee_no_python(finished_games):
    def cost(count):
        ids, ones = np.arange(count), np.ones(count)
        agents = Agents(ids, None, ones, groups=ids // 2 + 1, group_rewards=ones, games=ids // 2)
        all_steps, referee = dict.fromkeys("AB", Steps(agents)), Scene(A=0, B=1).referee
        list(referee.watch(all_steps, finished_games))
        return lines_of_python(lambda: list(referee.watch(all_steps, finished_games)))

    assert cost(2000) == cost(20)


def test_pairing_ten_times_the_endings_costs_about_ten_times_as_much():
    def cost(count):
        scene, rewards = Scene(A=0, B=1), np.random.default_rng(0).normal(size=count)
        scene.step({"A": list(range(count)), "B": list(range(count))})
        ends = {"A": dict(enumerate(rewards)), "B": dict(enumerate(-rewards))}
        return lines_of_python(lambda: scene.step(ends=ends))

    assert cost(500) < 12 * cost(50)


def test_a_small_loss_counts_beside_another_games_large_win():
    scene = Scene(A=0, B=1)
    scene.start({"A": [1, 2], "B": [11, 12]})
    ends = {"A": {1: 50, 2: -1}, "B": {11: -50, 12: 1}}
    assert scene.step(ends=ends) == [([11], 1), ([12], 0)]
