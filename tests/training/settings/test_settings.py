import json
import re
from pathlib import Path

import pytest

from tf_policy_dists.training.settings import hyperparameters, section
from tf_policy_dists.training.settings.behavior import TRAINER_TYPES, register_trainer_type
from tf_policy_dists.training.settings.file import load_settings, settings_as_yaml
from tf_policy_dists.training.settings.yaml_text import read_yaml

REAL_FILE = Path(__file__).parents[1] / "data" / "ml_agents.yaml"


def behavior(**keys):
    return load_settings({"behaviors": {"A": keys}}, defaults="mlagents").behaviors["A"]


def from_bytes(tmp_path, content):
    path = tmp_path / "settings.yaml"
    path.write_bytes(content)
    return load_settings(path)


def test_defaults_are_those_of_ml_agents():
    ppo, sac = behavior(), behavior(trainer_type="sac")
    assert (ppo.max_steps, ppo.time_horizon, ppo.summary_freq) == (500000, 64, 50000)
    assert (ppo.checkpoint_interval, ppo.keep_checkpoints) == (500000, 5)
    network = ppo.network_settings
    assert (network.normalize, network.hidden_units, network.num_layers) == (False, 128, 2)
    assert ppo.reward_signals.extrinsic.gamma == 0.99
    expected = {"batch_size": 1024, "buffer_size": 10240, "beta": 0.005, "epsilon": 0.2}
    expected |= {"lambd": 0.95, "num_epoch": 3, "learning_rate_schedule": "linear"}
    assert expected.items() <= ppo.hyperparameters.model_dump().items()
    expected = {"batch_size": 128, "buffer_size": 50000, "tau": 0.005, "init_entcoef": 1.0}
    expected |= {"steps_per_update": 1, "learning_rate_schedule": "constant"}
    assert expected.items() <= sac.hyperparameters.model_dump().items()


def test_a_real_file_with_defaults_anchors_and_loose_numbers():
    settings = load_settings(REAL_FILE)
    crawler, walker, ball = settings.behaviors.values()
    assert (crawler.max_steps, walker.max_steps, ball.max_steps) == (500_000, 30_000_000, 500_000)
    assert walker.time_horizon == 1000
    assert walker.hyperparameters.learning_rate == 3e-4
    assert (walker.network_settings.normalize, walker.network_settings.hidden_units) == (True, 512)
    assert ball.hyperparameters.steps_per_update == 10
    assert (settings.env_settings.num_envs, settings.env_settings.seed) == (2, 7)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("true", "yes").replace("false", "Off").encode(),
        lambda text: text.replace("5e5", '"5e5"').replace("20480", "20_480").encode(),
        lambda text: text.replace("\n", "\t\n").replace(": ", ":\t").encode("utf-16"),
        lambda text: f"\t# a note\n\t\n{text}".encode(),
        lambda text: json.dumps(read_yaml(REAL_FILE), indent="\t").encode(),
        lambda text: f"---\n# café\n{text}...\n".encode(),
        lambda text: text.replace(" ", "\xa0").replace("\n", "\xa0\n").encode(),
    ],
    ids=[
        "bom",
        "utf-16",
        "crlf",
        "yes-no",
        "quoted-numbers",
        "tabs",
        "tab-comment",
        "json",
        "markers",
        "no-break-spaces",
    ],
)
def test_the_way_a_file_was_saved_changes_nothing(tmp_path, save):
    assert from_bytes(tmp_path, save(REAL_FILE.read_text())) == load_settings(REAL_FILE)


def test_three_zeros_after_the_point_are_plain_outside_a_count(tmp_path):
    text = b"default_settings: {reward_signals: {extrinsic: {strength: 2.000}}}"
    assert from_bytes(tmp_path, text).default_settings.reward_signals.extrinsic.strength == 2


