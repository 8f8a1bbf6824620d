"""Training on PettingZoo games, from the environment to an export that plays."""

import keras
import numpy as np
import pettingzoo
import pytest

import tf_policy_dists as tpd
from tests.training.duels import duel_config
from tests.training.envs.toy_games import Bids, Simultaneous, TurnBased
from tests.training.toy_tasks import logged
from tf_policy_dists.training.networks.images import image_layout
from tf_policy_dists.training.rewards.table import REWARD_SIGNALS

pytestmark = pytest.mark.slow


def settings(max_steps, **more):
    hyperparameters = {"batch_size": 32, "buffer_size": 64, "learning_rate": 0.01}
    behavior = {"max_steps": max_steps, "hyperparameters": hyperparameters, "jit_compile": False}
    network = {"hidden_units": 8, "num_layers": 1, "activation": "relu"}
    return {"default_settings": behavior | {"network_settings": network} | more}


def in_every_format(result):
    result.model.save("policy.keras")
    tpd.export_onnx(result.model, "policy.onnx")
    tpd.export_litert(result.model, "policy.tflite")
    return map(
        tpd.load_policy, [result.export_path, "policy.keras", "policy.onnx", "policy.tflite"]
    )


def test_every_export_plays_tic_tac_toe_on_the_games_own_observations(train):
    result = train("classic/tictactoe_v3", settings(128), num_envs=4, export_dir="exports")
    assert result.export_path.as_posix() == "exports/tictactoe_v3/1"
    assert set(result.returns) <= {-1, 0, 1}
    env = pettingzoo.make("aec", "classic/tictactoe_v3")
    env.reset()
    for square in (0, 1, 2, 4, 3, 5, 7, 6):  # No one has won, and only square 8 is free.
        env.step(square)
    for policy in in_every_format(result):
        assert {int(policy.act(env.observe("player_1"))) for _ in range(10)} == {8}


@pytest.mark.parametrize("source", ["info", "undeclared"])
def test_an_export_takes_the_mask_as_the_game_gives_it(train, source):
    game = TurnBased(["p_0", "p_1"], [{}] * 3, masks=source)
    result = train(game, settings(64), export_dir="exports")
    assert [action for move in game.actions[:60] for action in move.values()] == [0, 1, 2] * 20
    game.reset()
    game.step(0)
    observation, _, _, _, info = game.last()
    for policy in in_every_format(result):
        assert {int(policy.act(observation, info.get("action_mask"))) for _ in range(10)} == {1}


def test_two_behaviours_learn_and_their_folder_of_exports_plays(train):
    options = {"env_kwargs": {"agents": ["seller", "buyer_0", "buyer_1"]}, "export_dir": "exports"}
    config = settings(1000, evaluation={"interval": 500, "episodes": 2})
    assert train(Bids, config, num_envs=4, seed=0, **options).keys() == {"seller", "buyer"}
    results = tpd.evaluate("exports/bids", Bids, 1, env_kwargs=options["env_kwargs"])
    assert {seat: each.returns.item() for seat, each in results.seats.items()} == {
        "seller": 2,
        "buyer": 2,
    }


def test_one_seed_gives_one_result_and_a_resumed_run_keeps_its_mapping(train):
    config = settings(128) | {"agents": {"*": {"behavior": "dropper"}}}
    first, second = (train("classic/connect_four", config, seed=1, run_id=name) for name in "ab")
    for ours, theirs in zip(first.model.weights, second.model.weights, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    resumed = tpd.train(
        "classic/connect_four", run_id="a", resume=True, max_steps=200, export_dir=None
    )
    assert resumed["dropper"].steps >= 200


def test_sac_bootstraps_from_a_truncated_agent_whose_mask_allows_nothing(train):
    game = TurnBased("a", [{}, {"truncated": ["a"], "rewards": {"a": 1}}], masks="observation")
    result = train(game, settings(100, trainer_type="sac"))
    assert set(result.returns) == {1}
    assert all(np.isfinite(keras.ops.convert_to_numpy(w)).all() for w in result.model.weights)


@pytest.mark.parametrize("trainer_type", ["ppo", "sac"])
def test_a_signals_reward_is_that_of_whole_episodes_across_resets(train, monkeypatch, trainer_type):
    monkeypatch.setattr(REWARD_SIGNALS["rnd"], "rewards", lambda _, steps: np.ones(steps.size))
    keys = {"reward_signals": {"extrinsic": {}, "rnd": {"strength": 1.0}}, "summary_freq": 16}
    # Games last five moves, so every team change falls in mid-game.
    config = duel_config(trainer_type, 160, keys, team_change=24)
    train(Simultaneous(["p_0", "p_1"], [{}] * 5), config)
    tags = logged("results/scripted/p")
    (sums,) = [values for tag, values in tags.items() if tag.lower() == "policy/rnd reward"]
    assert list(sums.values()) == pytest.approx([5] * len(sums))


@pytest.mark.parametrize(("name", "sides"), [("tictactoe", (3, 3)), ("connect_four", (6, 7))])
def test_a_board_is_not_scaled_like_pixels(name, sides):
    env = pettingzoo.make("aec", f"classic/{name}")
    layout = image_layout(env.observation_space("player_1")["observation"])
    assert (layout.scale, layout.sides, layout.channels) == (1, sides, 2)
