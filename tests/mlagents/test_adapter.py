"""What the trainer sees of a `BaseEnv`, and what it sends back."""

import importlib.util
import itertools

import keras
import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.checks import assert_close
from tests.mlagents.toy_env import ScriptedEnv, as_trainer_sees, behavior_spec, decisions, endings
from tests.mlagents.unity_file import open_unity_file


def adapted(spec, *steps):
    return as_trainer_sees(ScriptedEnv({"A": spec}, lambda: ({"A": step} for step in steps)))


UNAVAILABLE = np.array([[True, False, False, False, True], [False, False, True, False, False]])


@pytest.mark.parametrize(
    "mask", [np.split(UNAVAILABLE, [3], 1), [UNAVAILABLE], UNAVAILABLE, [UNAVAILABLE.astype(float)]]
)
def test_true_in_a_mask_means_unavailable(mask):
    env = adapted(
        behavior_spec(branches=(3, 2)), (decisions([4, 2], [[[0], [0]]], mask=mask), None)
    )
    allowed = env.reset(0)["A"].deciding.action_mask
    assert allowed.tolist() == [[0, 1, 1, 1, 0], [1, 1, 0, 1, 1]]


def test_sensors_endings_and_rewards_are_passed_on():
    image = np.arange(24).reshape(1, 2, 3, 4)
    env = adapted(
        behavior_spec([(2, 3, 4), (1,)], 1, (2,)),
        (
            decisions([7], [image, [[5]]], 1.0, group_reward=0.5),
            endings([7, 3], [np.zeros((2, 2, 3, 4)), [[8], [9]]], [2.0, 3.0], [True, False]),
        ),
        (None, None),
    )
    deciding, ended = env.reset(0)["A"]
    assert [part.shape for part in env.behaviors["A"].observation_space] == [(3, 4, 2), (1,)]
    assert deciding.observations[0][0, 1, 2].tolist() == image[0, :, 1, 2].tolist()
    assert env.is_unity
    assert (deciding.rewards.tolist(), deciding.group_rewards.tolist()) == ([1.0], [0.5])
    assert deciding.action_mask["discrete"].tolist() == [[True, True]]
    assert (ended.ids.tolist(), ended.rewards.tolist()) == ([7, 3], [2, 3])
    assert ended.truncated.tolist() == [True, False]
    assert env.step({"A": {"continuous": np.zeros((1, 1)), "discrete": np.ones((1, 1))}}) == {}


@pytest.mark.parametrize(
    ("spec", "step", "message"),
    [
        (behavior_spec(), decisions([0], [[[0]]]), "at least one sensor and one action"),
        (behavior_spec([(2,)], 1), decisions([0], [[[0]]]), r"declares, \[\(1, 2\)\]"),
        (
            behavior_spec(branches=(3, 3)),
            decisions([0, 1], [[[0], [0]]], mask=[UNAVAILABLE]),
            r"must join to \(2, 6\)",
        ),
    ],
)
def test_a_behaviour_that_breaks_its_spec_is_named(spec, step, message):
    with pytest.raises(ValueError, match=rf"\bA\b.*{message}"):
        adapted(spec, (step, None)).reset(0)


def test_teams_and_groups_are_reported():
    step = decisions([5, 6], [[[0], [0]]])
    step.group_id[:] = [2, 0]
    name = "Striker?team=1"
    scene = ScriptedEnv(
        {name: behavior_spec(continuous=1)}, lambda: (s for s in [{name: (step, None)}])
    )
    env = as_trainer_sees(scene)
    assert list(env.reset(0)[name].deciding.groups) == [2, 0]
    assert env.behaviors[name].team == 1


def test_a_missing_extra_is_announced_before_training(monkeypatch, notices):
    with monkeypatch.context() as patch:
        patch.setattr(importlib.util, "find_spec", lambda name: None)
        env = adapted(behavior_spec(continuous=1), (None, None))
    env.reset(0)
    assert 'pip install "onnx' in notices.text
    assert env.behaviors["A"].write_extras is None


def test_a_head_that_unity_lacks_gets_a_notice_and_does_not_fail_the_run(tmp_path, notices):
    env = adapted(behavior_spec(continuous=1), (None, None))
    env.reset(0)
    env.behaviors["A"].write_extras(
        keras.Sequential([keras.Input((1,)), tpd.BetaHead(1)]), tmp_path
    )
    assert "has no unity.onnx" in notices.text
    assert "BetaHead" in notices.text
    assert not list(tmp_path.iterdir())


SCOUT, LATE = "Scout?team=0", "Late?team=1"


