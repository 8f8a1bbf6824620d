"""`points_at`: the standard network chooses among its entities."""

import functools
import json
from pathlib import Path

import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.checks import assert_close
from tests.training.demonstrations.writers import write_minari
from tests.training.networks.offers import PLACES, Offers
from tests.training.toy_tasks import config, sequential

pytestmark = pytest.mark.slow

POINTING = {"variable_length_observations": ["offers"], "points_at": "offers"}


def observations(env, count=500):
    rows = [env.reset(seed=10**6 + seed)[0] for seed in range(count)]
    return keras.tree.map_structure(lambda *parts: np.stack(parts), *rows)


def share_of_best_picks(model, env):
    batch = observations(env)
    prices, inputs = batch["offers"][..., 0], {"observation": batch}
    best = np.where(prices > 0, prices * batch["side"], -np.inf).argmax(1)
    return np.mean(np.argmax(model(inputs)["log_probs"], 1) == best)


def brief(network=POINTING, trainer_type="ppo", **keys):
    """Settings for one or two updates, without compiling."""
    hyper = {"batch_size": 16, "buffer_size": 16}
    hyper |= {"steps_per_update": 16} if trainer_type == "sac" else {"num_epoch": 1}
    keys = {"max_steps": 32, "jit_compile": False, **keys}
    return config(trainer_type, network, hyper=hyper | keys.pop("hyper", {}), **keys)


def test_it_learns_at_default_settings_and_every_export_agrees(train):
    make = functools.partial(Offers, sells=True, scale=100.0, start=-2)
    settings = {"default_settings": {"network_settings": POINTING}}
    result = train(make, settings, max_steps=4200, seed=0, export_dir="exports")
    # Chance is 0.29, and a policy that ignores the side gets 0.5.
    assert share_of_best_picks(result.model, make()) > 0.85

    batch, order = observations(make(), 32), [3, 0, 5, 1, 2, 4]
    probs = np.exp(result.model({"observation": batch})["log_probs"])
    assert ((probs > 0) <= (batch["offers"][..., 0] > 0)).all()
    reordered = batch | {"offers": batch["offers"][:, order]}
    assert_close(
        np.exp(result.model({"observation": reordered})["log_probs"]), probs[:, order], 1e-4
    )

    converted = [
        tpd.export_litert(result.model, "a.tflite"),
        tpd.export_onnx(result.model, "a.onnx"),
    ]
    for path in (result.export_path, *converted):
        policy = tpd.load_policy(path)
        assert policy.act(batch, deterministic=True).tolist() == (probs.argmax(1) - 2).tolist()
        with pytest.raises(ValueError, match="No valid action"):
            policy.act(batch | {"offers": 0 * batch["offers"]})


def test_sac_learns_with_a_value_for_each_entity(train):
    hyper = {"learning_rate": 1e-3, "batch_size": 32, "steps_per_update": 4}
    result = train(Offers, config("sac", POINTING, hyper=hyper, max_steps=1200))
    assert share_of_best_picks(result.model, Offers()) > 0.7  # Chance is 0.29.


class Reserved(Offers):
    """The mask forbids the cheapest offer, and allows the padding."""

    def info(self):
        return {"action_mask": self.prices != self.prices[self.prices > 0].min()}

    def step(self, action):
        assert self.info()["action_mask"][action]
        observation, reward, *_, info = super().step(action)
        return observation, reward, False, True, info


def test_it_trains_with_a_mask_memory_goals_and_demonstrations(train):
    demos = write_minari("data", Reserved(), lambda env: env.prices.argmax())
    network = POINTING | {"normalize": True, "goal_observations": "side", "hidden_units": 4}
    network["memory"] = {"sequence_length": 2, "memory_size": 4}
    signals = {"extrinsic": {}, "gail": {"demo_path": demos, "use_actions": True}}
    settings = brief(
        network,
        hyper={"shared_critic": True},
        reward_signals=signals,
        behavioral_cloning={"demo_path": demos, "num_epoch": 1},
        evaluation={"episodes": 2},
    )
    result = train(Reserved, settings)
    assert all(np.isfinite(weight).all() for weight in result.model.get_weights())


