"""What a user's own adapter reports is converted if its meaning is clear, and else refused."""

import keras
import numpy as np
import pytest
from gymnasium import spaces

import tf_policy_dists as tpd
from tf_policy_dists import training
from tf_policy_dists.training.envs.opening import open_environment


class Payer(training.Environment):
    """Pays agent i the reward i + 1, for episodes of one step. `changes` replace ended fields."""

    has_fixed_behaviors = True

    def __init__(self, count=4, **changes):
        self.num_agents, self.changes = count, changes
        self.behaviors = {"p": training.Behavior(spaces.Box(-1, 1, (2,)), spaces.Discrete(3))}
        self.agents = training.Agents(range(count), [[0, 0]] * count, list(range(1, count + 1)))

    def reset(self, seed):
        return {"p": training.Steps(self.agents)}

    def step(self, actions):
        return {"p": training.Steps(self.agents, self.agents._replace(**self.changes))}

    def new_copy(self):
        return Payer(self.num_agents, **self.changes)

    def close(self):
        pass


def model():
    return keras.Sequential([keras.Input((2,)), tpd.MultiCategoricalHead([3])])


def test_lists_and_columns_train_and_evaluate_under_the_name_of_the_class(tmp_path):
    env = Payer(rewards=np.arange(1, 5)[:, None], truncated=[0, 1, 0, 0])
    options = {"results_dir": tmp_path, "export_dir": None, "progress": False}
    assert tpd.train(env, max_steps=8, **options)["p"].returns == [1, 2, 3, 4] * 2
    assert (tmp_path / "Payer").is_dir()
    assert tpd.evaluate(model(), Payer(1), episodes=2).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": np.ones(1)}, r"`rewards` must have one number for each of the 4 ids.*\(1,\)"),
        ({"rewards": None}, "`rewards` must be numeric"),
        ({"truncated": True}, "`truncated` must have one number"),
        ({"ids": [0, 0.5, 1, 2]}, "`ids` must have an integer"),
        ({"infos": {"score": 1}}, "`infos` must have a dict"),
        ({"action_mask": [1, 1, 0]}, "`action_mask` must have a row"),
        ({"observations": np.zeros((1, 2))}, r"`observation` must have shape \(4, 2\)"),
    ],
)
def test_a_field_that_does_not_fit_is_refused_at_any_step(changes, message):
    with open_environment(Payer(**changes)) as opened:
        for env in (opened, opened.new_copy()):
            env.reset(0)
            with pytest.raises(ValueError, match=f"`step` of the adapter Payer.*{message}"):
                env.step({})


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"q": training.Steps(None)}, r"the key 'q', but `behaviors` has \['p'\]"),
        ({"p": Payer().agents}, r"Steps\(deciding, ended\)"),
        (None, r"Steps\(deciding, ended\)"),
    ],
)
def test_a_result_of_another_layout_is_refused(result, message):
    adapter = Payer()
    adapter.reset = lambda seed: result
    with open_environment(adapter) as env, pytest.raises(ValueError, match=message):
        env.reset(0)


def test_a_class_and_several_agents_are_refused_with_a_remedy():
    with pytest.raises(TypeError, match="an adapter as an object"):
        tpd.evaluate(model(), Payer)
    with pytest.raises(TypeError, match=r"an adapter with .* `num_agents` is 4"):
        tpd.evaluate(model(), Payer())
