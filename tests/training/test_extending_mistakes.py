"""What a user's algorithm or reward signal may rely on, and the errors for its likely mistakes."""

import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.checks import ROOT
from tests.training.toy_tasks import Guess, saved
from tf_policy_dists import training

pytestmark = pytest.mark.slow


class Idle(training.Algorithm):
    """Scores its steps, and learns nothing."""

    is_on_policy, steps_per_update = True, 8

    def update(self, trajectory, step, random):
        return {"Reward": float(self.rewards_of(trajectory).sum())}


class IdleReplay(training.OffPolicyAlgorithm):
    def gradient_step(self, batch):
        return {"Reward": tf.reduce_sum(batch.rewards)}


class Zero(training.RewardSignal):
    def rewards(self, trajectory):
        return tf.zeros(trajectory.size)


class Unprepared(training.LearnedSignal):
    steps_of = score = loss = None


def variant(base, build=lambda self: None, **members):
    """A subclass of `base` with these `members`, whose constructor ends with `build`."""

    def init(self, *arguments):
        base.__init__(self, *arguments)
        build(self)

    return type("Mine", (base,), {"__init__": init, **members})


@pytest.fixture
def run(train):
    def run(algorithm=Idle, signal=Zero, signals=(), batch_size=8, max_steps=16, **options):
        training.register_algorithm("trial", algorithm, training.OffPolicyHyperparameters)
        training.register_reward_signal("trial", signal)
        behavior = {
            "trainer_type": "trial",
            "hyperparameters": {"batch_size": batch_size},
            "network_settings": {"hidden_units": 2, "num_layers": 1},
            "reward_signals": {name: {} for name in ("extrinsic", "trial", *signals)},
            "max_steps": max_steps,
            "jit_compile": False,
        }
        train(Guess, {"default_settings": behavior}, num_envs=1, **options)
        return saved("results/Guess")[1]

    return run


def later(call):
    return variant(Idle, update=lambda self, *_: call(self))


def stepping(step):
    return variant(IdleReplay, gradient_step=lambda _, batch: step(batch))


def optimizing(weights):
    return lambda self: self.build_optimizer(keras.optimizers.SGD(), weights(self))


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (later(lambda self: self.add_variable("late", 0)), "in __init__"),
        (later(lambda self: self.make_target(self.policy_weights)), "in __init__"),
        (later(optimizing(lambda _: {})), "in __init__"),
        (variant(Idle, optimizing(lambda self: self.policy.model.weights)), "dict.*not a list"),
        (variant(Idle, lambda self: self.add_variable("best", -np.inf)), "must start finite"),
        (variant(Idle, steps_per_update=None), "must set `steps_per_update`"),
        (variant(IdleReplay, lambda x: setattr(x, "steps_per_update", 4)), "`hyperparameters`"),
        (stepping(lambda batch: None), "must give a dict"),
        (stepping(lambda batch: {"Q": batch.rewards[:, 0]}), r"'Q' has shape \(8,\)"),
        (stepping(lambda batch: batch.q_targets(tf.zeros([8, 1]))), r"\(8, 2\).*not \(8, 1\)"),
    ],
)
def test_a_mistake_in_an_algorithm_is_named(run, algorithm, message):
    with pytest.raises((ValueError, TypeError, RuntimeError, AttributeError), match=message):
        run(algorithm)


@pytest.mark.parametrize(
    ("signal", "message"),
    [
        (variant(Zero, rewards=lambda _, steps: np.zeros((steps.size, 1))), r"not \(8, 1\)"),
        (variant(Zero, rewards=lambda *_: 0.0), r"\(8,\), not \(\)"),
        (variant(Zero, lambda self: [self.add_variable("n", 0) for _ in "12"]), "Two variables"),
        (Unprepared, "call self.prepare"),
        (variant(Unprepared, lambda x: x.prepare({"net": keras.layers.Dense(1).weights})), "built"),
    ],
)
def test_a_mistake_in_a_signal_is_named(run, signal, message):
    with pytest.raises(ValueError, match=message):
        run(signal=signal)


@pytest.mark.parametrize("name", ["supports_workers", "steps_per_update"])
def test_an_off_policy_class_cannot_set_what_its_base_decides(name):
    with pytest.raises(TypeError, match=f"can't set .*`{name}`"):
        variant(IdleReplay, **{name: True})


def test_td3_refuses_a_discrete_action(train):
    runpy.run_path(ROOT / "examples/td3.py")
    with pytest.raises(ValueError, match="TD3 needs a bounded Box"):
        train(Guess, {"default_settings": {"trainer_type": "td3"}})


class Climber(Idle):
    """Raises its own network's bias by 1 in each update, on a new number of rows each time."""

    def __init__(self, setup):
        super().__init__(setup)
        self.network = keras.layers.Dense(1)
        self.network.build((None, 1))
        self.optimizer = keras.optimizers.SGD()
        self.build_optimizer(self.optimizer, {"own": self.network.weights}, with_policy=False)
        self.traces = self.add_variable("traces", np.int64(0))
        self.step = self.compiled(self.climb)

    def update(self, trajectory, step, random):
        self.step(np.zeros((step, 1), np.float32), rate=1.0)
        return {}

    def climb(self, rows, rate):
        with tf.init_scope():
            self.traces.assign_add(1)
        with tf.GradientTape() as tape:
            loss = -tf.reduce_mean(self.network(rows))
        self.minimize(self.optimizer, loss, tape, rate)

    observe = variables = replayed = require_memory = None  # The trainer uses none of these names.


def test_an_algorithm_trains_and_resumes_its_own_network_with_one_trace_for_each_run(run):
    run(Climber, max_steps=24)
    arrays = run(Climber, max_steps=40, resume=True)
    assert arrays["own/dense/bias"] == pytest.approx(5)
    assert (arrays["traces"], arrays["traces"].dtype) == (2, np.int64)


def test_off_policy_a_signal_sees_each_step_before_it_is_scored(run):
    seen, is_known = set(), []

    class Counts(training.RewardSignal):
        def observe(self, trajectory):
            seen.update(trajectory.agent_ids.tolist())  # Each episode has one step.

        def rewards(self, trajectory):
            is_known.append(seen.issuperset(trajectory.agent_ids.tolist()))
            return np.zeros(trajectory.size)

    run(IdleReplay, Counts)
    assert is_known == [True] * 9


def test_a_signal_learns_from_a_rollout_that_is_smaller_than_a_batch(run):
    # Two updates, each of three epochs of one minibatch.
    assert run(signals=["rnd"], batch_size=64)["optimizer/rnd/iteration"] == 6
