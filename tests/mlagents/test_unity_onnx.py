import keras
import numpy as np
import pytest
from scipy import special, stats

import tf_policy_dists as tpd
from tests.checks import assert_close, assert_follows, assert_frequencies
from tests.command_line import invoke
from tests.mlagents.old_checkpoints import FOLDER, expected, loaded
from tests.mlagents.unity_file import open_unity_file
from tf_policy_dists.mlagents import export_onnx

DRAWS = 4000


def spread_weights(model):
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(scale=0.4, size=x.shape) for x in model.get_weights()])
    return model


@pytest.mark.parametrize(
    ("name", "action_of"),
    [("continuous_ppo", lambda raw: raw.clip(-3, 3) / 3), ("continuous_sac", np.tanh)],
)
def test_continuous_actions_are_scaled_as_in_training(tmp_path, name, action_of):
    run = open_unity_file(export_onnx(loaded(name), tmp_path / "a.onnx"), [(6,)], size=2)
    original = expected(name)
    greedy = run(original["observations"])["deterministic_continuous_actions"]
    assert_close(greedy, action_of(original["mu"]), 1e-5)

    drawn = run(np.tile(original["observations"][:1], [DRAWS, 1]))["continuous_actions"]
    normal = stats.norm(original["mu"][0], np.exp(original["log_sigma"][0]))
    edges = np.array([-2.5, -1.0, 0.0, 1.0, 2.5])
    shares = np.diff(normal.cdf(edges[:, None]), axis=0, prepend=0, append=1)
    for column, probs in zip(drawn.T, shares.T, strict=True):
        assert_frequencies(np.digitize(column, action_of(edges)), probs)
    assert np.abs(drawn).max() <= 1
    assert np.isfinite(run(np.zeros((1, 6)))["continuous_actions"]).all()


def test_the_command_writes_a_discrete_policy_that_obeys_its_masks(tmp_path):
    path, original = tmp_path / "Ball.onnx", expected("discrete_ppo")
    result = invoke("convert-checkpoint", str(FOLDER / "discrete_ppo"), str(path))
    assert result.exit_code == 0, result.output
    run = open_unity_file(path, [(6,)], branches=[3, 2, 4])
    inputs = original["observations"], original["action_masks"]
    out = run(*(np.tile(x, [DRAWS, 1]) for x in inputs))
    branch_probs = np.split(np.exp(original["log_probs"]) * inputs[1], [3, 5], 1)
    for branch, probs in enumerate(branch_probs):
        assert (out["deterministic_discrete_actions"][:8, branch] == probs.argmax(1)).all()
        for row in (0, 7):
            assert_frequencies(out["discrete_actions"][row::8, branch], probs[row])

    zeros = run(np.zeros((50, 6)), np.zeros((50, 9)))
    assert not zeros["discrete_actions"].any()
    assert not zeros["deterministic_discrete_actions"].any()


def test_a_dominant_masked_logit_changes_nothing(tmp_path):
    logits = keras.Input((5,))
    parts = {
        "gear": tpd.MultiCategoricalHead([3], temperature=2.0, project=False),
        "steer": tpd.GaussianHead(1, project=False),
    }
    model = keras.Model(logits, tpd.CompositeHead(parts)(logits))
    run = open_unity_file(export_onnx(model, tmp_path / "a.onnx"), [(5,)], 1, [3])
    out = run(np.tile([1e9, 2, 0, 5, 30], [DRAWS, 1]), np.tile([0, 1, 1], [DRAWS, 1]))
    assert_frequencies(out["discrete_actions"], special.softmax([-np.inf, 1, 0]))
    assert_follows(out["continuous_actions"], stats.norm(5, np.exp(2)).cdf)


