"""`inference` and `deterministic`."""

import gymnasium
import keras
import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.command_line import invoke
from tests.training.toy_tasks import Guess, config, file_contents, sequential

pytestmark = pytest.mark.slow
SETTINGS = config(network={"normalize": True}, max_steps=256, jit_compile=False)


def test_inference_plays_a_stored_run_and_changes_nothing(train, monkeypatch):
    trained = train(Guess, SETTINGS, run_id="a")
    before = file_contents()
    from_file = {**SETTINGS, "checkpoint_settings": {"inference": True, "initialize_from": "a"}}
    for played in [
        train(Guess, run_id="a", resume=True, inference=True, export_dir="exports"),
        train(Guess, from_file, run_id="b", export_dir="exports"),
    ]:
        assert (played.steps, played.export_path) == (256, None)
        np.testing.assert_equal(played.model.get_weights(), trained.model.get_weights())

    monkeypatch.setitem(gymnasium.registry, "A", gymnasium.envs.registration.EnvSpec("A", Guess))
    flags = ["--initialize-from", "a", "--config", "results/a/configuration.yaml"]
    result = invoke("train", "A", *flags, "--inference", "--deterministic")
    assert result.exit_code == 0, result.output
    assert "step 256: mean return" in result.stderr
    assert file_contents() == before

    with pytest.raises(ValueError, match="Remove `force`"):
        train(Guess, run_id="a", force=True, inference=True)
    with pytest.raises(FileNotFoundError, match="no run to resume"):
        train(Guess, SETTINGS, run_id="c", resume=True, inference=True)


@pytest.mark.parametrize(
    ("setting", "options", "returns"),
    [
        (True, {}, {1}),
        (False, {"deterministic": True}, {1}),
        (True, {"deterministic": False}, {-1, 1}),
    ],
)
def test_deterministic_agents_take_their_likeliest_action(train, setting, options, returns):
    # The right action is only just the likelier one.
    logits = keras.layers.Dense(2, kernel_initializer=keras.initializers.Constant([[-0.1, 0.1]]))
    model = sequential(1, logits, tpd.MultiCategoricalHead([2], project=False))
    settings = config(network={"deterministic": setting}, max_steps=64, jit_compile=False)
    assert set(train(Guess, settings, model=model, **options).returns) == returns


def test_inference_plays_behind_frozen_statistics(train):
    train(Guess, SETTINGS, max_steps=8)
    frozen = gymnasium.wrappers.NormalizeObservation(Guess())
    frozen.update_running_mean = False
    assert train(frozen, resume=True, inference=True).steps == 8
