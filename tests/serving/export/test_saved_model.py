import json
import shutil
from typing import ClassVar

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_policy_dists as tpd
from tests.serving import models
from tests.serving.c_api import Session


def test_each_export_is_a_new_version_and_the_newest_is_loaded(agent_export, tmp_path):
    assert agent_export("").name == "1"
    shutil.copytree(models.FORMAT_1 / "saved_model" / "1", tmp_path / "9")
    model = keras.Sequential([keras.Input((1,)), models.plain_head()])
    assert tpd.export_saved_model(model, str(tmp_path)) == tmp_path / "10"
    assert tpd.load_policy(tmp_path).description["action_space"]["type"] == "Box"
    assert tpd.load_policy(tmp_path / "9").description["action_space"]["type"] == "MultiDiscrete"


def test_the_description_matches_the_signatures(agent_export):
    description = json.loads((agent_export("") / "assets.extra/policy.json").read_text())
    assert description["format_version"] == 1
    assert description["libraries"]["tensorflow"] == tf.__version__
    assert description["libraries"]["keras"] == keras.__version__
    assert description["libraries"]["tf_policy_dists"] == tpd.__version__
    assert description["action_space"]["spaces"]["move"]["nvec"] == [3, 2]

    def described(entries):
        return {name: (entry["dtype"], entry["shape"]) for name, entry in entries.items()}

    def served(infos):
        return {
            name: (tf.as_dtype(info.dtype).name, tf.TensorShape(info.tensor_shape).as_list())
            for name, info in infos.items()
        }

    for name, signature in Session(agent_export("")).signatures.items():
        inputs = description["inputs"] | description["signatures"][name]
        assert described(inputs) == served(signature.inputs)
        assert described(description["outputs"]) == served(signature.outputs)


def test_any_dict_keys_reach_their_own_inputs_and_lookup_tables_are_kept(exports):
    version, keys = exports(models.lookup_model).path(), ("arm/x", "arm0", "Left hand", "速度")
    observation = dict(zip(keys, ([1], [2], [3], [4]), strict=True)) | {"_tile": 80}
    policy = tpd.load_policy(version)
    assert policy.act(observation, deterministic=True) == {"left arm": [3]}
    assert list(policy.description["signatures"]["evaluate"]) == ["given_action/left_arm"]
    assert policy.run(observation)["params"].tolist() == [1, 2, 3, 4, 0, 0, 1]
    names = ("arm/x", "arm0", "Left_hand", "u901fu5ea6")
    request = {name: np.float32([[value]]) for value, name in enumerate(names)}
    others = {"u005ftile": np.int64([70]), "state": np.float32([[0]])}
    reply = Session(version).run("deterministic", request | others)
    assert reply["params"].tolist() == [[0, 1, 2, 3, 0, 1, 0]]


class Watch(keras.Layer):
    """Notes whether the process runs functions eagerly, each time that it is called."""

    seen: ClassVar[list[bool]] = []

    def call(self, features):
        self.seen.append(tf.config.functions_run_eagerly())
        return features


def on_two_devices():
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        layers = [Watch(), keras.layers.Dense(2), tpd.GaussianHead(2, **models.LIVELY)]
        return keras.Sequential([keras.Input((3,)), *layers])


def test_a_model_trained_on_several_devices_is_served_on_one(exports):
    exported, observation = exports(on_two_devices), np.ones((1, 3), np.float32)
    reply = Session(exported.path()).run("deterministic", {"observation": observation})
    live = models.live_outputs(exported.model, observation, deterministic=True)
    models.assert_outputs_match(reply, live)


def test_an_export_never_makes_the_process_run_functions_eagerly(exports):
    exports(on_two_devices).path()
    assert set(Watch.seen) == {False}


