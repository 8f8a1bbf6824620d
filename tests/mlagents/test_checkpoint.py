import shutil

import numpy as np
import pytest
from scipy import special, stats

import tf_policy_dists as tpd
from tests.checks import assert_close, run_python
from tests.command_line import invoke
from tests.mlagents.old_checkpoints import FOLDER, expected, loaded, model_inputs, save, variables
from tf_policy_dists.mlagents import load_checkpoint

OBSERVATIONS = expected("continuous_ppo")["observations"]


def params_of(name):
    return np.concatenate([expected(name)["mu"], expected(name)["log_sigma"]], 1)


@pytest.mark.parametrize("name", ["continuous_ppo", "continuous_sac"])
def test_a_continuous_policy_matches_the_original(name):
    model, original = loaded(name), expected(name)
    params = model(model_inputs(name))["params"]
    np.testing.assert_allclose(params, params_of(name), atol=1e-5, rtol=0)
    raw = original["mu"] + np.exp(original["log_sigma"]) * original["noise"]
    draw = model.get_layer("head").distribution(params).score_raw(raw)
    np.testing.assert_allclose(draw.sample, original["action"], atol=1e-5, rtol=0)
    # The original's epsilons move its log-probs by this much.
    assert_close(draw.log_prob_terms, original["log_probs"], 5e-4)


def test_a_discrete_policy_matches_the_original():
    out, original = loaded("discrete_ppo")(model_inputs("discrete_ppo")), expected("discrete_ppo")
    allowed = original["action_masks"] > 0
    np.testing.assert_allclose(np.exp(out["log_probs"]), np.exp(original["log_probs"]), atol=1e-5)
    np.testing.assert_allclose(out["entropy"], original["entropy"], atol=1e-5, rtol=0)
    assert not out["sample_onehot"].numpy()[~allowed].any()


def test_the_free_sigma_of_later_releases_is_found(tmp_path):
    values = {k: v for k, v in variables("continuous_ppo").items() if "log_std" not in k}
    vector = np.float32([-0.5, 3.0])
    save(
        tmp_path / "model-1.ckpt",
        values | {"policy/log_std": vector, "policy/log_std/Adam": vector},
    )
    params = load_checkpoint(tmp_path)(OBSERVATIONS)["params"]
    assert_close(params[:, :2], expected("continuous_ppo")["mu"], 1e-5)
    assert_close(params[:, 2:], [[-0.5, 2.0]] * 8, 0)


def test_more_than_ten_layers_and_branches_keep_their_order(tmp_path):
    rng, branches = np.random.default_rng(0), list(range(2, 14))
    values = {"is_continuous_control": 0, "action_output_shape": sum(branches), "log_ent_coef": 0.0}
    x = observations = rng.normal(size=(3, 4)).astype(np.float32)
    for index in range(12):
        kernel, bias = rng.normal(0, 0.5, (4, 4)).astype(np.float32), np.float32([1, 0, -1, 2])
        scope = f"policy/main_graph_0/hidden_{index}"
        values |= {f"{scope}/kernel": kernel, f"{scope}/bias": bias}
        x = (x @ kernel + bias) * special.expit(x @ kernel + bias)
    kernels = [rng.normal(size=(4, size)).astype(np.float32) for size in branches]
    names = ["dense", *(f"dense_{index}" for index in range(1, 12))]
    values |= {f"policy/{name}/kernel": kernel for name, kernel in zip(names, kernels, strict=True)}
    save(tmp_path / "model-1.ckpt", values)
    model = load_checkpoint(tmp_path)
    assert list(model.get_layer("head").branches) == branches
    out = model([observations, np.ones((3, sum(branches)))])
    assert_close(out["params"], x @ np.concatenate(kernels, 1))


@pytest.mark.parametrize(
    ("added", "removed", "message"),
    [
        ({"policy/main_graph_0_encoder0/conv_1/kernel": 0.0}, None, "is visual"),
        ({"lstm_policy/rnn/basic_lstm_cell/kernel": 0.0, "memory_size": 8}, None, "is recurrent"),
        ({"policy/attention/kernel": 0.0}, None, "policy/attention/kernel"),
        ({}, "running_variance", "lacks the variable 'running_variance'"),
        ({}, "policy/", r"not a PPO or SAC checkpoint of ML-Agents 0\.15"),
        ({"policy/mu/kernel": np.zeros((5, 2), np.float32)}, None, "Can't load .*model-1.ckpt"),
    ],
)
def test_what_would_be_half_loaded_is_refused(tmp_path, added, removed, message):
    kept = {
        k: v for k, v in variables("continuous_ppo").items() if not k.startswith(removed or " ")
    }
    save(tmp_path / "model-1.ckpt", kept | added)
    with pytest.raises(ValueError, match=message):
        load_checkpoint(tmp_path)