def test_the_record_that_ml_agents_writes_of_a_run_loads():
    record = {
        "default_settings": None,
        "behaviors": {
            "A": {
                "network_settings": {"memory": None, "deterministic": False},
                "reward_signals": {"extrinsic": {"network_settings": {"hidden_units": 128}}},
                **dict.fromkeys(["init_path", "self_play", "behavioral_cloning"]),
            }
        },
        "env_settings": {"env_path": None, "base_port": 5005, "seed": -1},
        "engine_settings": {"time_scale": 20},
        "environment_parameters": None,
        "checkpoint_settings": {"run_id": 7, "initialize_from": None, "inference": False},
        "torch_settings": {"device": None},
        "debug": False,
    }
    settings = load_settings(record, defaults="mlagents")
    assert settings.behaviors["A"] == behavior()
    assert settings.checkpoint_settings.run_id == "7"


@pytest.mark.parametrize("config", [REAL_FILE, None])
def test_written_settings_read_back_equal(tmp_path, config):
    settings = load_settings(config)
    assert from_bytes(tmp_path, settings_as_yaml(settings).encode()) == settings


def test_overrides_reach_every_behaviour_and_none_overrides_nothing():
    settings = load_settings(REAL_FILE, {"max_steps": "2e4"}, env_settings={"seed": None})
    assert {each.max_steps for each in settings.behaviors.values()} == {20000}
    assert settings.env_settings.seed == 7


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"hyperparameters": {"lerning_rate": 1}}, "A.hyperparameters: unknown key 'lerning_rate'"),
        ({"hyperparameters": {"lambda": 1}}, "Did you mean 'lambd'?"),
        ({"max_step": 1}, "Did you mean 'max_steps'?"),
        ({"hidden_units": 1}, "belongs under 'network_settings'"),
        ({"hyperparameters": {"tau": 0.1}}, "with trainer_type sac"),
        ({"self_play": {"window": 0}}, "A.self_play.window"),
        ({"self_play": {"windows": 1}}, "Did you mean 'window'?"),
        ({"trainer_type": "poca", "hyperparameters": {"shared_critic": True}}, "false for POCA"),
        ({"max_steps": 10.5}, "A.max_steps"),
        ({"max_steps": True}, "must be a number"),
        ({"max_steps": "500,000"}, "must be a number"),
        ({"max_steps": 0}, "greater than or equal to 1"),
        ({"hyperparameters": {"learning_rate": float("nan")}}, "learning_rate"),
        ({"hyperparameters": {"batch_size": 64, "buffer_size": 32}}, "must not exceed"),
        ({"network_settings": {"hidden_units": 1e9}}, "hidden_units: must be at most 65,536"),
        ({"network_settings": {"hidden_units": 4096, "num_layers": 999}}, "1,000,000,000 weights"),
        ({"network_settings": {"memory": {"memory_size": 1e9}}}, "memory_size: must be at most"),
        ({"hyperparameters": {"buffer_size": "1e12"}}, "buffer_size: must be at most 100,000,000"),
        ({"hyperparameters": {"num_epoch": 1e9}}, "num_epoch: must be at most"),
        ({"trainer_type": "sac", "hyperparameters": {"steps_per_update": 1e-9}}, "0.0001"),
        ({"evaluation": {"episodes": 1e9}}, "episodes: must be at most"),
        ({"max_steps": 10**30}, "max_steps: must be at most"),
        ({"keep_checkpoints": 0, "even_checkpoints": True}, "needs keep_checkpoints"),
        ({"stop_at_return": 1}, "belongs under 'evaluation'"),
        ({"hyperparameters": [1]}, "must be a block of keys"),
    ],
)
def test_a_fault_is_named(keys, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        behavior(**keys)


def test_a_key_that_only_tunes_the_run_gets_a_notice(caplog):
    behavior(threaded=True)
    assert "'threaded' has no effect" in caplog.text


def test_sac_says_that_it_has_no_use_for_a_time_horizon(caplog):
    behavior(trainer_type="sac")
    behavior(time_horizon=1000)
    assert "'time_horizon'" not in caplog.text
    behavior(trainer_type="sac", time_horizon=1000)
    assert "'time_horizon' has no effect on SAC" in caplog.text


def test_poca_inherits_the_default_hyperparameters_of_ppo():
    given = {"default_settings": {"hyperparameters": {"beta": 0.5}}}
    settings = load_settings(given | {"behaviors": {"A": {"trainer_type": "poca"}}})
    assert settings.behaviors["A"].hyperparameters.beta == 0.5


def test_self_play_is_off_unless_it_has_a_block():
    assert behavior(self_play=None) == behavior(self_play="no") == behavior()
    assert behavior(self_play={"window": 3}).self_play.window == 3


def laughs(levels):
    lines = [f"k{i}: &k{i} {{<<: [{', '.join([f'*k{i - 1}'] * 9)}]}}" for i in range(1, levels)]
    return "\n".join(["k0: &k0 {a: 1}", *lines]).encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "must hold keys"),
        (b"behaviors:\n\tA: {}", "line 2 is indented with a tab"),
        ("# café".encode("latin-1") + b"\ndebug: no", "Save it as UTF-8"),
        (b"env_settings: {num_envs: 1e6}", "num_envs: must be at most 16,384"),
        (b"env_settings: {num_envs: 1000, subprocesses: yes}", "at most 512"),
        (b"debug: false\ndebug: true", "lines 1 and 2 have the duplicate key 'debug'"),
        (b"a: &a {b: 1}\nc: {<<: *a, d: 1,\n  d: 2}", "lines 2 and 3 have the duplicate key 'd'"),
        (b"debug: !!python/object/apply:os.getcwd []", "constructor"),
        (b"default:\n  trainer_type: ppo", "'default_settings'"),
        (b"```yaml\ndebug: no\n```", "line 1, column 1:\n +```yaml"),
        (b"env_settings:\n  seed:1\n  num_envs: 2", "line 3"),
        (b"default_settings: {max_steps: 500.000}", "Write 500 or 500000"),
        (b"default_settings: {self_play: {team_change: 50.000}}", "Write 50 or 50000"),
        (rb'default_settings: {init_path: "results\run"}', "Windows path in single quotes"),
        ("checkpoint_settings: {run_id: \u201ca\u201d}".encode(), "typographic quotes"),
        (b"a: &a [*a]", "nests deeper"),
        (b"[" * 5000, "nests deeper"),
        (laughs(9), "expands to more"),
        (b"#" * 300_000, "limit"),
        (b'a: "' * 60_000, "as YAML"),
        (b"a: [" + b"1," * 120_000, "more than 30,000 keys and values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_is_refused_with_the_reason(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        from_bytes(tmp_path, content)


def test_which_entry_a_behaviour_gets():
    several = load_settings(REAL_FILE)
    assert several.for_behavior("Walker?team=1", False).max_steps == 30_000_000
    assert several.for_behavior("Other", True) == several.default_settings
    single = load_settings({"behaviors": {"3DBall": {"max_steps": 5}}})
    assert single.for_behavior("CartPole-v1", True).max_steps == 5
    with pytest.raises(ValueError, match="no entry for the behaviour 'Goalie'"):
        single.for_behavior("Goalie", False)


DEFAULTS = """
default_settings:
  network_settings: {hidden_units: 7, memory: {memory_size: 4}, head: {family: beta}}
  hyperparameters: {beta: 0.25}
  reward_signals: {extrinsic: {gamma: 0.5}}
  evaluation: {episodes: 3}
behaviors:
  A:
"""


@pytest.mark.parametrize(
    "block",
    [
        "",
        "network_settings:",
        "network_settings: {head: }",
        "hyperparameters:",
        "reward_signals:",
        "reward_signals: {extrinsic: }",
    ],
)
def test_an_empty_block_inherits_the_defaults(tmp_path, block):
    settings = from_bytes(tmp_path, f"{DEFAULTS}    {block}".encode())
    assert settings.behaviors["A"] == settings.default_settings


def test_null_turns_an_optional_block_off_and_the_record_keeps_it_off(tmp_path):
    text = f"{DEFAULTS}    {{network_settings: {{memory: null}}, evaluation: null}}"
    settings = from_bytes(tmp_path, text.encode())
    own = settings.behaviors["A"]
    assert (own.network_settings.memory, own.evaluation) == (None, None)
    assert own.network_settings.hidden_units == 7
    assert from_bytes(tmp_path, settings_as_yaml(settings).encode()) == settings


@pytest.mark.parametrize(("word", "meaning"), [("no", False), ("'Off'", False), ("YES", True)])
def test_a_heads_options_read_booleans_as_ml_agents_does(tmp_path, word, meaning):
    text = f"default_settings: {{network_settings: {{head: {{condition_sigma: {word}}}}}}}"
    head = from_bytes(tmp_path, text.encode()).default_settings.network_settings.head
    assert head["condition_sigma"] is meaning


@pytest.mark.parametrize("word", ["n", "flase"])
def test_another_word_for_a_heads_flag_is_not_taken_as_true(word):
    with pytest.raises(ValueError, match=f"tanh_squash must be true or false, not '{word}'"):
        behavior(network_settings={"head": {"tanh_squash": word}})


def test_a_heads_options_read_numbers_that_are_text():
    options = {"family": "beta", "low": ["-5.5", "1e-3"], "count": "3"}
    head = behavior(network_settings={"head": options}).network_settings.head
    assert head == {"family": "beta", "low": [-5.5, 0.001], "count": 3}
    with pytest.raises(ValueError, match="must be a number"):
        behavior(network_settings={"head": {"low": "-5,5"}})


@pytest.mark.parametrize("name", ["007", "1.10", "1e3", "true", "no", "0x1F", "2024-01-31", "1_0"])
def test_a_name_stays_as_it_was_typed(tmp_path, name):
    text = f"""
behaviors:
  {name}: {{init_path: {name}}}
checkpoint_settings: {{run_id: {name}, results_dir: {name}, initialize_from: {name}}}
"""
    settings = from_bytes(tmp_path, text.encode())
    assert set(settings.checkpoint_settings.model_dump(exclude={"inference"}).values()) == {name}
    assert settings.behaviors[name].init_path == name
    assert from_bytes(tmp_path, settings_as_yaml(settings).encode()) == settings


def test_what_ml_agents_accepts_is_accepted(tmp_path, caplog):
    text = b"""
default_settings:
  {keep_checkpoints: 0, framework: pytorch, threaded: off, network_settings: {deterministic: no}}
checkpoint_settings: {inference: no, force: no}
"""
    assert from_bytes(tmp_path, text).default_settings.keep_checkpoints == 0
    assert re.findall(r"'(\w+)' has no effect", caplog.text) == ["framework"]


def test_no_file_and_a_runs_own_record_get_no_notice(tmp_path, caplog):
    record = settings_as_yaml(load_settings(REAL_FILE))
    caplog.clear()
    load_settings(None)
    from_bytes(tmp_path, record.encode())
    assert not caplog.messages


def test_an_outside_algorithm_brings_its_own_hyperparameters(tmp_path, monkeypatch):
    class Hyperparameters(hyperparameters.Hyperparameters):
        momentum: section.Fraction = 0.9

    monkeypatch.setitem(TRAINER_TYPES, "mine", None)  # So that the entry is removed afterwards.
    register_trainer_type("mine", Hyperparameters)
    assert behavior(trainer_type="mine").hyperparameters.momentum == 0.9
    given = {"trainer_type": "mine", "hyperparameters": {"momentum": 0.5}}
    record = settings_as_yaml(load_settings({"default_settings": given}))
    assert from_bytes(tmp_path, record.encode()).default_settings.hyperparameters.momentum == 0.5
    with pytest.raises(ValueError, match="unknown key 'lambd'"):
        behavior(trainer_type="mine", hyperparameters={"lambd": 1})
