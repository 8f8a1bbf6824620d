import keras
import numpy as np
import pytest
from gymnasium import spaces
from scipy import special

import tf_policy_dists as tpd
from tests.training.toy_tasks import SIGN, Guess, Recall, config, sequential
from tf_policy_dists.training.networks import user_model
from tf_policy_dists.training.networks.builder import NetworkBuilder
from tf_policy_dists.training.settings.networks import NetworkSettings

pytestmark = pytest.mark.slow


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


def brief(rate=0.01, normalize=True):
    hyper = {"learning_rate": rate, "num_epoch": 1}
    return config(hyper=hyper, network={"normalize": normalize}, max_steps=128, jit_compile=False)


def without_biases():
    dense = keras.layers.Dense(4, "tanh", use_bias=False)
    return sequential(1, dense, tpd.MultiCategoricalHead([2], use_bias=False))


def reloaded(model):
    model.save("model.keras")
    return keras.saving.load_model("model.keras")


def with_weights_of(model):
    model.save_weights("model.weights.h5")
    new = without_biases()
    new.load_weights("model.weights.h5")
    return new


FAR = np.float32([[99], [101]])


def test_a_model_keeps_its_normaliser_however_it_comes_to_a_second_run(train, notices):
    model = without_biases()
    first = train(FarFromZero, brief(), model=model).model
    expected = first(FAR)["params"]
    assert np.ptp(expected, axis=0).min() > 1e-2
    ways = [first, model, reloaded(model), with_weights_of(model), reloaded(first)]
    for number, again in enumerate(ways):
        settings = brief(rate=0, normalize=number != 2)
        result = train(FarFromZero, settings, model=again, run_id=f"run{number}")
        np.testing.assert_array_equal(result.model(FAR)["params"], expected)
    assert "is not applied" not in notices.text

    new = without_biases()
    resumed = train(FarFromZero, model=new, run_id="run1", resume=True, max_steps=136)
    np.testing.assert_array_equal(resumed.model(FAR)["params"], expected)


def test_the_given_model_acts_and_exports_behind_its_normaliser(train):
    policy, actions = tpd.PolicyModel(without_biases()), np.zeros((2, 1), int)
    policy.act(FAR)
    result = train(FarFromZero, brief(), model=policy)
    expected = special.log_softmax(result.model(FAR)["params"], 1)[:, 0]
    assert np.ptp(expected) > 1e-2
    exported = tpd.load_policy(tpd.export_saved_model(reloaded(policy.model), "export"))
    for each in (policy, exported):
        np.testing.assert_allclose(np.ravel(each.log_prob(FAR, actions)), expected, atol=1e-5)

    policy.compile("adam")
    with pytest.raises(ValueError, match="Fit the `model` of that run's result"):
        policy.fit(FAR, actions, verbose=0)


def fitted_with_no_change_of_bias():
    """The two rows pull the bias equally hard, in opposite directions."""
    policy = tpd.PolicyModel(
        sequential(1, tpd.MultiCategoricalHead([2], kernel_initializer="zeros"))
    )
    policy.compile("sgd")
    policy.fit(np.float32([[-1], [1]]), np.array([[0], [1]]), verbose=0)
    assert not policy.model.layers[-1].bias.numpy().any()
    return reloaded(policy.model)


def trained_by_hand():
    model = without_biases()
    model.set_weights([weight + 0.1 for weight in model.get_weights()])
    return model


def trained_encoder_under_a_new_head():
    encoder = sequential(1, keras.layers.Dense(3))
    encoder.compile("sgd", "mse")
    encoder.fit(np.ones((2, 1)), np.full((2, 3), 5.0), verbose=0)
    return sequential(1, encoder.layers[0], tpd.MultiCategoricalHead([2]))


def new_with_a_prior():
    model = sequential(1, tpd.MultiCategoricalHead([2]))
    model.layers[-1].bias.assign([1.0, 0.0])
    return model


def new_and_reloaded():
    return reloaded(sequential(1, keras.layers.Dense(3), tpd.MultiCategoricalHead([2])))


@pytest.mark.parametrize(
    ("make", "is_new"),
    [
        (fitted_with_no_change_of_bias, False),
        (trained_by_hand, False),
        (trained_encoder_under_a_new_head, False),
        (without_biases, True),
        (new_with_a_prior, True),
        (new_and_reloaded, True),
    ],
)
def test_only_a_new_model_gets_a_new_normaliser(train, make, is_new):
    model = make()
    result = train(FarFromZero, brief(), model=model, inference=True, max_steps=1)
    assert (result.model is not model) == is_new


def test_a_run_without_an_update_leaves_a_model_new(train):
    model = without_biases()
    train(FarFromZero, brief(normalize=False), model=model, max_steps=4)
    assert train(FarFromZero, brief(), model=model, run_id="next", max_steps=4).model is not model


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


def masked_by_an_earlier_action(inputs):
    first = tpd.MultiCategoricalHead([2])(inputs["sign"])
    mask = keras.ops.one_hot(first["sample"][:, 0], 2)
    rows = keras.layers.Flatten()(inputs["rows"])
    return {"first": first, "second": tpd.MultiCategoricalHead([2])(rows, action_mask=mask)}


def masked_by_keras(inputs):
    rows = keras.layers.GlobalAveragePooling1D()(keras.layers.Masking()(inputs["rows"]))
    return tpd.MultiCategoricalHead([2])(keras.layers.Concatenate()([rows, inputs["sign"]]))


def with_a_masked_part(inputs):
    head = tpd.CompositeHead({"a": tpd.GaussianHead(1), "b": tpd.MultiCategoricalHead([3])})
    return head(inputs["sign"], action_mask={"a": None, "b": inputs["rows"][..., 0]})


@pytest.mark.parametrize(
    ("outputs", "normalized"),
    [
        (masked_by_an_earlier_action, ["rows", "sign"]),
        (masked_by_keras, ["sign"]),
        (with_a_masked_part, ["sign"]),
    ],
)
def test_only_the_inputs_that_a_mask_reads_stay_raw(outputs, normalized):
    space = spaces.Dict(rows=spaces.Box(-1, 1, (3, 2)), sign=SIGN)
    inputs, builder = tpd.inputs_for_space(space), NetworkBuilder(NetworkSettings(normalize=True))
    user_model.adopt_model(keras.Model(inputs, outputs(inputs)), space, None, builder)
    assert list(builder.normalizers) == normalized
