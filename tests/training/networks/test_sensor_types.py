"""Attention over variable-length observations, and goal conditioning."""

import keras
import numpy as np
import pytest
from gymnasium import spaces
from scipy import special

import tf_policy_dists as tpd
from tests.checks import assert_close
from tests.training.toy_tasks import SIGN, Guess, config
from tf_policy_dists.training.networks.attention import Entities, attend
from tf_policy_dists.training.networks.builder import NetworkBuilder
from tf_policy_dists.training.networks.dense import goal_conditioned_dense
from tf_policy_dists.training.settings.networks import NetworkSettings

BOTH = {"goal_observations": ["goal"], "variable_length_observations": ["cards"]}


class Cards(Guess):
    """Among one to four cards of (is marked, sign), earn the marked card's sign times the goal."""

    observation_space = spaces.Dict(cards=spaces.Box(-1, 1, (4, 2)), goal=SIGN)

    def observe(self):
        random, cards = self.np_random, np.zeros((4, 2), np.float32)
        goal, count = random.choice([-1.0, 1.0]), random.integers(1, 5)
        cards[:count, 1] = random.choice([-1, 1], count)
        cards[0] = 1, self.sign * goal
        return {"cards": random.permutation(cards), "goal": np.array([goal], np.float32)}


def randomized(model):
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(scale=0.2, size=x.shape) for x in model.get_weights()])
    return model


def dense_layers_as_made(monkeypatch):
    """A list that gets a NumPy function for each Dense layer, in the order of their first calls."""
    functions, build = [], keras.layers.Dense.build

    def recording(layer, input_shape):
        build(layer, input_shape)
        functions.append(
            lambda x: x @ layer.kernel.numpy() + (layer.bias.numpy() if layer.use_bias else 0)
        )

    monkeypatch.setattr(keras.layers.Dense, "build", recording)
    return functions


def swish(x):
    return x * special.expit(x)


def standardized(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def test_attention_sees_only_the_entities_that_are_present(monkeypatch):
    dense = dense_layers_as_made(monkeypatch)
    inputs = [keras.Input((3, 2)), keras.Input((2, 5)), keras.Input((4,))]
    sensors = [Entities.of_padded(x) for x in inputs[:2]]
    model = randomized(keras.Model(inputs, attend(sensors, inputs[2]).mean()))
    context, embed_a, context_a, embed_b, context_b, query, key, value, out = dense

    rng = np.random.default_rng(1)
    a, b, own = (rng.normal(size=(3, *x.shape[1:])) for x in inputs)
    a[1, 0] = b[1, 1] = a[2] = b[2] = 0
    a[0, 0] = 0.01  # ML-Agents would take this entity for padding.
    found = model([a, b, own]).numpy()
    for row in (0, 1):
        # Computed without any padding, one head at a time.
        shared = swish(context(own[row]))
        parts = [
            embed(x[x.any(1)]) + add(shared)
            for x, embed, add in [(a[row], embed_a, context_a), (b[row], embed_b, context_b)]
        ]
        x = standardized(swish(np.concatenate(parts)))
        heads = zip(*(np.split(layer(x), 4, 1) for layer in (query, key, value)), strict=True)
        mixed = np.hstack([special.softmax(q @ k.T / 128**0.5, 1) @ v for q, k, v in heads])
        assert_close(found[row], standardized(x + out(mixed)).mean(0))
    assert not found[2].any()


def test_each_row_gets_the_kernel_of_its_goal(monkeypatch):
    dense = dense_layers_as_made(monkeypatch)
    inputs = [keras.Input((3,)), keras.Input((2,))]
    model = randomized(keras.Model(inputs, goal_conditioned_dense(*inputs, 5, "tanh")))
    first, second, kernel, bias = dense
    x, goals = np.split(np.random.default_rng(1).normal(size=(4, 5)), [3], 1)
    codes = standardized(swish(second(swish(first(goals)))))
    expected = np.einsum("bi,bio->bo", x, kernel(codes).reshape(4, 3, 5)) + bias(codes)
    assert_close(model([x, goals]), np.tanh(expected))


def policy_for(space, **settings):
    builder = NetworkBuilder(NetworkSettings(**settings))
    return builder.policy(space, None, tpd.MultiCategoricalHead([2]))


def test_without_hyper_a_goal_is_an_ordinary_observation():
    plain = policy_for(Cards.observation_space)
    off = policy_for(
        Cards.observation_space, goal_observations="goal", goal_conditioning_type="none"
    )
    assert off.count_params() == plain.count_params()


def test_an_image_is_narrowed_before_it_meets_the_hypernetwork():
    space = spaces.Dict(camera=spaces.Box(0, 255, (36, 36, 3), np.uint8), goal=SIGN)
    model = policy_for(space, goal_observations="goal", hidden_units=8, num_layers=1)
    shapes = [tuple(weight.shape) for weight in model.weights]
    assert (3 * 3 * 32, 8) in shapes
    assert (8, (8 + 1) * 8) in shapes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"goal_observations": ["gaol"]}, r"goal_observations names 'gaol'.*\['cards', 'goal'\]"),
        ({"variable_length_observations": ["goal"]}, "'goal' must be a Box of shape"),
        ({**BOTH, "goal_observations": ["cards"]}, "'cards' can't be both"),
        ({**BOTH, "hidden_units": 2048}, "would need 8,589,934,592 weights"),
    ],
)
def test_a_wrong_name_shape_or_size_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        policy_for(Cards.observation_space, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("trainer_type", ["ppo", "sac"])
def test_a_policy_learns_with_both(train, trainer_type):
    hyper = {"learning_rate": 1e-3}
    result = train(Cards, config(trainer_type, BOTH, hyper=hyper, max_steps=2000))
    assert np.mean(result.returns) > 0.8


@pytest.mark.slow
def test_every_export_has_both(tmp_path):
    model = randomized(policy_for(Cards.observation_space, **BOTH, hidden_units=8))
    model.save(tmp_path / "a.keras")
    paths = [
        tmp_path / "a.keras",
        tpd.export_saved_model(model, tmp_path / "a"),
        tpd.export_litert(model, tmp_path / "a.tflite"),
        tpd.export_onnx(model, tmp_path / "a.onnx"),
    ]
    env = Cards()
    rows = [env.reset(seed=seed)[0] for seed in range(16)]
    batch = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
    batch["cards"][0] = 0
    logits = model({"observation": batch})["params"]
    expected = special.log_softmax(logits, 1).max(1, keepdims=True)
    for path in paths:
        found = tpd.load_policy(path).run(batch, deterministic=True)["total_log_probs"]
        assert_close(found, expected)


@pytest.mark.slow
def test_padding_is_not_normalised_for_a_model_of_the_user(train):
    inputs = tpd.inputs_for_space(Cards.observation_space)
    x = keras.layers.Concatenate()([keras.layers.Flatten()(x) for x in inputs.values()])
    model = keras.Model(inputs, tpd.head_for_space(Cards.action_space)(x))
    settings = config(network={**BOTH, "normalize": True}, max_steps=8, jit_compile=False)
    layers = train(Cards, settings, model=model).model.layers
    normalizer = keras.saving.get_registered_object("tf_policy_dists>RunningNormalizer")
    assert [x.mean.shape for x in layers if isinstance(x, normalizer)] == [(1,)]
