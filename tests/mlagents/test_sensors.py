"""Unity's goal and variable-length sensors, from the environment to the ONNX file."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.checks import assert_close
from tests.mlagents.toy_env import ScriptedEnv, as_trainer_sees, behavior_spec, decisions, endings
from tests.mlagents.unity_file import open_unity_file
from tests.training.toy_tasks import saved
from tf_policy_dists.training.envs.environment import SensorType

SHAPES = [(3, 2), (2,), (1,), (2, 4)]
# What ML-Agents 1.1.0's own attention and hypernetwork add to a file.
FURTHER_OPERATORS = {
    *("Cast", "Less", "MatMul", "Pow", "ReduceMean", "ReduceSum", "Reshape", "Sqrt", "Squeeze"),
    *("Transpose", "Unsqueeze"),
}


def sensed(rng, count):
    sensors = [rng.normal(size=(count, *shape)).astype("float32") for shape in SHAPES]
    for buffer in sensors[::3]:
        buffer[rng.random(buffer.shape[:2]) < 0.4] = 0
    return sensors


def scene():
    def script():
        rng = np.random.default_rng(0)
        while True:
            yield {"A": (decisions([0], sensed(rng, 1)), endings([0], sensed(rng, 1), 1.0))}

    return ScriptedEnv({"A": behavior_spec(SHAPES, 2, goals=[1], buffers=[0, 3])}, script)


def test_the_adapter_reads_the_sensor_types():
    env = as_trainer_sees(scene())
    env.reset(0)
    entities = SensorType.VARIABLE_LENGTH
    assert env.behaviors["A"].sensor_types == {
        (0,): entities,
        (1,): SensorType.GOAL,
        (3,): entities,
    }


@pytest.mark.slow
def test_attention_and_the_hypernetwork_reach_unity(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network = {"hidden_units": 8, "normalize": True}
    settings = {"max_steps": 4, "jit_compile": False, "network_settings": network}
    model = tpd.train(scene(), {"default_settings": settings}, export_dir=None)["A"].model
    rng = np.random.default_rng(1)
    for weight in model.trainable_weights:
        weight.assign(rng.normal(scale=0.2, size=weight.shape))
    assert (8, 8 * 8) in [weight.shape for weight in model.weights]

    path = tpd.mlagents.export_onnx(model, "a.onnx")
    run = open_unity_file(path, SHAPES, 2, further_operators=FURTHER_OPERATORS)
    sensors = sensed(rng, 20)
    sensors[0][0] = sensors[3][0] = 0
    found = run(*sensors)["deterministic_continuous_actions"]
    assert_close(
        found, np.clip(model({"observation": tuple(sensors)})["params"][:, :2], -3, 3) / 3, 1e-5
    )
    reordered = run(sensors[0][:, ::-1], *sensors[1:])["deterministic_continuous_actions"]
    assert_close(reordered, found, 1e-5)
    assert np.ptp(found) > 0.01


@pytest.mark.slow
def test_a_pointer_at_a_buffer_sensor_reaches_unity(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shapes = [(2, 4), (1,), (3, 2)]

    def script():
        sensors = [np.ones((1, 2, 4)), [[1]], [[[0, 0], [1, 2], [0, 0]]]]
        while True:
            actions = yield {"A": (decisions([0], sensors), endings([0], sensors, 1.0))}
            assert actions["A"].discrete == [[1]]

    env = ScriptedEnv({"A": behavior_spec(shapes, branches=(3,), buffers=[0, 2])}, script)
    network = {"hidden_units": 8, "normalize": True, "points_at": 2}
    settings = {"max_steps": 8, "jit_compile": False, "network_settings": network}
    model = tpd.train(env, {"default_settings": settings}, export_dir=None)["A"].model
    rng = np.random.default_rng(1)
    for weight in model.trainable_weights:
        weight.assign(rng.normal(scale=0.2, size=weight.shape))

    path = tpd.mlagents.export_onnx(model, "a.onnx")
    run = open_unity_file(path, shapes, branches=[3], further_operators=FURTHER_OPERATORS)
    sensors = [rng.normal(size=(200, *shape)).astype("float32") for shape in shapes]
    is_present, mask = rng.random((2, 200, 3)) < 0.7
    sensors[2][~is_present] = 0
    scores = model({"observation": tuple(sensors), "action_mask": mask})["params"]
    allowed, out = is_present & mask, run(*sensors, mask)
    # With nothing allowed, Unity's file gives the first action.
    best = np.where(allowed, scores, -np.inf).argmax(1)
    assert out["deterministic_discrete_actions"][:, 0].tolist() == best.tolist()
    is_drawn_allowed = np.take_along_axis(allowed, out["discrete_actions"], 1)[:, 0]
    assert (is_drawn_allowed == allowed.any(1)).all()


@pytest.mark.slow
def test_a_run_from_before_these_layers_resumes_with_the_network_that_it_had(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(Path(__file__).with_name("stored_run"), "results/old")
    before = saved("results/old")[1]["policy/0"]
    for steps in (18, 20):  # The second time, from a checkpoint that this release wrote.
        result = tpd.train(scene(), run_id="old", resume=True, max_steps=steps, export_dir=None)
        assert result["A"].steps == steps
    kernels = [x for x in result["A"].model.get_weights() if x.ndim == 2]
    assert [x.shape for x in kernels] == [(6 + 2 + 1 + 8, 4), (4, 2)]
    np.testing.assert_array_equal(kernels[0], before)
