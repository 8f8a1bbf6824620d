"""Where the keys that settings leave out come from: defaults, inheritance or a run's record."""

from pathlib import Path
from typing import Literal

import numpy as np
import pytest

from tf_policy_dists.training.settings import hyperparameters
from tf_policy_dists.training.settings.behavior import TRAINER_TYPES, register_trainer_type
from tf_policy_dists.training.settings.file import load_settings, settings_as_yaml
from tf_policy_dists.training.settings.yaml_text import read_yaml

KINDS = ["gymnasium", "mlagents"]
# The run "hoarding" needs its algorithm registered, as the test that resumes it does.
RECORDS = sorted(
    x for x in Path(__file__).parents[2].glob("**/configuration.yaml") if "hoarding" not in x.parts
)


def behavior(defaults="gymnasium", **keys):
    return load_settings({"default_settings": keys}, defaults=defaults).default_settings


def inheriting(shared, own, defaults="mlagents"):
    given = {"default_settings": shared, "behaviors": {"A": own}}
    return load_settings(given, defaults=defaults).behaviors["A"]


def resumed(first, second, **options):
    record = settings_as_yaml(load_settings(first, defaults="gymnasium"))
    return load_settings(second, defaults="gymnasium", resumed=record, **options)


@pytest.mark.parametrize("defaults", KINDS)
def test_a_file_changes_only_the_keys_that_it_holds(defaults):
    without = load_settings(None, {"max_steps": 77}, defaults=defaults)
    assert load_settings({"default_settings": {"max_steps": 77}}, defaults=defaults) == without
    named = load_settings({"behaviors": {"A": {"max_steps": 77}}}, defaults=defaults)
    assert named.behaviors["A"] == without.default_settings
    assert named.env_settings.num_envs == {"gymnasium": 8, "mlagents": 1}[defaults]


@pytest.mark.parametrize("spelling", ["mlagents", "ML-Agents", "ml_agents", "MLAgents"])
def test_the_key_wins_over_the_kind_of_environment(spelling):
    settings = load_settings({"defaults": spelling}, defaults="gymnasium")
    assert settings == load_settings(None, defaults="mlagents")
    assert "defaults: mlagents" in settings_as_yaml(settings)


@pytest.mark.parametrize("value", ["sb3", False, {"max_steps": 5}])
def test_unknown_defaults_are_refused(value):
    with pytest.raises(ValueError, match=r"defaults: .*'mlagents' or 'gymnasium'"):
        load_settings({"defaults": value}, defaults="gymnasium")


@pytest.mark.parametrize("trainer_type", ["ppo", "poca", "sac"])
def test_every_algorithm_has_defaults_for_small_tasks(trainer_type, caplog):
    own = behavior(trainer_type=trainer_type)
    assert (own.max_steps, own.hyperparameters.learning_rate) == (100_000, 1e-3)
    assert own.network_settings.hidden_units == 64
    assert own.hyperparameters.buffer_size == (50_000 if trainer_type == "sac" else 1024)
    assert not caplog.messages


@pytest.mark.parametrize("trainer_type", ["ppo", "poca"])
def test_ml_agents_defaults_include_its_loss(trainer_type):
    for defaults, way in [("mlagents", "per_dimension"), ("gymnasium", "total")]:
        own = behavior(defaults, trainer_type=trainer_type).hyperparameters
        assert (own.ratio, own.entropy) == (way, way)


def test_an_outside_algorithm_keeps_the_defaults_that_it_declares(monkeypatch):
    class Mine(hyperparameters.PpoHyperparameters):
        buffer_size: int = 32
        trace: Literal["Retrace", "none"] = "none"

    monkeypatch.setitem(TRAINER_TYPES, "mine", None)  # So that the entry is removed afterwards.
    register_trainer_type("mine", Mine)
    own = behavior(trainer_type="MINE", hyperparameters={"trace": "retrace"})
    assert (own.trainer_type, own.max_steps) == ("mine", 100_000)
    expected = {"buffer_size": 32, "batch_size": 32, "num_epoch": 10, "trace": "Retrace"}
    assert expected.items() <= own.hyperparameters.model_dump().items()


