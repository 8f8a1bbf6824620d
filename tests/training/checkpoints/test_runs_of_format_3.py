"""Stored runs of checkpoint format 3 and design 4, each of which ended within a rollout."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from scipy import special

import tf_policy_dists as tpd
from tests.checks import assert_close
from tests.training.demonstrations.writers import write_minari
from tests.training.duels import Duel
from tests.training.networks.offers import Offers
from tests.training.networks.scenes import Stock, stock_model
from tests.training.rewards.test_gail import RIGHT, Hallway
from tests.training.toy_tasks import STORED_RUNS, Guess, export_run, saved
from tf_policy_dists import training
from tf_policy_dists.training.checkpoints.state import replay_arrays

pytestmark = pytest.mark.slow
RUNS = STORED_RUNS / "runs_v3"


class HoardingHyperparameters(training.Hyperparameters):
    price: float = 0.0


class Hoarding(training.Algorithm):
    """Keeps every rollout in a replay buffer, and adds up a price for each step."""

    is_on_policy = True

    def __init__(self, setup):
        super().__init__(setup)
        self.steps_per_update, self.replay_buffer = 16, training.ReplayBuffer(100)
        self.paid = self.add_variable("paid", 0.0)

    def update(self, trajectory, step, random):
        self.replay_buffer.add(trajectory)
        self.paid.assign_add(self.hyperparameters.price * trajectory.size)
        return {"Policy/Paid": self.paid.numpy()}


class Start(tpd.Callback):
    """Keeps what a run starts with, its log-probs of a `rollout`, and the steps of its updates."""

    def __init__(self, rollout):
        self.rollout, self.updates = rollout, []

    def on_start(self, run):
        self.algorithm, update = run.algorithm, run.algorithm.update
        self.arrays, self.self_play = run.saved_state()
        inputs, raw_actions = (
            under("replay/inputs/", self.rollout),
            self.rollout["replay/raw_actions"],
        )
        distribution = run.algorithm.run_policy(inputs).distribution
        self.log_probs = distribution.raw_log_prob(raw_actions).numpy()

        def noting(steps, *arguments):
            self.updates.append(replay_arrays(steps))
            return update(steps, *arguments)

        run.algorithm.update = noting


def under(prefix, arrays):
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def stored_steps(run_id):
    (file,) = Path("results", run_id).glob("*/checkpoints/*/replay.npz")
    with np.load(file) as archive:
        return dict(archive)


def resume_whole(train, env, run_id, prefix="", stale=0, **options):
    """Checks that a run takes up all of its checkpoint, and gives its rollout to the next update.

    The rollout's first `stale` actions were chosen before the last update, by other weights.
    """
    (header, arrays), rollout = saved(f"results/{run_id}"), under(prefix, stored_steps(run_id))
    assert (header["format_version"], header["design"]["version"]) == (3, 4)
    start, end = Start(rollout), header["steps"] + 32
    train(env, run_id=run_id, resume=True, max_steps=end, callbacks=[start], **options)
    np.testing.assert_equal(start.arrays, arrays)
    assert (start.self_play and start.self_play.model_dump()) == header["self_play"]

    # The writer's networks gave these log-probs, so today's must compute the same.
    log_probs = rollout["replay/log_probs"][stale:, 0]
    assert np.ptp(log_probs) > 0.01
    assert_close(start.log_probs[stale:], log_probs, 1e-5)
    size = len(rollout.pop("replay/agent_ids"))  # A resume renumbers the agents.
    np.testing.assert_equal({name: start.updates[0][name][:size] for name in rollout}, rollout)
    return start


def test_a_users_model_keeps_the_source_of_its_mask_raw(train):
    shutil.copytree(RUNS, "results")
    _, arrays = saved("results/stock")
    policy = tpd.load_policy(export_run("results/stock", Path("policy.onnx")))
    resume_whole(train, Stock, "stock", model=stock_model())

    mean, variance = (arrays[f"policy/running_normalizer/{x}"] for x in ("mean", "variance"))
    features = np.append((4 - mean) / np.sqrt(variance), [0, 1, 9])
    kernel, bias = (arrays[f"policy/multi_categorical_head/{x}"] for x in ("kernel", "bias"))
    expected = [0, *special.softmax((features @ kernel + bias)[1:])]
    assert_close(np.exp(policy.run({"day": [4], "stock": [0, 1, 9]})["log_probs"]), expected)


def test_gail_keeps_its_judge_of_endings(train):
    shutil.copytree(RUNS, "results")
    write_minari(".", Hallway(), lambda _: RIGHT, episodes=1)
    assert resume_whole(train, Hallway, "gail").arrays["rewards/gail/ending/layer/offset"] != 0


def test_poca_keeps_its_groups_steps_and_its_snapshots(train):
    shutil.copytree(RUNS, "results")
    start = resume_whole(train, Duel(), "poca", stale=2)
    assert len(start.self_play.snapshot_elos) == 2
    assert under("replay/group/", start.rollout)


def test_a_registered_algorithm_keeps_its_rollout_beside_its_replay_buffer(train):
    shutil.copytree(RUNS, "results")
    training.register_algorithm("hoarding", Hoarding, HoardingHyperparameters)
    steps = stored_steps("hoarding")
    algorithm = resume_whole(train, Guess, "hoarding", prefix="rollout/").algorithm
    # It was stored after 2 updates and 8 more steps, at a price of 0.5. Two updates have followed.
    assert algorithm.paid.numpy() == 0.5 * 64
    buffer = replay_arrays(algorithm.replay_buffer.oldest_first())
    for name in ("replay/inputs/observation", "replay/actions", "replay/rewards"):
        assert len(buffer[name]) == 64
        np.testing.assert_array_equal(buffer[name][:32], steps[name])
        np.testing.assert_array_equal(buffer[name][32:40], steps[f"rollout/{name}"])


def test_a_network_that_points_at_its_entities_keeps_its_probabilities(train):
    # Attention takes megabytes at any setting. This run's weights repeat, so that they compress.
    with tarfile.open(RUNS / "offers.tar.xz") as archive:
        archive.extractall("results", filter="data")
    steps = stored_steps("offers")
    policy = tpd.load_policy(export_run("results/offers", Path("policy.keras")))
    log_probs = policy.log_prob(under("replay/inputs/observation/", steps), steps["replay/actions"])
    assert_close(log_probs, steps["replay/log_probs"][:, 0], 1e-5)
    resume_whole(train, Offers, "offers")
