"""`evaluate` on games: seats, outcomes, illegal moves and every kind of player."""

import functools

import imageio.v2 as imageio
import keras
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from pettingzoo.utils import BaseParallelWrapper, turn_based_aec_to_parallel

import tf_policy_dists as tpd
from tests.model import models
from tests.training.envs.toy_games import Bids, TurnBased

TIC_TAC_TOE = "classic/tictactoe_v3"
TEAMS = ["red_0", "red_1", "blue_0", "blue_1"]


class Always:
    def __init__(self, action):
        self.action, self.resets = action, 0

    def act(self, observation, action_mask=None, deterministic=False):
        return self.action

    def reset(self):
        self.resets += 1


class FirstFree:
    def act(self, observation, action_mask=None, deterministic=False):
        assert np.array_equal(observation["action_mask"], action_mask)
        return int(np.argmax(action_mask))


def counts(results):
    return {seat: (each.wins, each.draws, each.losses) for seat, each in results.seats.items()}


def test_the_policy_takes_each_seat_in_turn(notices):
    # Squares 0 to 6 are taken in order, so the first player gets the diagonal 2, 4, 6.
    results = tpd.evaluate(FirstFree(), TIC_TAC_TOE, 3, opponent=FirstFree())
    assert counts(results) == {"player_1": (3, 0, 0), "player_2": (0, 0, 3)}
    assert results.returns.tolist() == [1, 1, 1, -1, -1, -1]
    assert str(results).splitlines() == [
        "seat      games  wins  draws  losses  illegal moves  mean return",
        "player_1      3     3      0       0              0         1.00",
        "player_2      3     0      0       3              0        -1.00",
        "all           6     3      0       3              0         0.00",
    ]
    assert "All 3 games as player_1 had the same moves" in notices.text


@pytest.mark.slow
def test_random_play_has_the_known_odds_of_tic_tac_toe():
    first = tpd.evaluate("random", TIC_TAC_TOE, 1000, opponent="random", seats="player_1")
    # The exact odds, from the whole game tree, and four standard errors.
    odds = np.array([737, 160, 363]) / 1260
    assert np.array(counts(first)["player_1"]) / 1000 == pytest.approx(
        odds, abs=4 * 0.5 / 1000**0.5
    )
    assert first.illegal_moves == first.opponent_illegal_moves == 0


def test_a_seed_replays_the_random_player(notices):
    run = functools.partial(tpd.evaluate, Always(1), Bids(), 20, opponent="random")
    assert run(seed=3).outcomes.tolist() == run(seed=3).outcomes.tolist()
    assert run(seed=3).outcomes.tolist() != run(seed=40).outcomes.tolist()
    assert "same moves" not in notices.text


@pytest.mark.parametrize("action", [0, 9, -1, 0.5, None])
def test_an_illegal_move_is_a_loss(action):
    results = tpd.evaluate(Always(action), TIC_TAC_TOE, 2, opponent=FirstFree())
    assert (results.losses, results.illegal_moves, results.opponent_illegal_moves) == (4, 4, 0)
    results = tpd.evaluate(FirstFree(), TIC_TAC_TOE, 2, opponent=Always(action))
    assert (results.wins, results.illegal_moves, results.opponent_illegal_moves) == (4, 0, 4)


def test_a_model_without_a_mask_input_has_its_illegal_moves_counted():
    board = keras.Input((3, 3, 2), name="observation")
    head = tpd.MultiCategoricalHead([9], kernel_initializer="zeros")  # Greedily, always square 0.
    model = keras.Model(board, head(keras.layers.Flatten()(board)))
    assert tpd.evaluate(model, TIC_TAC_TOE, 1, opponent=FirstFree()).illegal_moves == 2


def test_only_the_highest_return_wins():
    others = {"p_0": Always(0), "p_1": Always(2), "p_2": Always(1)}
    results = tpd.evaluate(Always(1), Bids(list(others)), 1, opponent=others)
    # From seat 1, the bids are 0, 1 and 1. From the other seats, p_1 bids 2.
    assert counts(results) == {"p_0": (0, 0, 1), "p_1": (0, 1, 0), "p_2": (0, 0, 1)}


