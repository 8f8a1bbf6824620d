import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.training.toy_tasks import (
    STORED_RUNS,
    Aim,
    Guess,
    MaskedGuess,
    config,
    export_run,
    file_contents,
    saved,
    sequential,
)
from tf_policy_dists.training.checkpoints.files import Checkpoint
from tf_policy_dists.training.networks.variable_names import name_variables
from tf_policy_dists.training.settings.file import load_settings

pytestmark = pytest.mark.slow
TASKS = [("ppo", MaskedGuess), ("sac", Aim)]


def resume_without_an_update(train, stored, run_id, task):
    """The arrays of a stored run, before and after one more step of its eight copies."""
    shutil.copytree(STORED_RUNS / stored, "results")
    header, state = saved(f"results/{run_id}")
    result = train(task, run_id=run_id, resume=True, max_steps=header["steps"] + 8)
    assert result.steps == header["steps"] + 8
    assert result.returns[:-8] == header["returns"][8:]
    new_header, new_state = saved(f"results/{run_id}")
    version = 1 if header.get("channels_last", True) else 2
    assert new_header["design"] == {"version": version, "for_unity": False}
    return state, {k: x[:-8] if k.startswith("replay/") else x for k, x in new_state.items()}


@pytest.mark.parametrize(("run_id", "task"), TASKS)
def test_a_run_of_format_1_resumes_with_all_its_state(train, run_id, task):
    old, new = resume_without_an_update(train, "runs_v1", run_id, task)
    records = old.pop("replay", None)
    if run_id == "sac":  # Its optimizer held the critics' slots before the others.
        later = ("optimizer/policy/", "optimizer/entropy/")
        new = dict(sorted(new.items(), key=lambda entry: entry[0].startswith(later)))
    for group in {name.partition("/")[0] for name in old}:
        in_order = [
            [x for k, x in state.items() if k.startswith(f"{group}/")] for state in (old, new)
        ]
        np.testing.assert_equal(*in_order)
    assert new["optimizer/iteration"] == old["optimizer/0"] > 0
    # The stored policy shows, independently of positions, which array is which layer's.
    stored = Checkpoint(next(Path("results", run_id).glob("*/checkpoints/1"))).load_policy()
    for name, variable in name_variables("policy", stored.weights).items():
        np.testing.assert_array_equal(new[name], variable)
    if records is not None:
        signs, actions = new["replay/inputs/observation"][:, 0], new["replay/actions"][:, 0]
        assert len(signs) == len(records)
        np.testing.assert_allclose(new["replay/rewards"], 1 - abs(actions - 12 - signs), atol=1e-5)
        np.testing.assert_array_equal(new["replay/next_inputs/observation"][:, 0], signs)
        assert new["replay/terminated"].all()


@pytest.mark.parametrize(("run_id", "task"), TASKS)
def test_a_run_of_format_2_resumes_with_all_its_state(train, run_id, task):
    old, new = resume_without_an_update(train, "runs_v2", run_id, task)
    np.testing.assert_equal(new, old)
    assert old["optimizer/policy/dense/kernel/momentum"].any()


@pytest.mark.parametrize("stored", ["runs_v1", "runs_v2"])
def test_a_stored_run_exports(tmp_path, stored):
    path = export_run(STORED_RUNS / stored / "ppo", tmp_path / "export")
    actions = tpd.load_policy(path).act(np.ones((50, 1)), [0, 1, 0, 1, 1])
    assert set(actions[:, 0]) == {1}


def test_names_of_variables_ignore_how_many_layers_the_process_has_made():
    for _ in range(2):
        layers = [keras.layers.Dense(2), keras.layers.Dense(2, name="top"), keras.layers.Dense(2)]
        names = list(name_variables("policy", sequential(1, *layers).trainable_weights))[::2]
        assert names == ["policy/dense/kernel", "policy/top/kernel", "policy/dense_1/kernel"]


def test_a_checkpoint_that_is_damaged_or_newer_is_refused(tmp_path):
    path = shutil.copytree(STORED_RUNS / "runs_v1/ppo/MaskedGuess/checkpoints/1", tmp_path / "1")
    (path / "state.npz").write_bytes(b"PK\x03\x04")
    with pytest.raises(ValueError, match="is damaged"):
        Checkpoint(path).arrays({})
    for header in ("[]", "{}", '{"format_version": "3"}', '{"format_version": 3}'):
        (path / "checkpoint.json").write_text(header)
        with pytest.raises(ValueError, match="is damaged"):
            Checkpoint(path)
    (path / "checkpoint.json").write_text('{"format_version": 4}')
    with pytest.raises(ValueError, match="format version 4"):
        Checkpoint(path)


