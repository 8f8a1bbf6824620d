"""The environment's reward is switched off, so only cloning can teach these policies."""

import keras
import numpy as np
import pytest
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.training.demonstrations.writers import record, write_demo, write_minari
from tests.training.toy_tasks import Aim, Guess, Hybrid, MaskedGuess, Recall, config, logged
from tf_policy_dists.training.gradients.gradient_loop import GradientLoop


def cloning(demo_path, trainer="ppo", network=None, max_steps=1024, **keys):
    signals = {"extrinsic": {"strength": 0}}
    block = {"demo_path": demo_path, "batch_size": 8, **keys}
    return config(
        trainer, network, reward_signals=signals, behavioral_cloning=block, max_steps=max_steps
    )


def best_hybrid(env):
    gears = [1, 0] if env.sign > 0 else [0, 1]
    return {"turn": np.float32([12 + env.sign]), "gears": np.array(gears)}


@pytest.mark.slow
@pytest.mark.parametrize(("trainer", "epochs"), [("ppo", 20), ("sac", None)])
def test_hybrid_masked_actions_are_cloned(train, trainer, epochs):
    """PPO has 8 updates here and SAC has 120, so PPO needs more epochs to narrow its sigma."""
    demos = write_minari(".", Hybrid(), best_hybrid)
    result = train(Hybrid, cloning(demos, trainer, num_epoch=epochs))
    assert np.mean(result.returns) > 0.7
    assert "Losses/Pretraining Loss" in logged("results/Hybrid/Hybrid")


@pytest.mark.slow
def test_memory_is_cloned(train):
    demos = write_minari(".", Recall(), lambda env: 2 if env.time < 2 else (env.sign + 1) // 2, 40)
    settings = cloning(demos, network={"memory": {"memory_size": 16}}, max_steps=1536)
    assert np.mean(train(Recall, settings).returns) > 0.7


@pytest.mark.slow
def test_a_recording_from_unity_with_actions_on_the_bounds(train):
    signs = np.random.default_rng(0).choice([-1, 1], 41)
    answers = np.append(0, 12 + 2 * signs[:-1])
    records = [record([sign], continuous=[x]) for sign, x in zip(signs, answers, strict=True)]
    demos = write_demo("keyboard.demo", records, 1, by_unity=True)
    result = train(Aim, cloning(demos, network={"head": {"family": "gaussian"}}, num_epoch=10))
    raw_means = result.model({"observation": np.array([[-1.0], [1.0]])})["params"][:, 0]
    np.testing.assert_allclose(raw_means, np.arctanh([-0.99, 0.99]), atol=0.2)


@pytest.mark.slow
def test_shares_on_a_simplex_are_not_moved_off_it(train, caplog):
    class Share(Guess):
        action_space = spaces.Box(0.0, 1.0, (2,))

        def score(self, action):
            return action[0]

    demos = write_minari(".", Share(), lambda _: np.float32([0.998, 0.002]))
    assert (
        np.mean(train(Share, cloning(demos, num_epoch=20), head=tpd.DirichletHead(2)).returns) > 0.9
    )
    assert "Left out" not in caplog.text


@pytest.mark.slow
def test_the_rate_falls_to_zero_and_samples_per_update_limits_an_epoch(train, monkeypatch, caplog):
    calls = []

    def spy(self, steps, schedule, rate, random, coefficients=(), used=None):
        if not coefficients:  # PPO's own loop has some.
            calls.append((schedule.size, rate))
        return {"Losses/Any": 0.0}

    monkeypatch.setattr(GradientLoop, "__call__", spy)
    branches = [3, 2]
    records = [record([1], discrete=[n % 3, 0], masked=[0, 0, 1, 0, 0]) for n in range(31)]
    demos = write_demo("a.demo", records, branches=branches)
    settings = cloning(demos, max_steps=768, steps=512, strength=0.5, samples_per_update=16)
    settings["default_settings"]["jit_compile"] = False
    train(MaskedGuess, settings)
    np.testing.assert_allclose(calls, [(4 * 16, 0.005 * x) for x in (1, 0.75, 0.5, 0.25)])
    assert "10 of the 30 actions" in caplog.text


@pytest.mark.slow
def test_a_recording_of_mostly_masked_actions_is_refused(train):
    records = [
        record([1], discrete=[1 + bool(n % 4), 0], masked=[0, 0, 1, 0, 0]) for n in range(41)
    ]
    with pytest.raises(ValueError, match=r"30 of the 40 actions in .*a\.demo.* is masked"):
        train(MaskedGuess, cloning(write_demo("a.demo", records, branches=[3, 2])))


@pytest.mark.slow
def test_a_model_that_changes_its_sample_is_refused(train):
    sign = keras.Input((1,))
    outputs = tpd.GaussianHead(1, tanh_squash=True)(sign)
    model = keras.Model(sign, outputs | {"sample": 12 + 2 * outputs["sample"]})
    with pytest.raises(ValueError, match=r"`behavioral_cloning` compares .* changes the `sample`"):
        train(Aim, cloning("unread.demo"), model=model)
