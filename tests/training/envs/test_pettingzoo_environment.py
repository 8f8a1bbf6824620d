"""The PettingZoo adapter, on scripted games whose steps are worked out by hand."""

import functools

import gymnasium
import numpy as np
import pettingzoo
import pytest
from pettingzoo.utils import BaseParallelWrapper, parallel_to_aec, turn_based_aec_to_parallel

from tests.training.envs.toy_games import Simultaneous, TurnBased
from tf_policy_dists.training.envs.opening import open_environment
from tf_policy_dists.training.settings.file import load_settings
from tf_policy_dists.training.settings.parameters import Constant

BOTH = pytest.mark.parametrize("kind", [TurnBased, Simultaneous])
POCA = {"default_settings": {"trainer_type": "poca"}}


def play(game, moves, num_envs=1, settings=None, **options):
    """The results of a reset and of `moves` steps. Each agent takes its first allowed action."""
    with open_environment(game, num_envs, **options) as environment:
        if settings:
            environment.map_agents(load_settings(settings))
        history = [environment.reset(7)]
        for _ in range(moves):
            deciding = {name: each.deciding for name, each in history[-1].items() if each.deciding}
            history.append(environment.step({k: first_allowed(v) for k, v in deciding.items()}))
    return history


def first_allowed(agents):
    mask = agents.action_mask
    return np.zeros(len(agents.ids), int) if mask is None else mask.argmax(axis=1)


def summary(all_steps):
    """(behaviour, what happens, the time that it observes, reward) for each agent of one step."""
    rows = []
    for name, (deciding, ended) in all_steps.items():
        for agents in filter(None, (ended, deciding)):
            for row, reward in enumerate(agents.rewards):
                end = agents is ended and ("truncated" if ended.truncated[row] else "terminated")
                rows.append((name, end or "acts", agents.observations[row, 0], reward))
    return rows


def test_rewards_on_other_turns_go_to_each_agents_last_action():
    moves = [
        {"rewards": {"a": 1, "b": 2}},  # b has not acted yet.
        {"rewards": {"a": 4, "b": 8}},
        {"rewards": {"a": 16, "b": 32}},
        {"rewards": {"a": 64, "b": 128}},
    ]
    assert list(map(summary, play(TurnBased("ab", moves), 5))) == [
        [("a", "acts", 0, 0)],
        [("b", "acts", 1, 0)],
        [("a", "acts", 2, 1 + 4)],
        [("b", "acts", 3, 2 + 8 + 32)],
        [("a", "terminated", 4, 16 + 64), ("a", "acts", 0, 0), ("b", "terminated", 4, 128)],
        [("b", "acts", 1, 0)],
    ]


def test_an_agent_that_never_acts_is_not_reported_and_carries_nothing_over():
    game = TurnBased("ab", [{"rewards": {"a": 1, "b": -1}}])
    for steps in play(game, 2)[1:]:
        assert summary(steps) == [("a", "terminated", 1, 1), ("a", "acts", 0, 0)]


@BOTH
def test_termination_wins_over_truncation(kind):
    ending = {"terminated": ["a", "c"], "truncated": ["b", "c"]}
    last = play(kind("abc", [{}, {}, ending]), 3)[-1]
    assert [last[name].ended.truncated.tolist() for name in "abc"] == [[False], [True], [False]]
    assert last["b"].ended.infos == [{"time": 3}]


