import gc
import shutil
import signal
import weakref
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import tf_policy_dists as tpd
from tests.training.toy_tasks import (
    BRIEF,
    SIGN,
    STORED_RUNS,
    Aim,
    Crowd,
    Guess,
    MaskedGuess,
    config,
    failing_at,
    file_contents,
    saved,
    sequential,
)
from tf_policy_dists.training.envs.environment import Agents, Behavior, Steps
from tf_policy_dists.training.run_record import RunRecord
from tf_policy_dists.training.runs.run_folder import RunFolder, folder_name


@pytest.mark.slow
def test_one_seed_gives_one_result_and_only_force_replaces_a_run(train):
    settings = config(max_steps=256)
    train(Aim, settings, seed=-1)
    first = saved("results/Aim")
    with pytest.raises(FileExistsError, match="--resume"):
        train(Aim, settings)
    with pytest.raises(ValueError, match="must end in a policy head"):
        train(
            Aim,
            settings,
            force=True,
            model=keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]),
        )
    np.testing.assert_equal(saved("results/Aim"), first)

    train(Aim, "results/Aim/configuration.yaml", force=True)
    np.testing.assert_equal(saved("results/Aim"), first)
    assert [path.name for path in Path("results/Aim/Aim/checkpoints").iterdir()] == ["1"]
    assert train(Aim, BRIEF, run_id="other", max_steps=8).returns != first[0]["returns"][:8]


@pytest.mark.slow
def test_one_seed_gives_one_result_for_sac_without_compiling(train):
    settings = config("sac", hyper={"steps_per_update": 1}, max_steps=128, jit_compile=False)
    for run_id in "ab":
        train(Aim, settings, run_id=run_id)
    np.testing.assert_equal(saved("results/a"), saved("results/b"))


@pytest.mark.slow
@pytest.mark.parametrize("trainer_type", ["ppo", "sac"])
def test_a_run_frees_the_graphs_and_weights_of_the_run_before(train, trainer_type):
    def graphs():
        return weakref.WeakSet(x for x in gc.get_objects() if isinstance(x, tf.Graph))

    settings = config(trainer_type, max_steps=128, jit_compile=False)
    train(Aim, settings, run_id="first")  # Later runs share a copy of its update, which stays.
    earlier = graphs()
    model = train(Aim, settings).model
    kernel, made = weakref.ref(model.weights[0].value), graphs() - earlier
    assert made
    del model
    train(Aim, BRIEF, run_id="next", max_steps=8)
    assert (kernel(), list(made)) == (None, [])


@pytest.mark.slow
def test_ctrl_c_saves_and_exports(train):
    def interrupt(*outcome):
        signal.raise_signal(signal.SIGINT)
        return outcome

    handler = signal.getsignal(signal.SIGINT)
    result = train(failing_at(20, interrupt), BRIEF, export_dir="saved_models")
    assert result.steps == saved("results/Failing")[0]["steps"] == 20
    assert tpd.load_policy("saved_models/Failing").act([1.0]) in (0, 1)
    assert signal.getsignal(signal.SIGINT) is handler


def terminate(*outcome):
    signal.raise_signal(signal.SIGTERM)
    return 1 / 0  # A signal to the process group ends the environment too.


@pytest.mark.parametrize(
    ("fail", "error", "message"),
    [
        (terminate, SystemExit, "143"),
        (lambda *_: 1 / 0, RuntimeError, "environment failed with ZeroDivisionError"),
        (lambda x, *rest: (x * np.nan, *rest), FloatingPointError, "non-finite 'observation'"),
    ],
)
@pytest.mark.slow
def test_a_failing_environment_stops_the_run_with_a_checkpoint(train, fail, error, message):
    with pytest.raises(error, match=message):
        train(failing_at(20, fail), BRIEF)
    assert saved("results/Failing")[0]["steps"] == 19


@pytest.mark.slow
@pytest.mark.parametrize("hyper", [{}, {"normalize_rewards": True}], ids=["loss", "statistics"])
def test_an_update_that_diverges_saves_the_last_good_weights(train, hyper):
    hyper = {"learning_rate_schedule": "constant", "epsilon_schedule": "constant", **hyper}
    settings = config(hyper=hyper, jit_compile=False, checkpoint_interval=128)
    with pytest.raises(FloatingPointError, match="step 256: an update diverged"):
        train(failing_at(200, lambda x, reward, *rest: (x, -1e21, *rest)), settings)
    header, state = saved("results/Failing")
    assert header["steps"] == 256
    with np.load("results/Failing/Failing/checkpoints/1/state.npz") as after_first_update:
        np.testing.assert_equal(state, dict(after_first_update))