def busy_scene():
    """Scouts join, leave, and decide at their own pace in changing order. `LATE` starts later.

    A scout has three decisions. Each pays its id, at its next appearance, if it was the one action
    allowed, so its return is 3 * id only if no row was mixed up.
    """
    rng, made, owed, new_ids = np.random.default_rng(0), {}, {}, itertools.count(1)

    def seen(ids):
        return [rng.random((len(ids), 2, 5, 6)), np.reshape(ids, (-1, 1))]

    for step in itertools.count():
        if len(made) < 4:
            made[next(new_ids)] = 0
        due = [int(i) for i in rng.permutation(list(made)) if step % (1 + i % 3) == 0]
        leaving, ids = [i for i in due if made[i] == 3], [i for i in due if made[i] < 3]
        allowed = rng.integers(3, size=(len(ids), 1))
        mask = [np.arange(3) != allowed]
        steps = {
            SCOUT: (
                decisions(ids, seen(ids), [owed.get(i, 0) for i in ids], mask),
                endings(leaving, seen(leaving), [owed[i] for i in leaving], step % 2 == 0),
            )
        }
        if step >= 9:
            # Its id is also a scout's, and ends and starts an episode at every step.
            steps[LATE] = decisions([1], [[[0, 1]]]), endings([1], [[[1, 0]]], -2.0)
        actions = yield steps
        for row, i in enumerate(ids):
            owed[i], made[i] = i * (actions[SCOUT].discrete[row, 0] == allowed[row, 0]), made[i] + 1
        for i in leaving:
            del made[i]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scene")
    specs = {SCOUT: behavior_spec([(2, 5, 6), (1,)], 2, (3,)), LATE: behavior_spec([(2,)], 1)}
    scout_network = {
        "hidden_units": 8,
        "normalize": True,
        "vis_encode_type": "match3",
        "memory": {"memory_size": 4, "sequence_length": 2},
    }
    settings = {
        "default_settings": {"jit_compile": False, "network_settings": {"num_layers": 1}},
        "behaviors": {
            "Scout": {
                "max_steps": 60,
                "hyperparameters": {"batch_size": 8, "buffer_size": 32, "num_epoch": 1},
                "network_settings": scout_network,
            },
            "Late": {"trainer_type": "sac", "max_steps": 20},
        },
    }
    env = ScriptedEnv(specs, busy_scene)
    folders = {"results_dir": folder / "results", "export_dir": folder / "exports"}
    return env, tpd.train(env, settings, seed=0, progress=False, **folders)


@pytest.mark.slow
def test_each_behaviour_has_its_own_settings_and_each_agent_its_own_rewards(trained):
    env, results = trained
    assert not env.is_closed
    assert results.keys() == {SCOUT, LATE}
    assert 20 <= results[LATE].steps < 60 <= results[SCOUT].steps
    assert set(results[LATE].returns) == {-2.0}
    assert sorted(results[SCOUT].returns)[:12] == [3.0 * i for i in range(1, 13)]


@pytest.mark.slow
def test_train_writes_each_policy_for_unity(trained):
    scout, late = trained[1][SCOUT], trained[1][LATE]
    rng = np.random.default_rng(1)
    further = {"Conv", "LeakyRelu", "Reshape", "Transpose"}
    path = scout.export_path / "unity.onnx"
    run = open_unity_file(path, [(2, 5, 6), (1,)], 2, [3], 4, further)
    image, vector, state = rng.random((9, 2, 5, 6)), rng.normal(9, 9, (9, 1)), rng.random((9, 4))
    mask = np.tile([1.0, 0.0, 1.0], [9, 1])
    out = run(image, vector, mask, state[:, None])
    own = scout.model(
        {
            "observation": (image.transpose(0, 2, 3, 1), vector),
            "action_mask": {"discrete": mask},
            "state": state,
        }
    )
    mu, logits = own["params"][:, :2].numpy(), own["params"][:, 4:].numpy()
    assert_close(out["deterministic_continuous_actions"], mu.clip(-3, 3) / 3, 1e-5)
    assert_close(out["deterministic_discrete_actions"][:, 0], 2 * logits[:, ::2].argmax(1), 0)
    assert_close(out["recurrent_out"][:, 0], own["next_state"], 1e-5)

    run = open_unity_file(late.export_path / "unity.onnx", [(2,)], 1)
    mu = late.model({"observation": state[:, :2]})["params"][:, :1]
    assert_close(run(state[:, :2])["deterministic_continuous_actions"], np.tanh(mu), 1e-5)