def test_behaviours_are_seats_and_a_seats_return_is_its_agents_mean():
    ours, theirs = {"red": Always(2), "red_1": Always(1)}, Always(1)
    results = tpd.evaluate(ours, Bids(TEAMS), 2, opponent=theirs)
    assert counts(results) == {"red": (2, 0, 0)}
    assert results.returns.tolist() == [1.5, 1.5]
    assert theirs.resets == 2


def test_seats_may_be_patterns():
    results = tpd.evaluate(Always(0), Bids(TEAMS), 1, opponent=Always(1), seats=["*_0"])
    assert counts(results) == {"*_0": (0, 0, 1)}


def test_without_an_opponent_the_policy_plays_every_agent_with_a_state_for_each():
    counter = tpd.PolicyModel(models.counter(), {"h": "new_h"})
    game = Bids(moves=4, actions=spaces.Box(-np.inf, np.inf, (1,)))
    results = tpd.evaluate(counter, game, 2)
    assert [each.returns.tolist() for each in results.seats.values()] == [[0 + 1 + 2 + 3] * 2] * 2
    assert tpd.evaluate(counter, game, 1, max_episode_steps=3).returns.tolist() == [3, 3]


def test_rewards_on_any_turn_count_even_for_an_agent_that_never_acts():
    game = TurnBased("abc", [{"rewards": {"b": 1, "c": 2}}, {"rewards": {"a": 4, "c": 8}}])
    assert tpd.evaluate(Always(0), game, 1).returns.tolist() == [4, 1, 2 + 8]


def test_a_reward_counts_for_an_agent_that_has_left():
    game = TurnBased("ab", [{"terminated": ["a"]}, {"rewards": {"a": 2, "b": 1}}])
    assert tpd.evaluate(Always(0), game, 1).outcomes.tolist() == [1, -1]


def test_a_game_that_is_converted_to_parallel_asks_only_the_mover():
    game = turn_based_aec_to_parallel(pettingzoo.make("aec", TIC_TAC_TOE))
    results = tpd.evaluate(FirstFree(), BaseParallelWrapper(game), 1, opponent=FirstFree())
    assert counts(results) == {"player_1": (1, 0, 0), "player_2": (0, 0, 1)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seats": ["green_*"]}, "matches no agent"),
        ({"seats": ["*"], "opponent": "random"}, "none is left for `opponent`"),
        ({"policy": {"red": Always(0)}}, "none for the agent 'blue_0'"),
        ({"env": Bids(mask=np.zeros(3)), "policy": "random"}, "allows no action"),
        ({"env": "CartPole-v1", "opponent": "random"}, "are for PettingZoo games"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_set_up_that_cannot_work_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tpd.evaluate(**{"policy": Always(0), "env": Bids(TEAMS), **options})


def test_a_policy_for_other_actions_is_refused():
    model = keras.Sequential([keras.Input((1,)), tpd.MultiCategoricalHead([2])])
    with pytest.raises(ValueError, match="does not act in this environment's action space"):
        tpd.evaluate("random", Bids(), opponent=model)


@pytest.mark.slow
def test_a_video_has_a_frame_for_each_move(tmp_path):
    video = tmp_path / "game.gif"
    tpd.evaluate(FirstFree(), TIC_TAC_TOE, 1, video=video, env_kwargs={"screen_height": 64})
    assert len(imageio.mimread(video)) == 1 + 7


def test_a_policy_is_not_scored_on_an_observation_outside_its_space():
    class Oversteps(Bids):
        def observation_space(self, agent):
            return spaces.Discrete(3)

        def reset(self, seed=None, options=None):
            observations, infos = super().reset()
            return dict.fromkeys(observations, 7), infos

    one_hot = keras.layers.CategoryEncoding(3, "one_hot")
    model = keras.Sequential(
        [keras.Input((), dtype="int32"), one_hot, tpd.MultiCategoricalHead([3])]
    )
    with pytest.raises(ValueError, match="player_0 in bids, `observation` holds 7"):
        tpd.evaluate(model, Oversteps, 1)
