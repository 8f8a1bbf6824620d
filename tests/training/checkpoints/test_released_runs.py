"""Runs on stock environments, each written by the code of the commit that its folder names."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.training.toy_tasks import STORED_RUNS, export_run, file_contents, saved

pytestmark = pytest.mark.slow
ENVIRONMENTS = {"ppo": "CartPole-v1", "sac": "Pendulum-v1", "self_play": "classic/tictactoe_v3"}
RUNS = [("f850e6a", "ppo"), ("f850e6a", "sac"), *(("e63466a", name) for name in ENVIRONMENTS)]


@pytest.mark.parametrize(("commit", "run_id"), RUNS)
def test_a_released_run_exports_and_learns_on_and_keeps_its_files(train, commit, run_id):
    run = Path(shutil.copytree(STORED_RUNS / f"runs_{commit}" / run_id, f"results/{run_id}"))
    before, (header, arrays) = file_contents(), saved(run)
    (stored, *_) = sorted(run.glob("*/*/*/policy.keras"))  # The best comes before the newest.
    exported = keras.saving.load_model(export_run(run, Path("policy.keras")))
    np.testing.assert_equal(exported.get_weights(), keras.saving.load_model(stored).get_weights())
    assert file_contents().items() >= before.items()

    class CheckStart(tpd.Callback):
        def on_start(self, run):
            (newest,) = Path("results").glob("*/*/checkpoints/1/policy.keras")
            weights = keras.saving.load_model(newest).get_weights()
            np.testing.assert_equal(run.model.get_weights(), weights)
            assert run.steps == header["steps"]

    steps = header["steps"] + 48
    train(
        ENVIRONMENTS[run_id], run_id=run_id, resume=True, max_steps=steps, callbacks=[CheckStart()]
    )
    new_header, new_arrays = saved(run)
    assert new_header["steps"] >= steps
    updates = arrays.get("optimizer/iteration", arrays.get("optimizer/0"))
    assert new_arrays["optimizer/iteration"] > updates > 0
    after = file_contents()
    assert all(after[path] == before[path] for path in before if "checkpoints" in path.parts)
    for path in filter(lambda path: path.name == "progress.csv", before):
        old, new = (files[path].splitlines()[1:] for files in (before, after))
        assert all(line.startswith(start) for start, line in zip(old, new[: len(old)], strict=True))
    if run_id == "sac":  # The buffer holds the stored steps too, with Pendulum's own rewards.
        cos, sin, speed = new_arrays["replay/inputs/observation"].T
        torque = new_arrays["replay/actions"][:, 0]
        costs = np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
        assert len(costs) == steps
        np.testing.assert_allclose(new_arrays["replay/rewards"], -costs, atol=1e-4)
