"""The example's von Mises against SciPy and mpmath, and wherever a head of ours can go.

tests/layers/cases also puts its head through the shared suite.
"""

import math
import re

import gymnasium
import keras
import mpmath
import numpy as np
import pytest
import tensorflow as tf
from scipy import integrate, stats

import tf_policy_dists as tpd
from examples.own_distribution import VonMises, VonMisesHead, main
from tests.checks import (
    assert_close,
    assert_follows,
    exact_value_and_gradient,
    value_and_gradient,
)

# The integral's range stops being the whole circle at a kappa of 10.1.
each_kappa = pytest.mark.parametrize("kappa", [1e-8, 0.01, 1.0, 10.0, 10.3, 300.0, 1e6])
ANGLE = gymnasium.spaces.Box(-math.pi, math.pi, (1,))


def log_normalizer(log_kappa):
    return mpmath.log(2 * mpmath.pi * mpmath.besseli(0, mpmath.exp(log_kappa)))


def mean_cosine(log_kappa):
    return mpmath.besseli(1, mpmath.exp(log_kappa)) / mpmath.besseli(0, mpmath.exp(log_kappa))


def assert_exact(function, exact, params):
    params = np.float32(params)
    value, gradient = value_and_gradient(function, params)
    expected = exact_value_and_gradient(exact, params)
    assert_close(value, expected[0])
    assert_close(gradient, expected[1])


@each_kappa
def test_log_prob_and_its_gradient(kappa):
    for angle in np.float32([0.5, 0.5 + min(kappa**-0.5, 1), -3.0]):

        def exact(loc, log_kappa, angle=float(angle)):
            return mpmath.exp(log_kappa) * mpmath.cos(angle - loc) - log_normalizer(log_kappa)

        assert_exact(lambda x, a=angle: VonMises(x).log_prob([a]), exact, [0.5, math.log(kappa)])


@each_kappa
def test_entropy_and_its_gradient(kappa):
    def exact(_, log_kappa):
        return log_normalizer(log_kappa) - mpmath.exp(log_kappa) * mean_cosine(log_kappa)

    assert_exact(lambda x: VonMises(x).entropy(), exact, [0.5, math.log(kappa)])


@each_kappa
def test_kl_and_its_gradient(kappa):
    def exact(loc, log_kappa, other_loc, other_log_kappa):
        pull = mpmath.exp(log_kappa) - mpmath.exp(other_log_kappa) * mpmath.cos(loc - other_loc)
        normalizers = log_normalizer(other_log_kappa) - log_normalizer(log_kappa)
        return normalizers + pull * mean_cosine(log_kappa)

    params = [0.5, math.log(kappa), 0.5 + min(kappa**-0.5, 2), math.log(3 * kappa)]
    assert_exact(lambda x: VonMises(x[:2]).kl(VonMises(x[2:])), exact, params)


def test_two_angles_agree_with_scipy():
    locs, kappas = np.array([[3.0, -1.0], [-2.0, 0.0]]), np.array([[2.0, 40.0], [0.5, 5.0]])
    ours, other = map(VonMises, np.hstack([locs, np.log(kappas)]))
    law = stats.vonmises(kappas[0], locs[0])
    assert_close(ours.log_prob([-3.0, -1.2]), law.logpdf([-3.0, -1.2]).sum(), 1e-8)
    assert_close(ours.entropy(), law.entropy().sum(), 1e-8)

    def integrand(x):
        return np.sum(law.pdf(x) * (law.logpdf(x) - stats.vonmises.logpdf(x, kappas[1], locs[1])))

    assert_close(ours.kl(other), integrate.quad(integrand, -math.pi, math.pi)[0], 1e-8)
    with pytest.raises(ValueError, match="equal sizes"):
        ours.kl(VonMises(np.zeros(2)))


@each_kappa
def test_draws_follow_the_law(kappa):
    dist = VonMises(np.float32([3.0, -1.0, math.log(kappa), 0.0]))
    angles = dist.sample(50_000, seed=0).numpy()
    assert np.abs(angles).max() <= np.float32(math.pi)
    offsets = np.angle(np.exp(1j * (angles - np.array([3.0, -1.0]))))
    assert_follows(offsets[:, 0], stats.vonmises(kappa).cdf)
    assert_follows(offsets[:, 1], stats.vonmises(1.0).cdf)
    assert abs(np.corrcoef(offsets.T)[0, 1]) < 0.02


def test_a_draw_has_the_gradient_of_a_fixed_action():
    params = tf.constant([[0.3, 1.0]] * 4)
    angles = VonMises(params).sample(seed=0)
    drawn = value_and_gradient(lambda x: VonMises(x).draw(seed=0).log_prob, params)[1]
    assert_close(drawn, value_and_gradient(lambda x: VonMises(x).log_prob(angles), params)[1])


@pytest.mark.slow
def test_the_exported_clone_steers_like_the_pilot(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main()
    headings = re.findall(r"the policy steers (\S+)", capsys.readouterr().out)
    np.testing.assert_allclose(np.float64(headings), [math.pi - 0.4, 0.4 - math.pi], atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["angle.tflite", "angle.onnx"])
def test_converted_files_draw_from_the_same_law(name, tmp_path):
    model = keras.Sequential([keras.Input((2,)), VonMisesHead(1, project=False)])
    export = tpd.export_onnx if name.endswith("onnx") else tpd.export_litert
    policy = tpd.load_policy(export(model, tmp_path / name))
    for kappa in (0.01, 4.0, 1e4):
        out = policy.run(np.tile(np.float32([3.0, math.log(kappa)]), (5000, 1)))
        offsets = np.angle(np.exp(1j * (out["sample"] - 3.0)))
        # The runtime seeds itself, so this allows a rarer chance than `assert_follows` does.
        assert stats.kstest(offsets[:, 0], stats.vonmises(kappa).cdf).pvalue > 1e-8
        assert_close(out["total_log_probs"], stats.vonmises.logpdf(offsets, kappa), 1e-3)


class Compass(gymnasium.Env):
    """One step, rewarded for a heading near 3 and for the second gear."""

    observation_space = gymnasium.spaces.Box(-1.0, 1.0, (1,))
    action_space = gymnasium.spaces.Dict(gear=gymnasium.spaces.MultiDiscrete([2]), heading=ANGLE)

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        assert action in self.action_space
        reward = math.cos(action["heading"][0] - 3) + action["gear"][0]
        return np.ones(1, np.float32), reward, True, False, {}


@pytest.mark.slow
def test_ppo_trains_it_inside_a_composite_head(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    head = tpd.CompositeHead({"gear": tpd.MultiCategoricalHead([2]), "heading": VonMisesHead(1)})
    model = keras.Sequential([keras.Input((1,)), head])
    settings = {
        "default_settings": {
            "hyperparameters": {"batch_size": 64, "buffer_size": 256, "learning_rate": 0.05}
        }
    }
    result = tpd.train(Compass, settings, model=model, max_steps=4000, seed=0)["Compass"]
    action = tpd.load_policy(result.export_path).act(np.ones((500, 1), np.float32))
    assert np.cos(action["heading"] - 3).mean() > 0.8
    assert action["gear"].mean() > 0.8