def test_parallel_agents_leave_join_and_rejoin():
    moves = [
        {"rewards": {"a": 1, "b": 2, "c": 4}, "terminated": ["a"], "joins": ["c"]},
        {"rewards": {"b": 8, "c": 16}, "joins": ["a"], "truncated": ["b"]},
        {"rewards": {"a": 32}},
    ]
    history = play(Simultaneous("ab", moves, late="c"), 3)
    assert list(map(summary, history)) == [
        [("a", "acts", 0, 0), ("b", "acts", 0, 0)],
        [("a", "terminated", 1, 1), ("b", "acts", 1, 2), ("c", "acts", 1, 0)],
        [("a", "acts", 2, 0), ("b", "truncated", 2, 8), ("c", "acts", 2, 4 + 16)],
        [
            *(("a", "terminated", 3, 32), ("a", "acts", 0, 0)),
            *(("b", "acts", 0, 0), ("c", "terminated", 3, 0)),
        ],
    ]
    assert history[0]["a"].deciding.ids == history[1]["a"].ended.ids
    assert history[2]["a"].deciding.ids == history[3]["a"].ended.ids


def test_turn_based_agents_leave_join_and_rejoin():
    moves = [
        {"rewards": {"a": 1}, "joins": ["c"], "next": "c"},
        {"rewards": {"a": 2, "c": 4}, "terminated": ["a"], "next": "b"},
        {"joins": ["a"], "next": "a"},
        {"rewards": {"a": 8, "b": 16}},
    ]
    assert list(map(summary, play(TurnBased("ab", moves, late="c"), 4)))[1:] == [
        [("c", "acts", 1, 0)],
        [("a", "terminated", 2, 1 + 2), ("b", "acts", 2, 0)],
        [("a", "acts", 3, 0)],
        [
            *(("a", "terminated", 4, 8), ("a", "acts", 0, 0)),
            *(("b", "terminated", 4, 16), ("c", "terminated", 4, 4)),
        ],
    ]


@BOTH
def test_an_agent_that_vanishes_terminates_with_its_latest_observation(kind):
    game = kind("ab", [{"vanishes": ["a"], "next": "b"}, {}])
    assert summary(play(game, 1)[1]) == [("a", "terminated", 0, 0), ("b", "acts", 1, 0)]


def test_a_parallel_game_has_the_same_returns_through_pettingzoos_conversion():
    moves = [{"rewards": {"a": 1, "b": 2}}, {"rewards": {"a": 4, "b": 8}, "truncated": ["a"]}]
    moves.append({"rewards": {"b": 16}})
    rows = [
        row for each in play(parallel_to_aec(Simultaneous("ab", moves)), 5) for row in summary(each)
    ]
    assert [(name, what, reward) for name, what, _, reward in rows if reward] == [
        *(("a", "acts", 1), ("b", "acts", 2), ("a", "truncated", 4)),
        *(("b", "acts", 8), ("b", "terminated", 16)),
    ]


class ReadsEveryAction(BaseParallelWrapper):
    def step(self, actions):
        return super().step({agent: int(actions[agent]) for agent in self.agents})


@pytest.mark.parametrize("wrap", [lambda game: game, ReadsEveryAction, parallel_to_aec])
def test_only_the_mover_acts_in_a_turn_based_game_that_is_converted_to_parallel(wrap):
    moves = [
        {"rewards": {"a": 1, "b": 2}},
        {"rewards": {"a": 4}, "next": "b"},
        {"rewards": {"b": 8}},
    ]
    game = TurnBased("ab", moves, masks="info")
    assert list(map(summary, play(wrap(turn_based_aec_to_parallel(game)), 4))) == [
        [("a", "acts", 0, 0)],
        [("b", "acts", 1, 0)],
        [("b", "acts", 2, 2)],
        [("a", "terminated", 3, 1 + 4), ("a", "acts", 0, 0), ("b", "terminated", 3, 8)],
        [("b", "acts", 1, 0)],
    ]
    assert game.actions == [{"a": 0}, {"b": 1}, {"b": 2}, {"a": 0}]