def test_images_memory_and_two_heads_match_the_keras_policy(tmp_path):
    shapes = {"obs_1": (3,), "obs_0": (7, 6, 2), "action_mask": (5,), "h_in": (4,), "c_in": (4,)}
    inputs = {name: keras.Input(shape, name=name) for name, shape in shapes.items()}
    seen = keras.layers.Flatten()(keras.layers.Conv2D(2, 3, activation="swish")(inputs["obs_0"]))
    x = keras.layers.Concatenate()([seen, inputs["obs_1"]])
    x, (h, c) = keras.layers.LSTMCell(4)(x, [inputs["h_in"], inputs["c_in"]])
    move = tpd.GaussianHead(2, tanh_squash=True, condition_sigma=False, low=[0, -2], high=[9, 2])
    outputs = {
        "move": move(x, deterministic=True),
        "pick": tpd.MultiCategoricalHead([3, 2])(x, inputs["action_mask"], deterministic=True),
        "h_out": h,
        "c_out": c,
    }
    model = spread_weights(keras.Model(inputs, outputs))
    path = export_onnx(model, tmp_path / "a.onnx")
    further = {"Conv", "Transpose", "Reshape", "Min", "Max"}
    run = open_unity_file(path, [(2, 7, 6), (3,)], 2, [3, 2], 8, further)

    rng = np.random.default_rng(0)
    given = {name: rng.normal(size=(20, *shape)) for name, shape in shapes.items()}
    given["action_mask"] = given["action_mask"] > -0.5
    memory = np.concatenate([given["h_in"], given["c_in"]], 1)[:, None]
    out = run(given["obs_0"].transpose(0, 3, 1, 2), given["obs_1"], given["action_mask"], memory)
    own = model({name: value.astype("float32") for name, value in given.items()})
    assert_close(out["deterministic_continuous_actions"], own["move"]["sample"], 1e-5)
    assert_close(out["deterministic_discrete_actions"], own["pick"]["sample"], 0)
    assert_close(out["recurrent_out"][:, 0], np.concatenate([own["h_out"], own["c_out"]], 1), 1e-5)


def test_named_sensors_keep_the_order_in_which_they_were_written(tmp_path):
    inputs = {name: keras.Input((1,), name=name) for name in ("velocity", "position")}
    head = tpd.GaussianHead(1, condition_sigma=False, project=False)
    model = keras.Model(inputs, head(inputs["velocity"] - inputs["position"]))
    run = open_unity_file(export_onnx(model, tmp_path / "a.onnx"), [(1,), (1,)], 1)
    assert_close(run(np.array([[5]]), np.array([[2]]))["deterministic_continuous_actions"], [[3]])


def with_seed_input(x):
    seed = keras.Input((), dtype="int64", name="seed")
    return keras.Model([x, seed], tpd.GaussianHead(1)(x, seed=seed))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: keras.Model(x, tpd.BetaHead(2)(x)), "Received the BetaHead"),
        (lambda x: keras.Model(x, [tpd.GaussianHead(1)(x) for _ in "ab"]), "a second GaussianHead"),
        (lambda x: keras.Model(x, tpd.MultiCategoricalHead([2])(x, x > 0)), "the game supplies"),
        (lambda x: keras.Model(x, tpd.GaussianHead(1)(x[:, None])), "one step at a time"),
        (lambda x: keras.Model(x, tpd.GaussianHead(1)(keras.ops.erfinv(x))), "opset 9"),
        (with_seed_input, r"also takes \['seed'\]"),
    ],
)
def test_what_unity_could_not_run_is_refused(tmp_path, make, message):
    with pytest.raises(ValueError, match=message):
        export_onnx(make(keras.Input((2,))), tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())


def test_an_image_of_bytes_is_refused_because_unity_gives_fractions(tmp_path):
    image = keras.Input((5, 5, 1), dtype="uint8")
    features = keras.layers.Flatten()(keras.layers.Rescaling(1 / 255)(image))
    with pytest.raises(ValueError, match=r"from 0 to 1, but .* is uint8"):
        export_onnx(keras.Model(image, tpd.GaussianHead(1)(features)), tmp_path / "a.onnx")


def test_the_path_must_be_an_onnx_file(tmp_path):
    with pytest.raises(ValueError, match=r"ends in \.onnx"):
        export_onnx(loaded("discrete_ppo"), tmp_path)


def test_a_broken_model_does_not_replace_unitys_file(tmp_path):
    head = tpd.GaussianHead(2)
    model = keras.Sequential([keras.Input((3,)), head])
    head.kernel.assign(head.kernel * np.nan)
    (path := tmp_path / "a.onnx").write_bytes(b"earlier")
    with pytest.raises(ValueError, match="is broken"):
        export_onnx(model, path)
    assert path.read_bytes() == b"earlier"
