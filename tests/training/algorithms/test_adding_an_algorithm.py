import runpy

import numpy as np
import pytest

from tests.checks import ROOT
from tests.training.toy_tasks import Guess, Hybrid, saved
from tf_policy_dists.training.algorithms.table import ALGORITHMS
from tf_policy_dists.training.settings.behavior import TRAINER_TYPES


@pytest.fixture
def _a2c():
    runpy.run_path(ROOT / "examples" / "a2c.py")
    yield
    del ALGORITHMS["a2c"], TRAINER_TYPES["a2c"]


@pytest.mark.slow
@pytest.mark.usefixtures("_a2c")
def test_the_a2c_example_learns_masked_hybrid_actions_and_resumes(train):
    behavior = {
        "trainer_type": "a2c",
        "hyperparameters": {"batch_size": 64, "buffer_size": 64, "learning_rate": 0.03},
        "network_settings": {"hidden_units": 16, "num_layers": 1, "normalize": True},
        "max_steps": 6400,
    }
    settings = {"default_settings": behavior, "env_settings": {"num_envs": 8, "seed": 0}}
    assert np.mean(train(Hybrid, settings).returns) > 0.7
    before = saved("results/Hybrid")[1]
    assert before["optimizer/iteration"] == 100
    assert before["optimizer/critic/dense/kernel/momentum"].any()
    assert train(Hybrid, resume=True, max_steps=6408).steps == 6408
    np.testing.assert_equal(saved("results/Hybrid")[1], before)


@pytest.mark.usefixtures("_a2c")
def test_an_algorithm_without_memory_refuses_a_recurrent_policy(train):
    behavior = {"trainer_type": "a2c", "network_settings": {"memory": {"memory_size": 4}}}
    with pytest.raises(ValueError, match="A2C can't train a recurrent policy"):
        train(Hybrid, {"default_settings": behavior})


@pytest.mark.slow
@pytest.mark.usefixtures("_a2c")
def test_a_compiled_step_runs_though_it_returns_nothing(train, monkeypatch):
    a2c = ALGORITHMS["a2c"]
    step = a2c.gradient_step
    monkeypatch.setattr(a2c, "gradient_step", lambda *arguments: step(*arguments) and {})
    behavior = {"trainer_type": "a2c", "hyperparameters": {"buffer_size": 8}, "max_steps": 24}
    train(Guess, {"default_settings": behavior})
    assert saved("results/Guess")[1]["optimizer/iteration"] == 3
