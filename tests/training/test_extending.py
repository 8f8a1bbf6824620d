"""Algorithms, reward signals and environments from outside the package, on public names."""

import runpy

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.checks import ROOT, run_python
from tests.training.toy_tasks import SIGN, Aim, Guess, Hybrid, config, logged, saved
from tf_policy_dists import training

EXAMPLES = {name: runpy.run_path(ROOT / f"examples/{name}.py") for name in ("a2c", "dqn", "td3")}


def off_policy(trainer, hyper=None, **keys):
    settings = config("sac", {"normalize": True}, hyper=hyper, **keys)
    settings["default_settings"]["trainer_type"] = trainer
    del settings["default_settings"]["hyperparameters"]["init_entcoef"]
    return settings


class FirstValues(tpd.Callback):
    def on_start(self, run):
        self.values = {name: x.numpy() for name, x in run.variables.items()}


@pytest.mark.slow
def test_a2c_learns_masked_hybrid_actions_and_resumes(train):
    behavior = {
        "trainer_type": "a2c",
        "hyperparameters": {"batch_size": 64, "buffer_size": 64, "learning_rate": 0.03},
        "network_settings": {"hidden_units": 16, "num_layers": 1, "normalize": True},
        "max_steps": 6400,
    }
    settings = {"default_settings": behavior, "env_settings": {"num_envs": 8, "seed": 0}}
    assert np.mean(train(Hybrid, settings).returns) > 0.7
    before = saved("results/Hybrid")[1]
    assert before["optimizer/iteration"] == 100
    assert before["policy/running_normalizer/count"] == 6400
    assert before["optimizer/critic/dense/kernel/momentum"].any()
    assert train(Hybrid, resume=True, max_steps=6408).steps == 6408
    after = saved("results/Hybrid")[1]
    np.testing.assert_equal({name: after[name] for name in before}, before)


def test_an_algorithm_without_memory_refuses_a_recurrent_policy(train):
    behavior = {"trainer_type": "a2c", "network_settings": {"memory": {"memory_size": 4}}}
    with pytest.raises(ValueError, match="A2C can't train a recurrent policy"):
        train(Hybrid, {"default_settings": behavior})


@pytest.mark.slow
def test_a_compiled_step_runs_though_it_returns_nothing(train, monkeypatch):
    a2c = EXAMPLES["a2c"]["A2c"]
    step = a2c.gradient_step
    monkeypatch.setattr(a2c, "gradient_step", lambda *arguments: step(*arguments) and {})
    behavior = {"trainer_type": "a2c", "hyperparameters": {"buffer_size": 8}, "max_steps": 24}
    train(Guess, {"default_settings": behavior})
    assert saved("results/Guess")[1]["optimizer/iteration"] == 3


class Lure(gymnasium.Env):
    """Two steps. The second allows only actions 0 and 1, which pay -1 and -2."""

    observation_space = SIGN
    action_space = spaces.Discrete(3)

    def __init__(self):
        self.last_actions = []

    def reset(self, *, seed=None, options=None):
        self.is_last = False
        return np.float32([-1]), {"action_mask": np.int8([1, 1, 1])}

    def step(self, action):
        if self.is_last:
            self.last_actions.append(action)
            return np.float32([1]), -1.0 - action, True, False, {"action_mask": np.int8([0, 0, 0])}
        self.is_last = True
        return np.float32([1]), 0.0, False, False, {"action_mask": np.int8([1, 1, 0])}


@pytest.mark.slow
def test_dqn_bootstraps_from_allowed_actions_and_its_epsilon_reaches_the_actor(train):
    x, mask = keras.Input((1,), name="x"), keras.Input((3,), name="action_mask")
    # A table of Q-values, so that the masked action keeps its first value of 0.
    cell = keras.ops.concatenate([keras.ops.relu(-x), keras.ops.relu(x)], -1)
    table = keras.layers.Dense(3, use_bias=False, kernel_initializer="zeros")
    head = tpd.EpsilonGreedyHead([3], epsilon=1.0, project=False)
    model = keras.Model([x, mask], head(table(cell), action_mask=mask))
    hyper = {"steps_per_update": 1, "final_epsilon": 0.0, "exploration_steps": 1000}
    settings = off_policy("dqn", hyper, max_steps=1200, network_settings={})
    train(env := Lure(), settings, model=model)
    np.testing.assert_allclose(table.kernel.numpy(), [[-0.5] * 3, [-1, -2, 0]], atol=0.02)
    assert set(env.last_actions[:50]) == {0, 1}
    assert set(env.last_actions[-90:]) == {0}


LATER_PROCESS = """
import pytest, tf_policy_dists as tpd
from tests.command_line import invoke
from tests.training.toy_tasks import Aim
assert invoke("export", "{0}/results/Aim", "{0}/policy.keras").exit_code == 0
with pytest.raises(ValueError, match="not 'td3'.*register_algorithm"):
    tpd.train(Aim, resume=True, results_dir="{0}/results")
"""


@pytest.mark.slow
def test_td3_resumes_whole_and_exports_in_a_process_that_does_not_know_it(train, tmp_path):
    train(Aim, off_policy("td3", max_steps=2400, evaluation={"interval": 2400}))
    _, before = saved("results/Aim")
    # One step for each 8 agent steps, from step 64 on, and half as many for the policy.
    assert (before["optimizer/critics/iteration"], before["optimizer/iteration"]) == (293, 146)
    train(Aim, resume=True, max_steps=2408, callbacks=[first := FirstValues()])
    (newest,) = tmp_path.glob("results/Aim/Aim/checkpoints/*/replay.npz")
    with np.load(newest) as replay:
        assert len(replay["replay/rewards"]) == 2408
    assert {"target/policy/dense/kernel", "target/q2/dense/kernel"} <= first.values.keys()
    np.testing.assert_equal(first.values, {name: before[name] for name in first.values})

    run_python("-c", f"import sys; sys.path.append({str(ROOT)!r})" + LATER_PROCESS.format(tmp_path))
    assert tpd.evaluate("policy.keras", Aim).mean() > 0.8