def test_a_seed_gives_the_live_models_action_wherever_its_row_sits(exports):
    model, policy = exports(on_two_devices).model, exports(on_two_devices).load()
    observations = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    seeds = np.array([7, -1, 2**62 + 1, 0])
    live = models.live_outputs(model, observations, seed=seeds)["sample"]
    np.testing.assert_allclose(
        policy.act(observations[::-1], seed=seeds[::-1]), live[::-1], atol=1e-5
    )
    np.testing.assert_allclose(policy.act(observations[0], seed=7), live[0], atol=1e-5)
    with pytest.raises(ValueError, match="one integer for each of the 4 rows"):
        policy.act(observations, seed=7)


def validating():
    observation, mask = keras.Input((3,), name="observation"), keras.Input((2,), name="mask")
    head = tpd.MultiCategoricalHead([2], validate_args=True)
    return keras.Model([observation, mask], head(observation, action_mask=mask))


def test_a_failed_assertion_in_the_model_is_a_value_error(exports):
    with pytest.raises(ValueError, match="row 1, branch 0"):
        exports(validating).load().act(np.zeros((2, 3)), [[1, 0], [0, 0]])


def test_an_assertion_still_runs_whichever_output_is_fetched(exports):
    inputs = {
        "observation": np.float32([[0] * 3, [np.nan] * 3]),
        "mask": np.ones((2, 2), "float32"),
    }
    with pytest.raises(RuntimeError, match="row 1"):
        Session(exports(validating).path()).run("serving_default", inputs, ["params"])


def behind(layer, shape=(3,), **input_options):
    return keras.Sequential([keras.Input(shape, **input_options), layer, tpd.GaussianHead(1)])


def calling_python():
    def sine(x):
        return tf.ensure_shape(tf.numpy_function(np.sin, [x], x.dtype), x.shape)

    return behind(keras.layers.Lambda(sine, output_shape=(3,)))


def with_scalar_output():
    observation = keras.Input((3,))
    action = tpd.GaussianHead(1)(observation)
    return keras.Model(observation, action | {"loss": keras.ops.mean(action["entropy"])})


def with_own_noise():
    observation = keras.Input((3,))
    noisy = keras.layers.Dropout(0.5)

    class AlwaysTraining(keras.layers.Layer):
        def call(self, features):
            return noisy(features, training=True)

    return keras.Model(observation, tpd.GaussianHead(1)(AlwaysTraining()(observation)))


def with_clashing_names():
    inputs = [keras.Input((1,), name="a-b"), keras.Input((1,), name="A_b")]
    return keras.Model(inputs, tpd.GaussianHead(1)(inputs[0] + inputs[1]))


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (lambda: keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]), "policy head"),
        (lambda: tpd.GaussianHead(1), "must be a keras.Model"),
        (lambda: keras.Sequential([tpd.GaussianHead(1)]), "must be built"),
        (lambda: behind(keras.layers.Dense(1), name="seed"), "Rename that input"),
        (lambda: behind(keras.layers.Lambda(tf.abs), dtype="complex64"), "real numbers"),
        (lambda: behind(keras.layers.GRU(2, stateful=True), (1, 3), batch_size=1), "stateful=True"),
        (calling_python, "calls back into Python"),
        (with_scalar_output, "Output 'loss'"),
        (with_own_noise, "leave random draws to the heads"),
        (with_clashing_names, "'a-b' and 'A_b'"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_before_anything_is_written(
    tmp_path, make_model, message
):
    model = make_model()
    with pytest.raises((ValueError, TypeError), match=message):
        tpd.export_saved_model(model, tmp_path / "policy")
    assert not list(tmp_path.iterdir())


def test_a_path_that_cannot_hold_versions_is_refused(agent, agent_export, tmp_path):
    for path in (agent_export(""), agent_export("") / "saved_model.pb"):
        with pytest.raises(ValueError, match="folder that holds the versions"):
            tpd.export_saved_model(agent, path)
    with pytest.raises(ValueError, match="square brackets"):
        tpd.export_saved_model(agent, tmp_path / "run[1]")
