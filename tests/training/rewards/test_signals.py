"""The reward signals inside real runs. Expected rewards are NumPy's, from the stored weights."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import tf_policy_dists as tpd
from tests.training.demonstrations.writers import write_minari
from tests.training.toy_tasks import (
    Aim,
    Corridor,
    Guess,
    Hybrid,
    Recall,
    Senses,
    config,
    file_contents,
    logged,
    saved,
)
from tf_policy_dists.training.data.collector import blank_trajectory
from tf_policy_dists.training.gradients.gradient_loop import GradientLoop
from tf_policy_dists.training.rewards.reward_signal import ExtrinsicReward
from tf_policy_dists.training.rewards.table import REWARD_SIGNALS

pytestmark = pytest.mark.slow

# No other layer has this width, so it gives a signal's network away.
WIDTH = 23
SMALL = {"gamma": 0.5, "network_settings": {"hidden_units": WIDTH, "num_layers": 1}}
TAGS = {
    *(f"Policy/{name} Reward" for name in ("Extrinsic", "Curiosity", "Gail", "Rnd")),
    *(f"Losses/{name} Loss" for name in ("Curiosity Forward", "Curiosity Inverse", "RND", "GAIL")),
    *(f"Policy/GAIL {name}" for name in ("Policy Estimate", "Expert Estimate", "Grad Mag Loss")),
    "Policy/GAIL Beta",
    "Losses/GAIL KL Loss",
}


class Keep(tpd.Callback):
    def on_start(self, run):
        self.run = run
        self.first = {name: x.numpy() for name, x in run.variables.items()}


def every_signal(demo_path, **changes):
    gail = {"demo_path": demo_path, "use_actions": True, "use_vail": True}
    blocks = {"extrinsic": {}, "curiosity": SMALL, "rnd": SMALL, "gail": SMALL | gail}
    return {key: block | changes.get(key, {}) for key, block in blocks.items()}


def aiming(env):
    return np.float32([12 + env.sign])


def swish(x):
    return x * expit(x)


@pytest.fixture(scope="module", params=["ppo", "sac"])
def finished(request, tmp_path_factory):
    """A short run with every signal: its folder, its settings, and the callback that watched it."""
    folder, watcher = tmp_path_factory.mktemp("run"), Keep()
    signals = every_signal(write_minari(folder, Aim(), aiming), curiosity={"strength": 0.01})
    hyper = {"reward_signal_steps_per_update": 16} if request.param == "sac" else {}
    settings = config(request.param, hyper=hyper, reward_signals=signals, max_steps=384)
    settings["default_settings"] |= {"jit_compile": False, "summary_freq": 384}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        tpd.train(Aim, settings, callbacks=[watcher], progress=False, export_dir=folder / "export")
    return folder, settings, watcher


def test_each_signal_has_its_summaries_and_learns_at_its_pace(finished):
    folder, settings, watcher = finished
    is_ppo = settings["default_settings"]["trainer_type"] == "ppo"
    value = "Value Estimate" if is_ppo else "Value"
    values = {f"Policy/{name} {value}" for name in ("Extrinsic", "Curiosity", "Gail", "Rnd")}
    assert logged(folder / "results/Aim/Aim").keys() >= TAGS | values
    _, arrays = saved(folder / "results/Aim")
    # PPO: 3 updates of 4 epochs of 2 minibatches. SAC: at steps 64, 80, ..., 384.
    counts = {int(arrays[f"optimizer/{key}/iteration"]) for key in ("curiosity", "gail", "rnd")}
    assert counts == {24 if is_ppo else 21}
    for name, first in watcher.first.items():
        if name.startswith("rewards/") and name.endswith("kernel"):
            assert np.array_equal(arrays[name], first) == name.startswith("rewards/rnd/target"), (
                name
            )


def test_rewards_follow_their_formulas(finished):
    folder, _, watcher = finished
    _, arrays = saved(folder / "results/Aim")

    def layer(name, *x):
        return np.hstack(x) @ arrays[f"rewards/{name}/kernel"] + arrays[f"rewards/{name}/bias"]

    before, after = np.float32([[1], [-1], [0.3]]), np.float32([[1], [2], [400]])
    action, ended = np.float32([[1], [0], [-0.5]]), np.array([True, False, True])
    steps = blank_trajectory(watcher.run.actor, 3)._replace(
        inputs={"observation": before},
        next_inputs={"observation": after},
        actions=12 + 2 * action,
        ends_episode=ended,
        terminated=(terminated := np.array([True, False, False])),
    )
    features = [swish(layer("curiosity/encoder/dense", x)) for x in (before, after)]
    hidden = swish(layer("curiosity/forward/dense", features[0], action))
    surprise = np.square(layer("curiosity/forward/dense_1", hidden) - features[1]).sum(1) / 2
    assert surprise[2] > 100
    hidden = swish(layer("gail/encoder/dense", before, action, ended[:, None]))
    code = layer("gail/bottleneck/dense", hidden)
    logit = layer("gail/logit/dense", code)[:, 0]
    ending = logit / 2 + 30 * arrays["rewards/gail/ending/layer/offset"]
    step, absorbing = (-np.log(2 * (1 - expit(np.float64(x)))) for x in (logit, ending))
    imitation = step + terminated * absorbing * sum(0.5**later for later in range(1, 60))
    error = swish(layer("rnd/predictor/dense", before)) - swish(layer("rnd/target/dense", before))
    expected = [np.minimum(surprise, 100), imitation, np.square(error).sum(1)]
    found = [signal.rewards(steps) for signal in watcher.run.algorithm.setup.reward_signals[1:]]
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_an_export_holds_the_policy_alone(finished):
    folder, _, watcher = finished
    assert any(WIDTH in variable.shape for variable in watcher.run.variables.values())
    (export,) = (folder / "export").rglob("saved_model.pb")
    shapes = [shape for _, shape in tf.train.list_variables(export.parent / "variables/variables")]
    graph = SavedModel.FromString(export.read_bytes()).meta_graphs[0].graph_def
    nodes = [*graph.node, *(node for x in graph.library.function for node in x.node_def)]
    shapes += [[x.size for x in node.attr["value"].tensor.tensor_shape.dim] for node in nodes]
    assert [1, 16] in shapes  # The policy's own hidden layer.
    assert not [shape for shape in shapes if {WIDTH, 128, 256} & set(shape)]


def test_a_resumed_run_keeps_its_signals_and_refuses_others(finished, train, monkeypatch):
    folder, settings, _ = finished
    monkeypatch.chdir(folder)
    _, arrays = saved("results/Aim")
    train(Aim, settings, resume=True, callbacks=[watcher := Keep()])
    for name, value in watcher.first.items():
        np.testing.assert_array_equal(value, arrays[name])

    behavior, files = settings["default_settings"], file_contents()
    tanh = {"network_settings": SMALL["network_settings"] | {"activation": "tanh"}}
    for signals, message in [
        ({"rnd": False}, "reward_signals is"),
        (every_signal(Path("expert-v0"), rnd=tanh), "rnd.activation is 'swish' there"),
    ]:
        other = settings | {"default_settings": behavior | {"reward_signals": signals}}
        with pytest.raises(ValueError, match=message):
            train(Aim, other, resume=True)
    assert file_contents() == files

    other["default_settings"] |= {"reward_signals": None, "max_steps": 8}
    train(Aim, other, run_id="next", initialize_from="Aim", callbacks=[watcher])
    np.testing.assert_array_equal(
        watcher.first["policy/dense/kernel"], arrays["policy/dense/kernel"]
    )


@pytest.mark.parametrize(("trainer", "tag"), [("ppo", "Value Estimate"), ("sac", "Value")])
def test_each_signal_has_its_own_discount_strength_and_ending(train, monkeypatch, trainer, tag):
    class Endless(ExtrinsicReward):
        name, ignores_termination = "Rnd", REWARD_SIGNALS["rnd"].ignores_termination

    monkeypatch.setitem(REWARD_SIGNALS, "rnd", Endless)
    signals = {"extrinsic": {"gamma": 0.5}, "rnd": {"gamma": 0.25, "strength": 1.5}}
    settings = config(trainer, reward_signals=signals, max_steps=4096, summary_freq=512)
    train(lambda: Corridor(truncates=False), settings)
    events = logged("results/Corridor/Corridor")
    assert events[f"Policy/Extrinsic {tag}"][4096] == pytest.approx((1.5 + 1) / 2, abs=0.03)
    assert events[f"Policy/Rnd {tag}"][4096] == pytest.approx(1.5 / (1 - 0.25), abs=0.03)


@pytest.mark.parametrize("trainer", ["ppo", "sac"])
def test_gail_alone_teaches_what_the_expert_does_and_not_what_the_task_pays(train, trainer):
    demos = write_minari(".", Guess(), lambda env: (1 - env.sign) // 2)
    gail = SMALL | {"demo_path": demos, "use_actions": True, "learning_rate": 0.01}
    result = train(Guess, config(trainer, reward_signals={"gail": gail}, summary_freq=1000))
    assert np.mean(result.returns) < -0.7
    assert "Policy/Extrinsic Reward" not in logged("results/Guess/Guess")


class Cornered(Recall):
    """No action is allowed in an episode's last observation."""

    def action_masks(self):
        return [False] * 3 if self.time == 3 else super().action_masks()