@pytest.mark.parametrize(
    ("stated", "memory", "expected"),
    [
        ({"buffer_size": "3.2e1"}, None, (32, 32)),
        ({"buffer_size": 4096}, None, (64, 4096)),
        ({"batch_size": 2048}, None, (2048, 2048)),
        ({}, {}, (256, 1024, 64)),
        ({}, {"sequence_length": 512}, (2048, 2048, 512)),
        ({"batch_size": 16}, {}, (16, 1024, 16)),
        ({"buffer_size": 32}, {}, (32, 32, 32)),
    ],
)
def test_default_sizes_fit_the_stated_ones(stated, memory, expected):
    own = behavior(hyperparameters=stated, network_settings={"memory": memory})
    lengths = () if memory is None else (own.network_settings.memory.sequence_length,)
    assert (own.hyperparameters.batch_size, own.hyperparameters.buffer_size, *lengths) == expected


@pytest.mark.parametrize("stated", [{}, {"save_steps": 900}])
@pytest.mark.parametrize("max_steps", [2000, 100_000, 10**7])
def test_each_team_gets_turns_to_learn(max_steps, stated):
    changed = stated | {"window": 5}
    for own in (
        behavior(self_play=stated, max_steps=max_steps),
        inheriting({"self_play": stated}, {"max_steps": max_steps}, "gymnasium"),
        inheriting({"self_play": {}}, {"max_steps": max_steps, "self_play": changed}, "gymnasium"),
    ):
        intervals = own.self_play
        assert max(intervals.team_change_steps, intervals.save_steps) < max_steps / 2


@pytest.mark.parametrize("defaults", KINDS)
def test_a_behaviour_that_adds_a_signal_keeps_the_default_reward(defaults):
    own = inheriting({}, {"reward_signals": {"curiosity": {}}}, defaults)
    assert list(own.reward_signals.in_use) == ["extrinsic", "curiosity"]


def test_false_turns_an_inherited_signal_off_and_the_record_keeps_it_off(tmp_path):
    signals = {"extrinsic": False, "rnd": None}
    given = {"default_settings": {}, "behaviors": {"A": {"reward_signals": signals}}}
    settings = load_settings(given, defaults="mlagents")
    assert list(settings.behaviors["A"].reward_signals.in_use) == ["rnd"]
    (record := tmp_path / "record.yaml").write_text(settings_as_yaml(settings))
    assert load_settings(record, defaults="gymnasium") == settings
    with pytest.raises(ValueError, match="every signal is off"):
        inheriting({}, {"reward_signals": {"extrinsic": "off"}})


def test_a_behaviour_inherits_what_the_defaults_resolve_to():
    """The expected values are those of ML-Agents 1.1.0's `RunOptions.from_dict`."""
    own = inheriting({"self_play": {"save_steps": 100}}, {"self_play": {"save_steps": 7}})
    assert own.self_play.team_change_steps == 500
    own = inheriting({}, {"hyperparameters": {"learning_rate_schedule": "constant"}})
    assert own.hyperparameters.beta_schedule == own.hyperparameters.epsilon_schedule == "linear"
    own = inheriting({"trainer_type": "sac"}, {"hyperparameters": {"steps_per_update": 9}})
    assert own.hyperparameters.reward_signal_steps_per_update == 1
    own = inheriting(
        {"reward_signals": {"rnd": {"encoding_size": 9}}},
        {"reward_signals": {"rnd": {"network_settings": {"num_layers": 1}}}},
    )
    assert own.reward_signals.rnd.network_settings.hidden_units == 9


def contains(whole, part):
    if not isinstance(part, dict):
        return whole == part
    return all(contains(whole[key], value) for key, value in part.items())


@pytest.mark.parametrize("path", RECORDS, ids=lambda path: "/".join(path.parts[-3:-1]))
def test_a_stored_run_keeps_its_settings(path):
    settings = load_settings(None, defaults="gymnasium", resumed=path.read_text())
    assert contains(settings.model_dump(mode="json"), read_yaml(path))


def test_a_record_of_an_earlier_release_gains_no_signal_and_no_new_default():
    record = """
default_settings: {reward_signals: {extrinsic: {}}}
behaviors: {A: {reward_signals: {curiosity: {}}}}
"""
    settings = load_settings({"default_settings": {}}, defaults="gymnasium", resumed=record)
    own = settings.behaviors["A"]
    assert (settings.defaults, list(own.reward_signals.in_use)) == ("mlagents", ["curiosity"])
    assert (own.hyperparameters.entropy, own.network_settings.activation) == ("total", "swish")


