"""A policy that points, in `fit`, in the trainer and in every format, at several sizes."""

import functools

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import tf_policy_dists as tpd
from tests.checks import assert_close, assert_frequencies
from tests.layers.shared.suite import spread_weights
from tests.serving.c_api import Session

pytestmark = pytest.mark.slow
EXPORTS = {
    "model": tpd.export_saved_model,
    "model.tflite": tpd.export_litert,
    "model.onnx": tpd.export_onnx,
}


def model_of(head, masked=lambda mask: mask):
    inputs = {
        "query": keras.Input((2,), name="query"),
        "offers": keras.Input((None, 3), name="offers"),
        "action_mask": keras.Input((None,), dtype="bool", name="action_mask"),
    }
    out = head([inputs["query"], inputs["offers"]], action_mask=masked(inputs["action_mask"]))
    return tpd.PolicyModel(keras.Model(inputs, out))


def request(rows, size):
    """Every third offer is masked, and holds NaN."""
    random, mask = np.random.default_rng(size), np.tile(np.arange(size) % 3 != 1, [rows, 1])
    offers = np.where(mask[..., None], random.normal(size=(rows, size, 3)), np.nan)
    query = random.normal(size=(rows, 2))
    return {"query": np.float32(query), "offers": np.float32(offers)}, mask


@functools.cache
def one_and_slate():
    head = tpd.CompositeHead({"one": tpd.PointerHead(), "slate": tpd.PointerHead(3)})
    policy = model_of(head, lambda mask: {"one": mask, "slate": mask})
    spread_weights(policy)
    return policy, head


def log_weights(head, observation, mask):
    keys = observation["query"] @ head.kernel.numpy() + head.bias.numpy()
    return np.where(mask, (keys[:, None] * observation["offers"]).sum(-1) / np.sqrt(3), -np.inf)


def slate_log_prob(scores, slate):
    scores, total = np.float64(scores), 0.0
    for item in slate[slate >= 0]:
        total += special.log_softmax(scores)[item]
        scores[item] = -np.inf
    return total


@pytest.fixture(scope="module", params=["live", "model.keras", *EXPORTS])
def policy(request, tmp_path_factory):
    policy, path = one_and_slate()[0], tmp_path_factory.mktemp("pointer") / request.param
    if request.param == "model.keras":
        policy.save(path)
        policy = keras.saving.load_model(path)
    elif request.param in EXPORTS:
        return tpd.load_policy(EXPORTS[request.param](policy, path))
    return policy


@pytest.mark.parametrize("size", [1, 3, 200])
def test_every_size_is_served(policy, size):
    observation, mask = request(4, size)
    parts = one_and_slate()[1].parts
    scores = {key: log_weights(head, observation, mask) for key, head in parts.items()}
    greedy = policy.act(observation, mask, deterministic=True)
    places = min(3, mask[0].sum())
    assert_close(greedy["one"][:, 0], scores["one"].argmax(-1))
    assert_close(greedy["slate"][:, :places], np.argsort(-scores["slate"])[:, :places])
    assert (greedy["slate"][:, places:] == -1).all()
    if hasattr(policy, "run"):
        out = policy.run(observation, mask)
        drawn = {key: out[f"sample/{key}"] for key in parts}
        log_prob = out["total_log_probs"][:, 0]
    else:
        drawn = policy.act(observation, mask)
        log_prob = policy.log_prob(observation, drawn, mask)
    expected = sum(np.array([*map(slate_log_prob, scores[key], drawn[key])]) for key in parts)
    assert_close(log_prob, expected)


def test_draws_follow_the_scores(policy):
    observation, mask = request(1, 70)
    many = {key: np.repeat(value, 5000, 0) for key, value in observation.items()}
    drawn = policy.act(many, np.repeat(mask, 5000, 0))
    for key, head in one_and_slate()[1].parts.items():
        assert_frequencies(
            drawn[key][:, 0], special.softmax(log_weights(head, observation, mask)[0])
        )


def test_unusable_requests_are_refused(policy):
    observation, mask = request(2, 4)
    with pytest.raises(ValueError, match="NaN"):
        policy.act(observation, np.ones_like(mask))
    with pytest.raises(ValueError, match="mask"):
        policy.act(observation, np.zeros_like(mask))
    with pytest.raises(ValueError, match="mask"):
        policy.act(*request(2, 0))
    with pytest.raises(Exception, match=r"(?i)mask|reshape"):
        policy.act(observation, mask[:, :1])


