from pathlib import Path

import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.training.toy_tasks import Guess, config, saved, sequential

pytestmark = pytest.mark.slow


class Informative(Guess):
    def info(self):
        return {"sign": self.sign}

    def score(self, action):
        return 3 * self.sign


def test_each_hook_sees_its_part_of_the_run_and_stop_ends_it_as_usual(train):
    class Recorder(tpd.Callback):
        def on_start(self, run):
            calls.append(("start", run.behavior, run.steps))

        def on_episode_end(self, run, episode):
            episodes.append(episode)

        def on_update(self, run, metrics):
            calls.append(("update", run.steps, metrics["Policy/Learning Rate"]))

        def on_step(self, run):
            steps.append(run.steps)

        def on_evaluation(self, run, returns):
            calls.append(("evaluation", run.steps, len(returns)))
            run.stop()

        def on_end(self, run):
            calls.append(("end", saved("results/Informative")[0]["steps"], run.model))

    calls, episodes, steps = [], [], []
    hyper, evaluation = {"learning_rate_schedule": "constant"}, {"interval": 200, "episodes": 3}
    settings = config(hyper=hyper, evaluation=evaluation, jit_compile=False)
    result = train(Informative, settings, callbacks=[Recorder()])
    assert calls == [
        ("start", "Informative", 0),
        ("update", 128, 0.01),
        ("evaluation", 200, 3),
        ("end", 200, result.model),
    ]
    assert steps == list(range(0, 201, 8))
    assert len(episodes) == result.steps == 200
    assert all((x.reward, x.length) == (3 * x.info["sign"], 1) for x in episodes)
    # With `export_dir=None`, the results are all that a run writes.
    assert result.export_path is None
    assert list(Path().iterdir()) == [Path("results")]


def test_an_error_in_a_callback_is_raised_after_a_checkpoint(train):
    class Failing(tpd.Callback):
        def on_episode_end(self, run, episode):
            if run.steps == 24:
                self.weights = run.model.get_weights()
                raise KeyError("mine")

    callback = Failing()
    with pytest.raises(KeyError, match="mine") as caught:
        train(Guess, config(jit_compile=False), callbacks=[callback])
    assert caught.value.__notes__ == [f"A checkpoint is saved in {Path('results/Guess')}."]
    header, state = saved("results/Guess")
    assert header["steps"] == 24
    np.testing.assert_array_equal(state["policy/dense/kernel"], callback.weights[0])
    assert train(Guess, resume=True, max_steps=32).steps == 32


@pytest.mark.parametrize("hook", ["on_step", "on_episode_end"])
def test_weights_that_a_hook_changes_give_the_next_action(train, hook):
    def turn_round(self, run, *_):
        if run.steps == 16:
            head.kernel.assign([[50, -50]])

    head = tpd.MultiCategoricalHead([2])
    model = sequential(1, head)
    head.kernel.assign([[-50, 50]])
    callback = type("TurnRound", (tpd.Callback,), {hook: turn_round})()
    result = train(Guess, config(max_steps=32), model=model, callbacks=[callback])
    assert result.returns == [1] * 16 + [-1] * 16
