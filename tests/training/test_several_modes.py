"""The trainer with a mixture head and with a binned head."""

import keras
import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.training.toy_tasks import Aim, Hybrid, config

pytestmark = pytest.mark.slow


def test_ppo_trains_your_own_model_with_a_mixture(train):
    sign = keras.Input((1,))
    head = tpd.MixtureGaussianHead(1, 3, tanh_squash=True, low=10.0, high=14.0)
    model = keras.Model(sign, head(keras.layers.Dense(8, "tanh")(sign)))
    result = train(Aim, config(hyper={"beta": 0.001}, max_steps=5000), model=model)
    assert np.mean(result.returns) > 0.7


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_bins_from_the_settings_learn_beside_a_discrete_part(train, algorithm):
    settings = config(algorithm, network={"head": {"family": "binned", "bins": 6}})
    result = train(Hybrid, settings)
    assert np.mean(result.returns) > 0.7
    assert result.model.layers[-1].leaves()[-1].get_config()["bins"] == 6


def test_sac_refuses_a_mixture(train):
    with pytest.raises(ValueError, match=r"reparameterised draw. MixtureGaussian .* Use PPO"):
        train(Aim, config("sac", network={"head": {"family": "mixture", "components": 2}}))
