import functools
import shutil
from pathlib import Path

import gymnasium
import keras
import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.training.envs.toy_games import Bids, Simultaneous, TurnBased
from tests.training.toy_tasks import SIGN, Guess, config, export_run, logged, saved, sequential
from tf_policy_dists.training.envs.environment import Agents, Behavior, Environment, Steps

pytestmark = pytest.mark.slow


class PaysAction(Guess):
    action_space = gymnasium.spaces.Box(-100.0, 100.0, (1,))

    def score(self, action):
        return action[0]


class Script(tpd.Callback):
    """Sets the greedy action, and so the return, for the evaluations at steps 16, 32 and so on."""

    def __init__(self, *actions):
        self.actions, self.seen = actions, {}
        head = tpd.GaussianHead(1, kernel_initializer="zeros")
        self.model = sequential(1, head)

    def on_step(self, run):
        if run.steps % 16 == 8:
            kernel, _ = self.model.get_weights()
            self.model.set_weights([kernel, np.array([self.actions[run.steps // 16], 0])])

    def on_evaluation(self, run, returns):
        self.seen[run.steps] = returns.tolist()

    def play(self, train, max_steps, stop_at_return=None, **options):
        evaluation = {"interval": 16, "episodes": 2, "stop_at_return": stop_at_return}
        settings = config(evaluation=evaluation, max_steps=max_steps, jit_compile=False)
        return train(PaysAction, settings, model=self.model, callbacks=[self], **options)


def greedy(model):
    return tpd.PolicyModel(model)(np.zeros((1, 1)), deterministic=True)["sample"].numpy().item()


def test_the_best_policy_is_exported_and_the_latest_is_resumed(train):
    script = Script(1, 5, 2)
    result = script.play(train, max_steps=48, export_dir="exports")
    assert script.seen == {16: [1, 1], 32: [5, 5], 48: [2, 2]}
    assert logged("results/PaysAction/PaysAction")["Evaluation/Mean Return"] == {
        16: 1,
        32: 5,
        48: 2,
    }
    assert greedy(result.model) == 5
    assert tpd.load_policy(result.export_path).act([0.0], deterministic=True) == 5
    exported = export_run(Path("results/PaysAction"), Path("best.keras"))
    assert greedy(keras.saving.load_model(exported)) == 5

    class Resumed(Script):
        def on_start(self, run):
            self.first_action = greedy(run.model)

    # The resumed run remembers the return to beat.
    script = Resumed(0, 0, 0, 4)
    assert greedy(script.play(train, max_steps=64, resume=True).model) == 5
    assert (script.first_action, script.seen) == (2, {64: [4, 4]})
    assert saved("results/PaysAction", "best")[0]["steps"] == 32


def test_the_run_stops_at_the_first_evaluation_that_reaches_stop_at_return(train):
    result = Script(1, 3, 9).play(train, max_steps=48, stop_at_return=3)
    assert (result.steps, greedy(result.model)) == (32, 3)


def test_a_run_that_ends_between_evaluations_is_evaluated_at_its_end(train):
    script = Script(1, 7)
    # The script acts after the step's evaluation, so only the last one can see the action 7.
    assert greedy(script.play(train, max_steps=24).model) == 7
    assert script.seen == {16: [1, 1], 24: [7, 7]}


def test_eval_env_counts_the_episodes_that_start_first_and_leaves_training_as_it_was(train):
    class Lasting(gymnasium.Env):
        """Pays 1 for each step of an episode."""

        observation_space, action_space = SIGN, Guess.action_space

        def __init__(self, length):
            self.length = length

        def reset(self, *, seed=None, options=None):
            self.time = 0
            return np.zeros(1, np.float32), {}

        def step(self, action):
            self.time += 1
            return np.zeros(1, np.float32), 1.0, self.time == self.length, False, {}

    class Returns(tpd.Callback):
        def on_evaluation(self, run, returns):
            seen.append(returns.tolist())

    seen = []
    eval_env = gymnasium.vector.SyncVectorEnv([lambda: Lasting(30), lambda: Lasting(1)])
    settings = config(max_steps=256, jit_compile=False)
    train(Guess, settings, run_id="plain")
    settings["default_settings"]["evaluation"] = {"interval": 128, "episodes": 3}
    train(Guess, settings, run_id="evaluated", eval_env=eval_env, callbacks=[Returns()])
    assert seen == [[30, 1, 1]] * 2
    np.testing.assert_equal(saved("results/evaluated")[1], saved("results/plain")[1])


class PaysShifted(PaysAction):
    def __init__(self, factor, offset):
        self.factor, self.offset = factor, offset

    def score(self, action):
        return self.factor * action[0] + self.offset


@pytest.fixture(scope="module")
def best_is_5(tmp_path_factory):
    """The results folder of a run whose one evaluation earned 5."""
    folder = tmp_path_factory.mktemp("results")
    Script(5).play(tpd.train, max_steps=16, results_dir=folder, export_dir=None, progress=False)
    return folder


@pytest.mark.parametrize(
    ("factor", "offset", "later", "best"), [(1, 100, 4, 5), (1, -100, 6, 6), (-1, 0, 4, 4)]
)
def test_after_a_resume_the_best_policy_is_compared_on_the_new_test(
    train, best_is_5, factor, offset, later, best
):
    shutil.copytree(best_is_5, "results")
    test = PaysShifted(factor, offset)
    result = Script(0, later).play(train, max_steps=32, resume=True, eval_env=test)
    assert greedy(result.model) == best


def test_the_best_policy_is_compared_against_the_same_opponent(train):
    class Contest(Bids):
        def step(self, actions):
            observations, bids, *rest = super().step(actions)
            return observations, {"a": bids["a"] - bids["b"], "b": bids["b"]}, *rest

    # The returns of `a` are 1, -7 and -8, while the opponent improves.
    scripts = {"a": Script(1, 3, 2), "b": Script(0, 10, 10)}

    class Both(tpd.Callback):
        def on_step(self, run):
            scripts[run.behavior].on_step(run)

    settings = config(evaluation={"interval": 16, "episodes": 1}, max_steps=48, jit_compile=False)
    models = {name: script.model for name, script in scripts.items()}
    keywords = {"agents": "ab", "actions": PaysAction.action_space}
    results = train(Contest, settings, env_kwargs=keywords, model=models, callbacks=[Both()])
    assert greedy(results["a"].model) == 3


def evaluated(train, make, episodes):
    """The returns of one evaluation of the only behaviour of `make()`."""
    seen = []

    class Returns(tpd.Callback):
        def on_evaluation(self, run, returns):
            seen.extend(returns.tolist())

    settings = config(evaluation={"episodes": episodes}, max_steps=1, jit_compile=False)
    train(make(), settings, eval_env=make(), callbacks=[Returns()], num_envs=1)
    return seen


@pytest.mark.parametrize("kind", [Simultaneous, TurnBased])
def test_an_evaluation_counts_whole_games_even_with_agents_that_never_move(train, kind):
    agents = [f"p_{index}" for index in range(20)]
    moves = [{"rewards": dict.fromkeys(agents[:10], 1)}]
    assert evaluated(train, lambda: kind(agents, moves), 3) == [0.5] * 3


def test_an_evaluation_waits_for_a_behaviour_that_has_yet_to_appear_in_training(train):
    game = functools.partial(TurnBased, "ab", [{"next": "a"}, {"next": "a"}, {}, {}])
    settings = config(evaluation={"interval": 1, "episodes": 1}, max_steps=3, jit_compile=False)
    train(game, settings, num_envs=1)
    assert list(logged("results/scripted/a")["Evaluation/Mean Return"]) == [3]
    with pytest.raises(ValueError, match="`eval_env` has the behaviour 'c'"):
        train(game, settings, eval_env=TurnBased("abc", [{}]), force=True)


def test_in_a_game_without_an_end_the_episodes_of_its_agents_count(train, monkeypatch):
    monkeypatch.setattr("tf_policy_dists.training.playing.LONG_EPISODE", 20)
    relay = [
        {"rewards": {"p_0": 1}, "terminated": ["p_0"], "joins": ["p_1"]},
        {"rewards": {"p_1": 2}, "terminated": ["p_1"], "joins": ["p_0"]},
    ]
    assert evaluated(train, lambda: Simultaneous(["p_0"], relay * 99, ["p_1"]), 3) == [1, 2, 1]


class Scene(Environment):
    """Like Unity, it reports no games. Of 20 agents, ten earn 1 in a step, and ten 0 in `slow`."""

    name = "Scene"

    def __init__(self, slow, new_ids):
        self.behaviors = {"A": Behavior(SIGN, Guess.action_space)}
        self.slow, self.new_ids = slow, new_ids

    def reset(self, seed):
        self.time, self.ids = 0, np.arange(20)
        return {"A": Steps(self.agents(self.ids))}

    def step(self, actions):
        self.time += 1
        over = self.ids[: 10 if self.time % self.slow else 20]
        ended = self.agents(over)._replace(rewards=1.0 * (over % 20 < 10))
        over += 20 * self.new_ids
        return {"A": Steps(self.agents(self.ids), ended)}

    def agents(self, ids):
        return Agents(ids.tolist(), np.zeros((len(ids), 1)), np.zeros(len(ids)))

    def close(self):
        pass


@pytest.mark.parametrize(
    ("slow", "new_ids", "episodes", "count"),
    [(1, True, 10, 20), (1, True, 30, 40), (5, False, 30, 40)],
)
def test_every_agent_of_a_scene_counts_equally(train, slow, new_ids, episodes, count):
    returns = evaluated(train, lambda: Scene(slow, new_ids), episodes)
    assert (len(returns), np.mean(returns)) == (count, 0.5)


def test_a_group_reward_counts_for_a_member_that_left_before_it(train):
    class Group(Scene):
        def step(self, actions):
            self.time += 1
            if self.time % 2:
                return {"A": Steps(self.agents(self.ids[1:]), self.agents(self.ids[:1]))}
            ended = self.agents(self.ids[1:])._replace(group_rewards=np.ones(19))
            return {"A": Steps(self.agents(self.ids), ended)}

        def agents(self, ids):
            return super().agents(ids)._replace(groups=[1] * len(ids))

    assert evaluated(train, lambda: Group(1, False), 1) == [1] * 20