@pytest.fixture
def folder(tmp_path):
    """The PPO checkpoint at step 60, beside a SAC one whose name sorts later."""
    path = shutil.copytree(FOLDER / "continuous_ppo", tmp_path / "my run [2]" / "Bäll")
    save(path / "model-9.ckpt", variables("continuous_sac"))
    return path


def is_ppo(model):
    return np.allclose(model(OBSERVATIONS)["params"], params_of("continuous_ppo"), atol=1e-5)


@pytest.mark.parametrize(
    "state",
    [
        'model_checkpoint_path: "/home/me/models/run/Ball/model-60.ckpt"\n',
        'model_checkpoint_path: "C:\\\\models\\\\run\\\\model-60.ckpt"\r\n',
        None,
    ],
)
def test_a_folder_from_another_machine_gives_its_newest_checkpoint(folder, state):
    (folder / "checkpoint").unlink()
    if state:
        (folder / "checkpoint").write_bytes(state.encode())
    assert is_ppo(load_checkpoint(folder))


@pytest.mark.parametrize("suffix", ["", ".index", ".data-00000-of-00001"])
def test_a_path_chooses_an_older_checkpoint(folder, suffix):
    assert not is_ppo(load_checkpoint(f"{folder}/model-9.ckpt{suffix}"))


def test_a_wrong_path_says_what_to_pass(folder):
    with pytest.raises(FileNotFoundError, match=r"one behaviour's folder: .*Bäll"):
        load_checkpoint(folder.parent)
    with pytest.raises(FileNotFoundError, match=r"\.nn, \.onnx"):
        load_checkpoint(folder / "Ball.nn")


@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
def test_a_file_cut_short_is_reported(folder, suffix):
    file = folder / f"model-60.ckpt.{suffix}"
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(ValueError, match="both there and whole"):
        load_checkpoint(folder)


def test_ppo_scores_the_raw_value_and_sends_a_third_of_it():
    head = loaded("continuous_ppo").get_layer("head")
    dist = head.distribution([[4.0, -1.5, 0.0, 1.0]])
    law = stats.norm([4.0, -1.5], [1.0, np.e])
    assert_close(dist.deterministic_sample(), [[1.0, -0.5]])
    assert_close(dist.entropy(), [law.entropy().sum()])
    assert_close(dist.raw_log_prob([[5.0, 0.0]]), [law.logpdf([5.0, 0.0]).sum()])
    assert_close(dist.log_prob([[1.0, 0.5]]), [law.logpdf([3.0, 1.5]).sum()])
    assert np.exp(dist.log_prob([[1.1, 0.5]])) == 0
    assert_close(dist.kl(head.distribution([[5.0, -1.5, 0.0, 1.0]])), [0.5])


@pytest.mark.slow
def test_a_saved_keras_file_opens_in_a_new_process():
    script = (
        "import sys, keras, numpy, tf_policy_dists\n"
        "print(*keras.saving.load_model(sys.argv[1])(numpy.array([sys.argv[2:]], float))"
        "['params'].numpy()[0])"
    )
    printed = run_python("-c", script, FOLDER / "continuous_ppo.keras", *OBSERVATIONS[0])
    assert_close(np.array(printed.split(), float), params_of("continuous_ppo")[0], 1e-5)


def test_the_command_writes_a_saved_model(tmp_path):
    arguments = ["convert-checkpoint", str(FOLDER / "continuous_ppo"), str(tmp_path)]
    result = invoke(*arguments)
    assert result.stdout.strip() == str(tmp_path / "1")
    action = tpd.load_policy(tmp_path).act(OBSERVATIONS[0], deterministic=True)
    assert_close(action, expected("continuous_ppo")["mu"][0].clip(-3, 3) / 3, 1e-5)


def test_the_command_reports_a_wrong_folder_without_a_traceback(tmp_path):
    result = invoke("convert-checkpoint", str(tmp_path), str(tmp_path / "out"))
    assert result.exit_code == 1
    assert "holds no TensorFlow checkpoint" in result.stderr