@pytest.mark.parametrize(
    ("task", "expert", "trainer", "network"),
    [
        (Senses, lambda env: env.bits, "ppo", {}),
        (Hybrid, lambda env: {"turn": aiming(env), "gears": np.array([0, 1])}, "sac", {}),
        (Cornered, lambda env: 2 * (env.time < 2), "sac", {}),
        (Cornered, lambda env: 2 * (env.time < 2), "ppo", {"memory": {"memory_size": 8}}),
    ],
)
def test_signals_read_images_indices_and_nested_actions_beside_masks_and_memory(
    train, task, expert, trainer, network
):
    normalized = {"network_settings": SMALL["network_settings"] | {"normalize": True}}
    demos = write_minari(".", task(), expert)
    signals = every_signal(demos, curiosity=normalized, gail=normalized, rnd=normalized)
    settings = config(trainer, network, reward_signals=signals, max_steps=256, jit_compile=False)
    train(task, settings)
    events = logged(f"results/{task.__name__}/{task.__name__}")
    assert all(np.isfinite(list(events[tag].values())).all() for tag in TAGS)
    _, arrays = saved(f"results/{task.__name__}")
    counts = {
        name.split("/")[1]: int(x) for name, x in arrays.items() if "normalizer/count" in name
    }
    assert counts["gail"] == (60 if task is Cornered else 20)
    assert min(counts["rnd"], counts["curiosity"]) >= 128


def test_a_signal_learns_from_all_steps_alike_when_padding_fills_the_buffer(train, monkeypatch):
    visited = []

    def spy(self, steps, schedule, rate, random, coefficients=(), used=None):
        if not coefficients:  # PPO's own loop has some.
            visited.append(steps["observation"][schedule])
        return {}

    monkeypatch.setattr(GradientLoop, "__call__", spy)
    network = {"memory": {"sequence_length": 64, "memory_size": 2}}
    signals = {"extrinsic": {}, "rnd": SMALL}
    settings = config(network=network, reward_signals=signals, max_steps=6, jit_compile=False)
    train(Recall, settings, num_envs=1)
    # Two padded episodes fill the buffer of 128, and one step in three shows a sign.
    assert np.mean(visited[0] != 0) == pytest.approx(1 / 3, abs=2 / 128)