@BOTH
def test_a_reward_to_an_agent_that_has_left_counts_for_its_last_action(kind):
    moves = [{"rewards": {"a": -1}, "terminated": ["a"], "next": "b"}, {"rewards": {"a": 4}}]
    with open_environment(kind("ab", moves)) as environment:
        steps, returns, results = environment.reset(0), [], []
        for _ in range(6):
            steps = environment.step({k: np.array([0]) for k, x in steps.items() if x.deciding})
            returns += [x[3] for x in summary(steps) if x[:2] == ("a", "terminated")]
            results += [result.returns["a"] for result in environment.finished_games]
    # Only the first game shows that leavers are paid.
    assert (returns, results) == ([-1, 3, 3], [3, 3, 3])


@BOTH
@pytest.mark.parametrize("source", ["observation", "info", "undeclared"])
def test_masks_are_read_and_a_finished_agents_may_allow_nothing(kind, source):
    game = kind("a", [{}, {}, {"truncated": ["a"]}], masks=source)
    history = [steps["a"] for steps in play(game, 3)]
    assert [each.deciding.action_mask.tolist() for each in history[:3]] == [
        *([[1, 0, 0]], [[0, 1, 0]], [[0, 0, 1]])
    ]
    assert game.actions == [{"a": 0}, {"a": 1}, {"a": 2}]
    ended = history[3].ended
    assert ended.action_mask.tolist() == [[0, 0, 0]]
    observations = ended.observations
    assert (observations["observation"] if source == "observation" else observations)[0, 0] == 3


@pytest.mark.parametrize("subprocesses", [False, True])
def test_copies_and_agents_share_a_batch_with_ids_of_their_own(subprocesses):
    make = functools.partial(Simultaneous, ["p_0", "p_1"], [{"rewards": {"p_0": 1, "p_1": 2}}])
    first, second = (steps["p"] for steps in play(make, 1, 3, subprocesses=subprocesses))
    assert len(set(first.deciding.ids)) == 6
    assert second.ended.ids == first.deciding.ids
    assert second.ended.rewards.tolist() == [1, 2] * 3
    assert second.ended.games == [0, 0, 1, 1, 2, 2]
    assert first.deciding.groups is None


def test_each_action_reaches_its_own_agent():
    games = [
        Simultaneous(["p_0", "q", "p_1"], [{}], sizes={"p_0": 9, "p_1": 9, "q": 9}) for _ in "ab"
    ]
    with open_environment(iter(games).__next__, 2) as environment:
        environment.reset(0)
        environment.step({"p": np.array([1, 2, 3, 4]), "q": np.array([5, 6])})
    assert [game.actions for game in games] == [
        [{"p_0": 1, "q": 5, "p_1": 2}],
        [{"p_0": 3, "q": 6, "p_1": 4}],
    ]


def test_a_group_has_a_number_for_each_game_of_each_copy(notices):
    make = functools.partial(Simultaneous, ["p_0", "p_1"], [{"terminated": ["p_0"]}, {}])
    start, leaving, end = (steps["p"] for steps in play(make, 2, 2, POCA))
    assert list(start.deciding.groups) == [1, 1, 2, 2]
    assert list(leaving.ended.groups) == list(leaving.deciding.groups) == [1, 2]
    assert list(end.ended.groups) == [1, 2]
    assert list(end.deciding.groups) == [3, 3, 4, 4]
    assert "cancel out" not in notices.text


def test_opponents_in_one_group_get_one_notice(notices):
    play(Simultaneous(["p_0", "p_1"], [{"rewards": {"p_0": 1, "p_1": -1}}]), 3, settings=POCA)
    assert notices.text.count("cancel out") == 1


def test_a_group_whose_rewards_always_cancel_out_is_refused():
    transfer = {"rewards": {"p_0": 1, "p_1": -1}}
    with pytest.raises(ValueError, match=r"no reward to learn from.*add self_play"):
        play(Simultaneous(["p_0", "p_1"], [transfer]), 100, settings=POCA)
    play(Simultaneous(["p_0", "p_1"], [transfer, {"rewards": {"p_0": 1}}]), 200, settings=POCA)