def test_a_resume_changes_only_the_keys_that_it_states():
    first = {
        "behaviors": {"A": {"evaluation": {}, "time_horizon": 3}, "B?team=1": {"max_steps": 4}},
        "environment_parameters": {"x": 1},
        "env_settings": {"num_envs": 2},
    }
    assert resumed(first, None) == load_settings(first, defaults="gymnasium")
    second = {
        "default_settings": {"summary_freq": 5},
        "behaviors": {"B": {"time_horizon": 6}},
        "environment_parameters": {"y": 1},
    }
    settings = resumed(first, second, env_settings={"seed": 7})
    a, b = settings.behaviors["A"], settings.behaviors["B?team=1"]
    assert (a.time_horizon, a.summary_freq, a.evaluation.episodes) == (3, 5, 10)
    assert (b.time_horizon, b.summary_freq, b.max_steps) == (6, 5, 4)
    assert (settings.env_settings.num_envs, settings.env_settings.seed) == (2, 7)
    assert list(settings.environment_parameters) == ["y"]


def test_a_resume_may_rename_a_lone_entry_and_turn_a_block_off():
    first = {"behaviors": {"A": {"evaluation": {}, "time_horizon": 3}}}
    (own,) = resumed(first, {"behaviors": {"B": {"evaluation": None}}}).behaviors.values()
    assert (own.time_horizon, own.evaluation) == (3, None)


def test_words_from_a_fixed_list_may_have_any_case():
    def spelled(case):
        network = {"vis_encode_type": "nature_cnn", "activation": "relu"}
        network["goal_conditioning_type"] = "none"
        hyper = {"learning_rate_schedule": "constant", "beta_schedule": "linear", "ratio": "total"}
        own = {
            "trainer_type": case("poca"),
            "network_settings": {key: case(word) for key, word in network.items()},
            "hyperparameters": {key: case(word) for key, word in hyper.items()},
        }
        own["network_settings"]["head"] = {
            "family": case("clipped_gaussian"),
            "log_sigma_clip": case("smooth"),
        }
        sampler = {"sampler_type": case("multirangeuniform"), "sampler_parameters": {}}
        lessons = [{"value": sampler, "completion_criteria": {"measure": case("progress")}}]
        parameters = {"X": {"curriculum": [*lessons, {"value": 1}]}}
        given = {"behaviors": {"A": own}, "environment_parameters": parameters}
        flat = {"defaults": case("gymnasium"), "A": {"trainer": case("sac")}}
        return [load_settings(each, defaults="mlagents") for each in (given, flat)]

    assert spelled(str.upper) == spelled(str.title) == spelled(str)


@pytest.mark.parametrize("as_numpy", [np.array, lambda value: np.array(value)[()]])
def test_numpy_numbers_are_read_as_pythons(as_numpy):
    def loaded(number):
        head = {"log_sigma_min": number(-3.0), "condition_sigma": number(True)}
        own = {"hyperparameters": {"buffer_size": number(32)}, "network_settings": {"head": head}}
        given = {"default_settings": own, "environment_parameters": {"x": number(0.5)}}
        seed = {"seed": number(3)}
        return load_settings(
            given, {"max_steps": number(9)}, defaults="gymnasium", env_settings=seed
        )

    assert settings_as_yaml(loaded(as_numpy)) == settings_as_yaml(loaded(lambda value: value))
    with pytest.raises(ValueError, match=r"gamma: .*less than or equal to 1, but is 1\.5"):
        behavior(reward_signals={"extrinsic": {"gamma": as_numpy(1.5)}})
    with pytest.raises(ValueError, match="not true or false"):
        behavior(max_steps=as_numpy(True))


def test_settings_that_would_grow_without_bound_are_refused():
    head = dict.fromkeys(map(str, range(10_000)), 1)
    given = {"default_settings": {"network_settings": {"head": head}}}
    given["behaviors"] = dict.fromkeys(map(str, range(2000)))
    flat = {"default": {"trainer": "ppo", "head": head}, **given["behaviors"]}
    for each in (given, flat):
        with pytest.raises(ValueError, match="behaviours would each inherit"):
            load_settings(each, defaults="gymnasium")
    endless = {}
    endless["default_settings"] = endless
    with pytest.raises(ValueError, match="levels of nesting"):
        load_settings(endless, defaults="gymnasium")
