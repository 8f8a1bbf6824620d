"""`tf-policy-dists export` on a run that trained in Unity."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import tf_policy_dists as tpd
from tests.mlagents.toy_env import ScriptedEnv, behavior_spec, decisions, endings
from tests.training.toy_tasks import config, export_run


def script():
    while True:
        yield {"A": (decisions([0], [[[1.0, 2.0]]]), endings([], [np.zeros((0, 2))]))}


@pytest.mark.slow
def test_a_checkpoint_of_a_unity_run_exports_the_file_that_unity_loads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scene = ScriptedEnv({"A": behavior_spec([(2,)], continuous=3)}, script)
    settings = config(max_steps=4, jit_compile=False)
    model = tpd.train(scene, settings, run_id="a", export_dir=None, progress=False)["A"].model
    observations = np.array([[30, -20], [-5, 10]], np.float32)
    expected = tpd.PolicyModel(model).act(observations, deterministic=True)

    export_run("results/a/A/checkpoints/1", "A.onnx")
    export_run("results/a", "exports")
    for path in ("A.onnx", "exports/1/unity.onnx"):
        names = ["version_number", "deterministic_continuous_actions"]
        version, actions = onnxruntime.InferenceSession(path).run(names, {"obs_0": observations})
        assert version == [3]
        np.testing.assert_allclose(actions, expected, atol=1e-6)

    general = tpd.load_policy(export_run("results/a", Path("general.onnx"), "--no-unity"))
    np.testing.assert_allclose(general.act(observations, deterministic=True), expected, atol=1e-6)