def test_mates_may_pass_rewards_to_each_other_long_before_the_group_earns_any(notices):
    moves = [{"rewards": {"p_0": 1, "p_1": -1}}] * 20 + [{"rewards": {"p_0": 1}}]
    play(functools.partial(Simultaneous, ["p_0", "p_1"], moves), 22, 8, POCA)
    assert "cancel out" not in notices.text


@BOTH
def test_every_game_has_a_seed_that_follows_from_the_runs(kind):
    def seeds():
        games = [kind("a", [{}]), kind("a", [{}])]
        play(iter(games).__next__, 3, 2)
        return games[0].seeds + games[1].seeds

    assert seeds() == seeds()
    assert len(set(seeds()) - {None}) == 8


@BOTH
def test_parameters_are_set_before_each_game(kind):
    with open_environment(kind("a", [{}, {}])) as environment:
        environment.set_parameters({"level": Constant(value=3)})
        levels = [environment.reset(0)["a"].deciding.observations[0, 1]]
        environment.set_parameters({"level": Constant(value=5)})
        for _ in range(2):
            levels.append(environment.step({"a": np.array([0])})["a"].deciding.observations[0, 1])
        assert levels == [3, 3, 5]
        with pytest.raises(ValueError, match="no data attribute"):
            environment.set_parameters({"speed": Constant(value=1)})


@BOTH
@pytest.mark.parametrize("subprocesses", [False, True])
def test_a_game_may_make_up_its_agents(kind, subprocesses):
    def make():
        game = kind(["ant_0"], [{"joins": ["bee_7"], "next": "bee_7"}, {"rewards": {"bee_7": 1}}])
        del game.possible_agents
        return game

    history = play(make, 2, subprocesses=subprocesses)
    assert list(history[0]) == ["ant"]
    assert ("bee", "terminated", 2, 1) in summary(history[2])


class ForgetsToZero(TurnBased):
    def step(self, action):
        earlier = self._cumulative_rewards["a"]
        super().step(action)
        self._cumulative_rewards["a"] += earlier


class KeepsTheDead(TurnBased):
    def _was_dead_step(self, action):
        pass


class HidesObservations(Simultaneous):
    def step(self, actions):
        return {}, *super().step(actions)[1:]


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (ForgetsToZero("a", [{"rewards": {"a": 1}}] * 3), "reward 2, but .* add up to 1"),
        (KeepsTheDead("a", [{}]), "_was_dead_step"),
        (HidesObservations("a", [{}, {}]), "gave them no observation"),
        (HidesObservations("a", [{"truncated": ["a"]}]), "without a last observation"),
        (Simultaneous("", [], late="a"), "over as soon as it starts"),
        (Simultaneous("", []), "at least one"),
        (Simultaneous("a", [{"joins": ["z"]}, {}]), "'z', which is not among"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_game_that_breaks_the_api_is_refused(game, message):
    with pytest.raises(ValueError, match=message):
        play(game, 2)


def test_an_observation_outside_its_discrete_space_is_refused():
    game = TurnBased("a", [{}] * 5)
    game.observation_space = lambda agent: gymnasium.spaces.MultiDiscrete([3, 3])
    play(game, 2)
    with pytest.raises(ValueError, match="a in scripted"):
        play(game, 3)


def test_tic_tac_toe_pays_the_loser_for_the_winners_move():
    # Squares 0 to 6 are taken in order, so the first player gets the diagonal 2, 4, 6.
    history = [steps["player"] for steps in play(pettingzoo.make("aec", "classic/tictactoe"), 7)]
    assert [each.deciding.action_mask.sum() for each in history] == [9, 8, 7, 6, 5, 4, 3, 9]
    assert [each.ended is None for each in history] == [True] * 7 + [False]
    first, second = history[0].deciding.ids[0], history[1].deciding.ids[0]
    ended = history[-1].ended
    assert dict(zip(ended.ids, ended.rewards, strict=True)) == {first: 1, second: -1}