class BonusSettings(training.SignalSettings):
    action: int = 0


class Bonus(training.RewardSignal):
    """Pays 1 for one action, and counts the steps that it sees."""

    def __init__(self, settings, setup):
        super().__init__(settings, setup)
        self.seen = self.add_variable("seen", 0)

    def observe(self, trajectory):
        self.seen.assign_add(trajectory.size)

    def rewards(self, trajectory):
        return (trajectory.actions == self.settings.action).astype(np.float32)


class Average(training.LearnedSignal):
    """Pays a prediction of the observation's square, which is always 1."""

    def __init__(self, settings, setup):
        super().__init__(settings, setup)
        self.network = self.encoder()
        self.prepare({"network": self.network.model.weights})

    def steps_of(self, trajectory):
        return self.observations(trajectory.inputs)

    def score(self, steps):
        return tf.reduce_mean(self.network(steps), -1)

    def loss(self, steps, seed):
        loss = tf.reduce_mean(tf.square(self.score(steps) - steps["observation"][:, 0] ** 2))
        return loss, {"Losses/Average": loss}


training.register_reward_signal("bonus", Bonus, BonusSettings)
training.register_reward_signal("average", Average)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["ppo", "dqn"])
def test_signals_steer_the_policy_in_a_fixed_order_and_resume(train, trainer):
    signals = {
        "bonus": {"action": 1, "strength": 5},
        "extrinsic": {},
        "average": {"learning_rate": 0.03, "network_settings": {"hidden_units": 4}},
    }
    keys = {"reward_signals": signals, "max_steps": 2048, "summary_freq": 512}
    hyper = {"final_epsilon": 0.0, "exploration_steps": 1000}
    train(Guess, config(**keys) if trainer == "ppo" else off_policy("dqn", hyper, **keys))
    events, (header, before) = logged("results/Guess/Guess"), saved("results/Guess")
    assert list(header["reward_signals"]) == ["extrinsic", "average", "bonus"]
    assert events["Policy/Bonus Reward"][2048] > 4.5
    assert events["Policy/Average Reward"][2048] == pytest.approx(1, abs=0.05)
    assert before["rewards/bonus/seen"] == 2048

    train(Guess, resume=True, callbacks=[first := FirstValues()])
    assert "optimizer/average/iteration" in first.values
    np.testing.assert_equal(first.values, {name: before[name] for name in first.values})


@pytest.mark.parametrize(
    ("signals", "message"),
    [
        ({"bonus": {"actoin": 1}}, "reward_signals.bonus: unknown key 'actoin'.*'action'"),
        ({"novelty": {}}, "'novelty'. The signals are .*bonus.*register_reward_signal"),
    ],
)
def test_the_block_of_a_signal_is_checked(train, signals, message):
    with pytest.raises(ValueError, match=message):
        train(Guess, config(reward_signals=signals))


def test_registration_refuses_our_names_and_the_wrong_classes():
    dqn, keys = EXAMPLES["dqn"]["Dqn"], training.OffPolicyHyperparameters
    with pytest.raises(ValueError, match="'sac' is built in"):
        training.register_algorithm("sac", dqn, keys)
    with pytest.raises(TypeError, match="subclass of OffPolicyHyperparameters"):
        training.register_algorithm("mine", dqn, training.Hyperparameters)
    with pytest.raises(ValueError, match="'rnd' is built in"):
        training.register_reward_signal("rnd", Bonus)
    with pytest.raises(ValueError, match="`name` must be a letter"):
        training.register_reward_signal("a/b", Bonus)
    with pytest.raises(TypeError, match="subclass of LearnedSignalSettings"):
        training.register_reward_signal("mine", Average, BonusSettings)


class Coins:
    """Another library's simulator: each of `count` players sees a coin, and wins by calling it."""

    def __init__(self, count):
        self.count = count

    def toss(self, random):
        self.sides = random.integers(2, size=self.count)


class CoinsAdapter(training.Environment):
    name, has_fixed_behaviors = "coins", True

    def __init__(self, coins):
        self.coins, self.num_agents = coins, coins.count
        self.behaviors = {"caller": training.Behavior(spaces.Discrete(2), spaces.Discrete(2))}

    def reset(self, seed):
        self.random = np.random.default_rng(seed)
        return {"caller": training.Steps(self.tossed())}

    def step(self, actions):
        sides = self.coins.sides
        ended = training.Agents(np.arange(len(sides)), sides, 1.0 * (actions["caller"] == sides))
        return {"caller": training.Steps(self.tossed(), ended)}

    def tossed(self):
        self.coins.toss(self.random)
        count = self.num_agents
        return training.Agents(np.arange(count), self.coins.sides, np.zeros(count))

    def new_copy(self):
        return CoinsAdapter(Coins(1))

    def close(self):
        pass


@pytest.mark.slow
def test_an_adapted_environment_trains_resumes_and_evaluates(train):
    training.register_adapter(lambda env: CoinsAdapter(env) if isinstance(env, Coins) else None)
    train(Coins(8), config(max_steps=1024, evaluation={"interval": 1024}))
    result = train(Coins(8), resume=True, max_steps=2048)
    assert result.steps == 2048
    assert logged("results/coins/caller")["Environment/Cumulative Reward"]
    assert tpd.evaluate(result.model, Coins(1), episodes=20).tolist() == [1.0] * 20