@pytest.mark.slow
def test_sac_that_diverges_saves_finite_weights_without_the_steps_that_caused_it(train):
    hyper = {"steps_per_update": 1, "save_replay_buffer": True}
    settings = config("sac", hyper=hyper, jit_compile=False)
    with pytest.raises(FloatingPointError, match="an update diverged"):
        train(failing_at(170, lambda x, reward, *rest: (x, -1e21, *rest)), settings)
    state = saved("results/Failing")[1]
    assert state["optimizer/iteration"] == 100
    assert all(np.isfinite(x).all() and "replay" not in name for name, x in state.items())


class Unsavable(keras.layers.Identity):
    def __init__(self, table):
        super().__init__()


def masked():
    x, legal = keras.Input((1,)), keras.Input((2,))
    return keras.Model([x, legal], tpd.MultiCategoricalHead([2])(x, action_mask=legal))


class CallsPython(keras.layers.Identity):
    def call(self, x):
        return tf.ensure_shape(tf.numpy_function(np.tanh, [x], x.dtype), x.shape)


def unexportable():
    return sequential(1, CallsPython(), tpd.GaussianHead(1))


class Either(Guess):
    action_space = spaces.OneOf([spaces.Discrete(2), spaces.Discrete(3)])


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (Guess, lambda: {"run_id": "../elsewhere"}, "one folder"),
        (Guess, lambda: {"run_id": ".."}, "one folder"),
        (Guess, lambda: {"run_id": "run [2]"}, "square brackets"),
        (Guess, lambda: {"resume": True}, "no run to resume"),
        (Guess, lambda: {"resume": True, "force": True}, "Choose one"),
        (Guess, lambda: {"max_steps": -1}, "max_steps"),
        (Guess, lambda: {"export_dir": "models [old]"}, "TensorFlow would read"),
        (Guess, lambda: {"strategy": tf.distribute.get_strategy()}, "leave it out"),
        (lambda: SyncVectorEnv([Guess]), dict, "must return one gymnasium.Env"),
        (Guess, lambda: {"config": "ppo"}, "ppo does not exist. `config` must be a path"),
        (Guess, lambda: {"config": sequential(1)}, "of your own as `model=`"),
        (Aim, lambda: {"model": sequential(3, tpd.GaussianHead(1))}, "the environment gives"),
        (Aim, lambda: {"model": sequential(1, tpd.GaussianHead(2))}, "action space"),
        (Aim, lambda: {"model": "model.keras"}, "must be a Keras model"),
        (Aim, lambda: {"head": tpd.DeterministicHead(1)}, "needs a head with a density"),
        (
            Guess,
            lambda: {"head": tpd.EpsilonGreedyHead([2]), "config": config("sac", max_steps=8)},
            "SAC needs a head with a density",
        ),
        (
            Aim,
            lambda: {"model": sequential(1, Unsavable(np.ones(1)), tpd.GaussianHead(1))},
            "can't save `model`",
        ),
        (Aim, lambda: {"config": config(network={"head": {"colour": 1}})}, "colour"),
        (
            MaskedGuess,
            lambda: {"model": sequential(1, tpd.MultiCategoricalHead([3, 2]))},
            "action_mask",
        ),
        (Guess, lambda: {"model": masked()}, "the environment gives none"),
        (Guess, lambda: {"callbacks": [tpd.Callback]}, "instances of subclasses"),
        (Guess, lambda: {"initialize_from": "absent"}, "has no checkpoint"),
        (Guess, lambda: {"config": config(init_path="checkpoint.pt")}, r"\.pt files can't be read"),
        (Guess(), lambda: {"config": config(evaluation={})}, "Pass `eval_env`"),
        (Guess, lambda: {"eval_env": Aim}, "must have the spaces of `env`"),
        (Aim, lambda: {"model": unexportable(), "export_dir": "exports"}, "export_dir=None"),
        (Either, lambda: {"config": config("sac", jit_compile=False)}, "independent parts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.slow
def test_a_run_that_cannot_start_says_why_and_leaves_nothing(train, task, options, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        train(task, **{"config": BRIEF, **options()})
    assert not list(Path().iterdir())


def test_an_export_folder_that_cannot_be_made_is_refused_before_training(train):
    Path("taken").touch()
    with pytest.raises(OSError, match=r"Can't write to taken.models.Guess"):
        train(Guess, BRIEF, export_dir="taken/models")
    assert list(Path().iterdir()) == [Path("taken")]


def test_force_never_clears_a_folder_that_is_no_run(train):
    notes = Path("results/Guess/notes.txt")
    notes.parent.mkdir(parents=True)
    notes.touch()
    with pytest.raises(FileExistsError, match="aren't a run"):
        train(Guess, BRIEF, force=True)
    assert notes.exists()


@pytest.mark.parametrize("option", ["resume", "force"])
def test_a_run_of_ml_agents_is_left_alone(train, option):
    Path("results/Guess/run_logs").mkdir(parents=True)
    settings = Path("results/Guess/configuration.yaml")
    settings.write_text("behaviors: {Guess: {max_steps: 8}}")
    with pytest.raises(FileExistsError, match="a run of ML-Agents"):
        train(Guess, **{option: True})
    assert settings.read_text() == "behaviors: {Guess: {max_steps: 8}}"


def test_force_deletes_only_what_a_run_wrote(tmp_path):
    run = tmp_path / "run"
    kept = ["configuration.yaml", "run.json", "A/best.onnx"]
    written = ["A/checkpoints/1/state.npz", "A/events.out.tfevents.1", "A/progress.csv"]
    for name in (*kept, *written, "A/best/3/state.npz", "B/checkpoints/1"):
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).touch()
    RunFolder(tmp_path, "run").claim("", RunRecord(), resume=False, force=True)
    assert {path.relative_to(run).as_posix() for path in run.rglob("[!.]*")} == {"A", *kept}


class Twins(Crowd):
    """Two behaviours that decide at the first step."""

    def reset(self, seed):
        self.behaviors = dict.fromkeys("AB", Behavior(SIGN, spaces.Discrete(2)))
        return dict.fromkeys("AB", Steps(Agents([0], np.zeros((1, 1)), np.zeros(1))))


def test_force_keeps_the_run_if_a_second_behaviour_cannot_start(train):
    shutil.copytree(STORED_RUNS / "runs_v1", "results")
    before = file_contents()
    settings = {"behaviors": {"A": BRIEF["default_settings"], "misspelt": {}}}
    with pytest.raises(ValueError, match="no entry for the behaviour 'B'"):
        train(Twins(), settings, run_id="ppo", force=True)
    assert file_contents() == before


@pytest.mark.slow
def test_a_short_resumed_run_gets_a_notice_and_ends_beside_a_copy_of_its_folder(train, notices):
    shutil.copytree(STORED_RUNS / "runs_v1", "results")
    steps = saved("results/ppo")[0]["steps"] + 8
    shutil.copytree("results/ppo/MaskedGuess", "results/ppo/backup")
    result = train(MaskedGuess, run_id="ppo", resume=True, max_steps=steps)
    assert result.steps == steps
    assert "its 8 steps to go don't fill the buffer_size" in notices.text
    assert "raise max_steps" not in notices.text
    assert train(MaskedGuess, run_id="ppo", resume=True).steps == steps
    assert f"has had its {steps} steps. To train it further, raise max_steps" in notices.text


def test_a_run_has_one_writer_at_a_time(train):
    shutil.copytree(STORED_RUNS / "runs_v1", "results")
    before, writer = file_contents(), RunFolder("results", "ppo")
    writer.reserve(resume=True, force=False)
    for option in ("resume", "force"):
        with pytest.raises(FileExistsError, match="is being trained right now"):
            train(MaskedGuess, run_id="ppo", **{option: True})
    assert file_contents() == before
    writer.release()
    RunFolder("results", "ppo").reserve(resume=True, force=False)


def test_of_two_new_runs_with_one_id_the_second_is_refused(tmp_path):
    first, second = RunFolder(tmp_path, "run"), RunFolder(tmp_path, "run")
    for folder in (first, second):
        folder.reserve(resume=False, force=True)
    first.claim("first", RunRecord(), resume=False, force=True)
    with pytest.raises(FileExistsError, match="is being trained right now"):
        second.claim("second", RunRecord(), resume=False, force=True)
    assert (first.path / "configuration.yaml").read_text() == "first"


def test_any_behaviour_name_becomes_one_folder_of_its_own():
    names = ["ALE/Pong-v5", "..", "a?team=0", "a%3Fteam=0", "Läufer[2]"]
    expected = ["ALE%2FPong-v5", "%2E%2E", "a%3Fteam=0", "a%253Fteam=0", "Läufer%5B2%5D"]
    assert list(map(folder_name, names)) == expected
