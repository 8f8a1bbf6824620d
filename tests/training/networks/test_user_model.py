import keras
import numpy as np
import pytest
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.training.toy_tasks import SIGN, Guess, Recall, config, sequential
from tf_policy_dists.training.networks import user_model
from tf_policy_dists.training.networks.builder import NetworkBuilder
from tf_policy_dists.training.settings.networks import NetworkSettings

pytestmark = pytest.mark.slow


@pytest.fixture
def notices(monkeypatch, caplog):
    monkeypatch.setattr(user_model.logger, "handlers", [caplog.handler])
    return caplog


def test_a_model_trains_with_the_roles_that_it_exports_with(train):
    sign, legal = keras.Input((1,), name="sign"), keras.Input((3,), name="legal")
    h, c = keras.Input((8,), name="h"), keras.Input((8,), name="c")
    features, (next_h, next_c) = keras.layers.LSTMCell(8)(sign, [h, c])
    outputs = tpd.MultiCategoricalHead([3])(features, action_mask=legal)
    model = keras.Model([legal, h, sign, c], {**outputs, "next_h": next_h, "next_c": next_c})
    network = {"normalize": True, "memory": {"sequence_length": 4}}
    settings = config(network=network, gamma=0.9, max_steps=5000)
    result = train(Recall, settings, model=model, export_dir="exports")
    # `Recall` raises for an illegal action, and pays only a policy that remembers.
    assert tpd.evaluate(result.export_path, Recall, episodes=20).mean() == 1


class FarFromZero(Guess):
    observation_space = spaces.Box(99.0, 101.0, (1,))

    def observe(self):
        return 100 + super().observe()


@pytest.mark.parametrize("source", ["fit", "run"])
def test_a_trained_model_is_not_put_behind_a_new_normaliser(train, notices, source):
    model, x = sequential(1, tpd.MultiCategoricalHead([2])), np.array([[99.0], [101.0]])
    if source == "fit":
        cloned = tpd.PolicyModel(model)
        cloned.compile("adam")
        cloned.fit(x, np.array([[0], [1]]), verbose=0)
    else:
        hyper = {"learning_rate_schedule": "constant"}
        train(Guess, config(hyper=hyper, max_steps=128, jit_compile=False), model=model)
    model.save("trained.keras")
    model = keras.saving.load_model("trained.keras")
    before = model(x)["params"]
    hyper, network = {"learning_rate": 0}, {"normalize": True}
    settings = config(hyper=hyper, network=network, max_steps=128, jit_compile=False)
    np.testing.assert_array_equal(
        train(FarFromZero, settings, model=model).model(x)["params"], before
    )
    assert "`normalize` is not applied" in notices.text


def test_a_new_model_is_wrapped_with_a_notice_and_keeps_the_range_of_a_discrete_input(notices):
    space = spaces.Dict({"room": spaces.Discrete(3, start=2), "sign": SIGN})
    inputs = tpd.inputs_for_space(space)
    room = keras.layers.Flatten()(keras.layers.Embedding(5, 2)(inputs["room"]))
    features = keras.layers.Concatenate()([room, inputs["sign"]])
    model = keras.Model(inputs, tpd.GaussianHead(1, log_sigma_initializer="ones")(features))
    builder = NetworkBuilder(NetworkSettings(normalize=True))
    policy = user_model.adopt_model(
        model, space, None, builder, user_model.choose_normalizers(model)
    )
    assert list(builder.normalizers) == ["sign"]
    assert "set network_settings.normalize to false" in notices.text
    assert policy.contract.bounds == {"room": {"low": 2, "high": 4}}