def nested(env):
    space = spaces.Dict(shop=spaces.Tuple([env.observation_space["offers"]] * 2))
    # The first list has an entity exactly where the second has padding.
    return gymnasium.wrappers.TransformObservation(
        env, lambda x: {"shop": (np.float32(x["offers"] == 0), x["offers"])}, space
    )


def bare(env):
    space = env.observation_space["offers"]
    return gymnasium.wrappers.TransformObservation(env, lambda x: x["offers"], space)


@pytest.mark.parametrize(
    ("wrap", "keys", "trainer_type", "head"),
    [
        (nested, ["shop/0", "shop/1"], "poca", None),
        (bare, ["observation"], "sac", tpd.PointerHead),
    ],
)
def test_padding_is_never_picked_however_the_key_is_spelled(train, wrap, keys, trainer_type, head):
    network = {"variable_length_observations": keys, "points_at": keys[-1]}
    network["memory"] = {"sequence_length": 2, "memory_size": 4} if head else None
    result = train(lambda: wrap(Offers()), brief(network, trainer_type), head=head and head())
    assert all(np.isfinite(weight).all() for weight in result.model.get_weights())


class SoldOut(Offers):
    def observe(self, prices):
        return super().observe(0 * prices)

    def step(self, action):
        return self.observe(self.prices), float(action), True, False, {}


def test_an_agent_without_an_entity_is_an_error_unless_its_branch_is_optional(train):
    with pytest.raises(ValueError, match=r"no action.*points_at"):
        train(SoldOut, brief())
    network = POINTING | {"normalize": True, "head": {"optional_branches": True}}
    result = train(SoldOut, brief(network), run_id="optional")
    assert set(result.returns) == {0}
    assert all(np.isfinite(weight).all() for weight in result.model.get_weights())


def test_a_resume_names_a_changed_points_at(train):
    plain = {"variable_length_observations": ["offers"]}
    train(SoldOut, brief(plain, max_steps=8), run_id="a")
    (file,) = Path("results/a").glob("*/checkpoints/*/checkpoint.json")
    header = json.loads(file.read_text())
    del header["network_settings"]["points_at"]  # As before the setting existed.
    file.write_text(json.dumps(header))
    with pytest.raises(ValueError, match="points_at is None there and 'offers' here"):
        train(SoldOut, brief(), run_id="a", resume=True)


def with_action(space):
    env = Offers()
    env.action_space = space
    return env


@pytest.mark.parametrize(
    ("action", "network", "given", "message"),
    [
        (spaces.Discrete(7), {}, {}, r"must be Discrete\(6\), but it has 7"),
        (spaces.MultiDiscrete([6, 6]), {}, {}, "must be one Discrete"),
        (spaces.Box(0, 1, (1,)), {}, {}, "must be one Discrete"),
        (None, {"points_at": "ofers"}, {}, r"points_at names 'ofers'.*\['offers', 'side'\]"),
        (None, {"points_at": "side"}, {}, "not a variable-length observation"),
        (None, {"points_at": ["offers", "side"]}, {}, "must name one observation"),
        (None, {"head": {"top_k": 2}}, {}, "top_k"),
        (None, {}, {"head": lambda: tpd.MultiCategoricalHead([6])}, "must be a PointerHead"),
        (None, {}, {"head": lambda: tpd.GaussianHead(1)}, "must be a PointerHead"),
        (None, {}, {"head": lambda: tpd.PointerHead(top_k=2)}, "must be a PointerHead"),
        (None, {}, {"model": lambda: sequential(1, tpd.GaussianHead(1))}, "`model` replaces"),
    ],
)
def test_what_cannot_point_is_refused(train, action, network, given, message):
    env = with_action(action or spaces.Discrete(PLACES))
    with pytest.raises(ValueError, match=message):
        train(env, brief(POINTING | network), **{key: make() for key, make in given.items()})
