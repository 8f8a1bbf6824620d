import json
import sys

import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.training.demonstrations.writers import record, write_demo, write_minari
from tests.training.toy_tasks import Aim, Guess, MaskedGuess, Senses, config, sequential


def guessing(env):
    return (env.sign + 1) // 2


def test_a_minari_data_set_is_found_by_folder_or_id(tmp_path, monkeypatch):
    folder = write_minari(tmp_path, Guess(), guessing, episodes=5)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    for path in (folder, folder / "data", "expert-v0"):
        signs, actions = tpd.load_demonstrations(path)
        assert signs.shape == (5, 1)
        assert actions.tolist() == (signs[:, 0] > 0).tolist()
    with pytest.raises(FileNotFoundError, match="already on this machine"):
        tpd.load_demonstrations("absent-v0")


def test_a_minari_data_set_that_is_cut_short_is_refused_by_name(tmp_path):
    folder = write_minari(tmp_path, Guess(), guessing, episodes=3)
    for file in (folder / "data/main_data.hdf5", folder / "data/metadata.json"):
        whole = file.read_bytes()
        file.write_bytes(whole[: len(whole) // 2])
        with pytest.raises(ValueError, match="expert-v0 can't be read as a Minari data set"):
            tpd.load_demonstrations(folder)
        file.write_bytes(whole)


def test_minari_is_never_asked_to_build_the_environment_that_a_file_names(tmp_path, monkeypatch):
    file = write_minari(tmp_path, Guess(), guessing, episodes=1) / "data/metadata.json"
    metadata = json.loads(file.read_text())
    del metadata["action_space"]
    spec = {"id": "Mine-v0", "entry_point": "mine:Env", "additional_wrappers": []}
    file.write_text(json.dumps(metadata | {"env_spec": json.dumps(spec)}))
    monkeypatch.setattr("gymnasium.make", lambda *_: pytest.fail("built an environment"))
    with pytest.raises(ValueError, match="doesn't state both spaces"):
        tpd.load_demonstrations(file.parent)


def test_without_minari_the_error_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "metadata.json").write_text("{}")
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "minari\[hdf5\]'):
        tpd.load_demonstrations(tmp_path)


@pytest.mark.slow
def test_fit_takes_what_the_loader_gives_with_the_recorded_masks(tmp_path):
    folder = write_minari(tmp_path, MaskedGuess(), lambda env: np.array([guessing(env), 0]))
    sign, legal = keras.Input((1,), name="sign"), keras.Input((5,), name="legal")
    outputs = tpd.MultiCategoricalHead([3, 2])(sign, action_mask=legal)
    policy = tpd.PolicyModel(keras.Model({"sign": sign, "legal": legal}, outputs))
    inputs, actions = tpd.load_demonstrations(folder, policy)
    assert inputs["legal"].tolist() == [[1, 1, 0, 1, 1]] * 20
    policy.compile(keras.optimizers.Adam(0.1))
    assert policy.fit(inputs, actions, 2, epochs=5, verbose=0).history["accuracy"][-1] == 1


def test_actions_past_a_policys_bounds_are_clipped_with_a_notice(tmp_path, caplog):
    path = write_demo(tmp_path / "a.demo", [record([0], continuous=[x]) for x in (3, 0.5, 0)], 1)
    policy = sequential(1, tpd.GaussianHead(1, tanh_squash=True))
    assert tpd.load_demonstrations(path, policy)[1].tolist() == [[1], [0.5]]
    assert "1 of the 2 actions" in caplog.text
    with pytest.raises(ValueError, match=r"a\.demo don't fit `policy`"):
        tpd.load_demonstrations(path, sequential(2, tpd.GaussianHead(1)))


class Tiles(Guess):
    observation_space = spaces.Dict(
        sign=Guess.observation_space, view=spaces.Box(0, 255, (32, 32, 3), np.uint8)
    )

    def observe(self):
        return {
            "sign": super().observe(),
            "view": self.np_random.integers(11, size=(32, 32, 3), dtype=np.uint8),
        }


def test_the_user_is_told_of_frames_that_minari_stored_as_jpeg(tmp_path, caplog):
    tpd.load_demonstrations(write_minari(tmp_path, Guess(), guessing, 1))
    assert not caplog.text
    tpd.load_demonstrations(write_minari(tmp_path / "lossy", Tiles(), guessing, 1))
    assert "['observation/view']" in caplog.text
    assert "jpeg_encoding=False" in caplog.text


def test_frames_that_minari_stored_whole_get_no_notice(tmp_path, caplog):
    pytest.importorskip("minari", "0.6")
    folder = write_minari(tmp_path, Tiles(), guessing, 1, jpeg_encoding=False)
    observations, _ = tpd.load_demonstrations(folder)
    np.testing.assert_array_equal(observations["view"][0], Tiles().reset(seed=0)[0]["view"])
    assert not caplog.text


def test_observations_in_the_lost_units_of_a_wrapper_teach_no_policy(tmp_path):
    env = gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))
    folder = write_minari(tmp_path, env, lambda _: 0, episodes=1, env=env)
    with pytest.raises(ValueError, match="Record them without that wrapper"):
        tpd.load_demonstrations(folder, sequential(4, tpd.head_for_space(env.action_space)))