@pytest.mark.parametrize(
    ("stored", "change", "message"),
    [
        ("runs_v1", {"activation": "relu"}, "Dense.activation is 'silu' there and 'relu' here"),
        ("runs_v1", {"head": {"family": "beta"}}, "is 'GaussianHead' there and 'BetaHead' here"),
        ("runs_v1", {"head": {"log_sigma_max": 0}}, "GaussianHead.log_sigma_max is 2.0 there"),
        ("runs_v2", {"activation": "relu"}, "network_settings.activation is 'swish' there"),
        ("runs_v2", {"hidden_units": 5}, "network_settings.hidden_units is 4 there and 5 here"),
    ],
)
def test_a_changed_network_is_refused_by_name_and_nothing_changes(train, stored, change, message):
    shutil.copytree(STORED_RUNS / stored, "results")
    before = file_contents()
    settings = config("sac", network={"hidden_units": 4, "normalize": True, **change})
    with pytest.raises(ValueError, match=message):
        train(Aim, settings, run_id="sac", resume=True)
    assert file_contents() == before


def test_resuming_with_a_file_that_has_no_seed_keeps_the_runs_seed(train):
    shutil.copytree(STORED_RUNS / "runs_v1", "results")
    settings = config("sac", network={"hidden_units": 4, "normalize": True}, jit_compile=False)
    train(Aim, settings | {"env_settings": {}}, run_id="sac", resume=True, max_steps=128)
    assert load_settings("results/sac/configuration.yaml").env_settings.seed == 0


@pytest.mark.parametrize("by_path", [False, True])
def test_a_new_run_starts_from_anothers_networks_with_a_new_optimizer(train, by_path):
    shutil.copytree(STORED_RUNS / "runs_v2", "results")
    keys = {"init_path": "results/sac/Aim/checkpoints/1"} if by_path else {}
    network = {"hidden_units": 4, "normalize": True}
    settings = config("sac", network=network, max_steps=8, jit_compile=False, **keys)
    options = {"initialize_from": None if by_path else "sac"}
    assert train(Aim, settings, run_id="next", **options).steps == 8
    old, new = saved("results/sac")[1], saved("results/next")[1]
    for name, value in new.items():
        if not name.startswith(("optimizer/", "replay/")):
            np.testing.assert_array_equal(value, old[name])
    assert len(new["replay/rewards"]) == 8
    assert new["optimizer/iteration"] == 0
    with pytest.raises(ValueError, match="`force` would delete"):
        train(Aim, settings, run_id="sac", force=True, **options)


@pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
def test_a_model_that_was_compiled_with_a_lambda_loss_exports_from_its_checkpoint(train):
    x = keras.Input((1,))
    model = keras.Model(x, tpd.MultiCategoricalHead([2])(x))
    model.compile("adam", loss={"params": lambda _, params: params**2})
    # The normaliser makes it an inner model, which Keras compiles on loading in any case.
    settings = config(network={"normalize": True}, max_steps=8, jit_compile=False)
    model = train(Guess, settings, model=model).model
    loaded = keras.saving.load_model(export_run(Path("results/Guess"), Path("policy.keras")))
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())


KILLED_RUN = """
import os, signal
import numpy as np
import tf_policy_dists as tpd
from tests.training.toy_tasks import Guess, config

save = np.savez

def die_in_the_third_checkpoint(path, **arrays):
    save(path, **arrays)
    if len(list(path.parent.parent.glob("[0-9]*"))) == 2:
        os.kill(os.getpid(), signal.SIGKILL)

np.savez = die_in_the_third_checkpoint
settings = config(jit_compile=False, checkpoint_interval=256, summary_freq=64, max_steps=1024)
tpd.train(Guess, settings, progress=False, export_dir=None)
"""


def test_a_run_that_is_killed_while_saving_resumes_from_its_last_whole_checkpoint(train):
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    killed = subprocess.run([sys.executable, "-c", KILLED_RUN], env=variables, check=False)
    assert killed.returncode == -signal.SIGKILL
    folder = Path("results/Guess/Guess")
    assert json.loads((folder / "checkpoints/2/checkpoint.json").read_text())["steps"] == 512
    assert len(list(folder.glob("checkpoints/.*"))) == 1

    assert train(Guess, resume=True).steps == 1024
    # Eight updates, each of four epochs of two minibatches.
    assert saved("results/Guess")[1]["optimizer/iteration"] == 8 * 4 * 2
    assert sorted(path.name for path in folder.glob("checkpoints/*")) == ["1", "2", "3", "4"]
    steps = [line.partition(",")[0] for line in (folder / "progress.csv").read_text().splitlines()]
    assert steps == ["step", *map(str, range(64, 1025, 64))]