def test_a_servers_own_draws_follow_the_scores_and_mark_rows_with_no_answer(tmp_path):
    scores = keras.Input((None,), name="scores")
    model = keras.Model(scores, tpd.PointerHead(project=False)(scores))
    session = Session(tpd.export_saved_model(model, tmp_path))
    probs = np.float32([0.2, 0.5, 0.3])
    out = session.run("serving_default", {"scores": np.tile(np.log(7 * probs), [5000, 1])})
    assert_frequencies(out["sample"], probs)
    assert_close(out["total_log_probs"], np.log(probs[out["sample"]]))
    rows = np.float32([[-np.inf, -9e29], [np.inf, 0], [-1e30, -np.inf], [np.nan, np.nan]])
    out = session.run("serving_default", {"scores": rows})
    assert out["sample"][:3, 0].tolist() == [1, 0, -1]
    assert out["valid"].tolist() == [True, True, False, False]
    np.testing.assert_equal(out["total_log_probs"][:, 0], [0, 0, 0, np.nan])
    empty = session.run("serving_default", {"scores": rows[:, :0]})
    assert (empty["sample"] == -1).all()
    assert not empty["valid"].any()


@pytest.mark.parametrize("dtype", ["float64", "mixed_float16", "mixed_bfloat16"])
def test_a_server_scores_candidates_in_any_precision(tmp_path, dtype):
    head = tpd.PointerHead(dtype=dtype)
    policy = model_of(head)
    head.kernel.assign([[1, 0, 0], [0, 1, 0]])
    offers = np.float32([[[1, 0, 0], [0, 2, 0], [0.5, 0, 0]]])
    inputs = {"query": np.float32([[1, 2]]) * 3**0.5, "offers": offers}  # The head divides by this.
    session = Session(tpd.export_saved_model(policy, tmp_path))
    out = session.run("deterministic", inputs | {"action_mask": np.ones((1, 3), bool)})
    np.testing.assert_allclose(out["params"], [[1, 4, 0.5]], 2**-7)  # bfloat16 has 8 bits.


def test_an_export_loads_with_no_warning_of_custom_gradients(tmp_path, caplog):
    tf.saved_model.load(str(tpd.export_saved_model(model_of(tpd.PointerHead()), tmp_path)))
    assert "custom gradients" not in caplog.text


def test_nan_that_also_reaches_another_layer_is_refused():
    offers, mask = keras.Input((None, 3), name="offers"), keras.Input((None,), name="action_mask")
    query = keras.layers.ReLU()(keras.layers.GlobalMaxPooling1D()(offers))
    policy = tpd.PolicyModel(keras.Model([offers, mask], tpd.PointerHead()([query, offers], mask)))
    observation, allowed = request(2, 4)
    with pytest.raises(ValueError, match="NaN"):
        policy.act(observation["offers"], allowed)


def test_unity_refuses_a_slate(tmp_path):
    query = keras.Input((2,))
    model = keras.Model(query, tpd.PointerHead(2)([query, keras.ops.expand_dims(query, -1)]))
    with pytest.raises(ValueError, match="for Unity takes one tensor"):
        tpd.mlagents.export_onnx(model, tmp_path / "model.onnx")


def test_fit_clones_short_slates_and_drops_only_rows_with_an_allowed_nan():
    observation, mask = request(512, 3)
    best_first = np.argsort(-observation["offers"][..., 0])
    best_first[:, 2] = -1
    observation["offers"][0, 0, 0] = np.nan
    policy = model_of(tpd.PointerHead(3))
    policy.compile(keras.optimizers.Adam(0.1))
    with pytest.warns(UserWarning, match="NaN"):
        history = policy.fit(observation | {"action_mask": mask}, best_first, epochs=3, verbose=0)
    assert_close(history.history["forbidden_share"], 1 / 512)
    observation, mask = request(100, 9)
    chosen = policy.act(observation, mask, deterministic=True)[:, 0]
    assert np.mean(chosen == np.nanargmax(observation["offers"][..., 0], -1)) > 0.8


class Offers(gymnasium.Env):
    """Pays the first feature of the chosen offer. The second offer is never allowed."""

    action_space = gymnasium.spaces.Discrete(4)
    observation_space = gymnasium.spaces.Dict(
        query=gymnasium.spaces.Box(0, 1, (2,)), offers=gymnasium.spaces.Box(0, 1, (4, 3))
    )

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        offers = self.np_random.random((4, 3), np.float32)
        self.observation = {"query": np.ones(2, np.float32), "offers": offers}
        return self.observation, {"action_mask": np.int8([1, 0, 1, 1])}

    def step(self, action):
        assert action != 1
        reward, info = self.observation["offers"][action, 0], {"action_mask": np.ones(4, np.int8)}
        return self.observation, reward, True, False, info


@pytest.mark.parametrize("for_space", [False, True])
def test_ppo_learns_to_point_at_the_best_offer(for_space, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    head = tpd.PointerHead()
    policy = model_of(tpd.head_for_space(Offers.action_space, head) if for_space else head)
    settings = {"hyperparameters": {"learning_rate": 0.05, "buffer_size": 256, "batch_size": 64}}
    settings["network_settings"] = {"normalize": True}
    result = tpd.train(Offers, {"default_settings": settings}, model=policy, max_steps=3000, seed=0)
    # The best of three uniforms has the mean 0.75, and a blind choice 0.5.
    assert tpd.evaluate(result["Offers"].export_path, Offers, episodes=200).mean() > 0.68