class Mission(Guess):
    """Laid out like MiniGrid's observation."""

    observation_space = spaces.Dict(
        direction=spaces.Discrete(4), image=spaces.Box(-1.0, 1.0, (2,)), mission=spaces.Text(9)
    )

    def observe(self):
        return {"direction": 3, "image": np.float32([self.sign, 0]), "mission": "guess"}


def test_a_policy_takes_the_parts_that_it_reads_from_demonstrations_with_text(tmp_path):
    folder = write_minari(tmp_path, Mission(), guessing, episodes=4)
    recorded, actions = tpd.load_demonstrations(folder)
    assert recorded["mission"].tolist() == ["guess"] * 4

    images, _ = tpd.load_demonstrations(
        folder, sequential(2, tpd.head_for_space(Guess.action_space))
    )
    assert (images[:, 0] > 0).tolist() == actions.tolist()

    inputs = {
        "direction": keras.Input((1,), name="direction"),
        "image": keras.Input((2,), name="image"),
    }
    features = keras.layers.Concatenate()(list(inputs.values()))
    policy = keras.Model(inputs, tpd.head_for_space(Guess.action_space)(features))
    found, _ = tpd.load_demonstrations(folder, policy)
    np.testing.assert_equal(found, {"direction": np.full((4, 1), 3), "image": images})


@pytest.mark.slow
def test_an_environment_behind_a_filter_clones_from_unfiltered_demonstrations(train, tmp_path):
    def make():
        return gymnasium.wrappers.FilterObservation(Mission(), ["image"])

    cloning = {
        "demo_path": write_minari(tmp_path, Mission(), lambda env: 1 - guessing(env)),
        "strength": 100,
    }
    hyper = {"learning_rate": 1e-3, "num_epoch": 1}
    settings = config(hyper=hyper, behavioral_cloning=cloning, max_steps=640, jit_compile=False)
    # The expert plays against the reward, so only cloning can have taught this.
    assert tpd.evaluate(train(make, settings).model, make, episodes=10).mean() == -1


class Rescaled(Aim):
    action_space = spaces.Box(10.0, 20.0, (1,))


class Bytes(Guess):
    observation_space = spaces.Box(0, 255, (1,), np.uint8)

    def observe(self):
        return np.zeros(1, np.uint8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recorded", "expert", "trained", "message"),
    [
        (Guess, guessing, Senses, r"`observation` as float32 \(1,\), but .*observation/camera"),
        (Guess, guessing, Bytes, r"as float32 \(1,\), but the environment has .* uint8"),
        (Guess, guessing, MaskedGuess, r"action space Discrete\(2\), but .*MultiDiscrete"),
        (Rescaled, lambda _: np.float32([12]), Aim, r"action space Box\(10.0, 20.0"),
    ],
)
def test_other_spaces_are_refused_before_anything_is_written(
    train, tmp_path, recorded, expert, trained, message
):
    demos = {"demo_path": write_minari(tmp_path, recorded(), expert, episodes=2)}
    for keys in ({"behavioral_cloning": demos}, {"reward_signals": {"gail": demos}}):
        with pytest.raises(ValueError, match=f"expert-v0 have .*{message}"):
            train(trained, config(**keys))
    assert not list(tmp_path.glob("results/*/*.yaml"))
