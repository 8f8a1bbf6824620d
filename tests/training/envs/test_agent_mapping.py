"""Which behaviour, team and group each agent of a game gets, and the set-ups that are refused."""

import pytest

from tests.training.envs.toy_games import Simultaneous
from tf_policy_dists.training.envs.games.agent_mapping import AgentMapping, default_behavior
from tf_policy_dists.training.envs.opening import open_environment
from tf_policy_dists.training.settings.file import load_settings, settings_as_yaml

AGENTS = ["red_0", "red_1", "blue_0", "blue_1"]
SELF_PLAY, POCA = {"self_play": {}}, {"trainer_type": "poca"}


def roles(agents=None, default=None, **settings):
    settings = load_settings({"agents": agents, "default_settings": default or {}, **settings})
    mapping = AgentMapping(settings, AGENTS, "game")
    found = [mapping.role(agent) for agent in AGENTS]
    groups = [None, *dict.fromkeys(role.group for role in found if role.group)]
    return [(role.behavior, role.team, groups.index(role.group)) for role in found]


def test_only_a_trailing_number_is_dropped():
    names = ["player_1", "a_1_22", "player1", "a_1b", 3]
    assert list(map(default_behavior, names)) == ["player", "a_1", "player1", "a_1b", "agent"]


def test_the_defaults():
    assert roles() == [("red", 0, 0)] * 2 + [("blue", 0, 0)] * 2
    assert roles(default=POCA) == [("red", 0, 1)] * 2 + [("blue", 0, 2)] * 2
    assert roles(default=SELF_PLAY) == [
        *(("red?team=0", 0, 0), ("red?team=1", 1, 0)),
        *(("blue?team=2", 2, 0), ("blue?team=3", 3, 0)),
    ]


@pytest.mark.parametrize(
    "sides", [({"team": 0}, {"team": 1}), ({"group": "left"}, {"group": "right"})]
)
def test_two_teams_of_one_behaviour_are_two_groups(sides):
    agents = {"*": {"behavior": "p"}, "red_*": sides[0], "blue_*": sides[1]}
    expected = [("p?team=0", 0, 1)] * 2 + [("p?team=1", 1, 2)] * 2
    assert roles(agents, POCA | SELF_PLAY) == expected


def test_a_default_team_is_no_one_elses():
    assert [team for _, team, _ in roles({"blue_*": {"team": 0}}, SELF_PLAY)] == [1, 2, 0, 0]
    assert roles(behaviors={"blue": SELF_PLAY})[1:3] == [("red", 0, 0), ("blue?team=1", 1, 0)]


def test_a_name_wins_over_patterns_in_any_order_and_the_settings_read_back(tmp_path):
    agents = {
        "red_0": {"behavior": "c", "group": False},
        "red_?**": {"behavior": "b"},
        "*": {"behavior": "a"},
    }
    assert roles(agents, POCA) == [("c", 0, 0), ("b", 0, 1), ("a", 0, 2), ("a", 0, 2)]
    settings = load_settings({"agents": agents})
    (tmp_path / "saved.yaml").write_text(settings_as_yaml(settings))
    assert load_settings(tmp_path / "saved.yaml").agents == settings.agents


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"agents": {"red": {"team": 1}}}, "'red' in the setting `agents` matches no agent"),
        ({"agents": {"red_0": {"teams": 1}}}, "Did you mean 'team'"),
        ({"agents": {"red_0": {"behavior": "a?team=1"}}}, "Give a team as `team`"),
        ({"agents": {"red_*": {"group": "g"}}}, "trains with ppo, which ignores groups"),
        ({"agents": {"*": {"group": "g"}}, "default": POCA}, "one behaviour and one team"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mapping_that_cannot_work_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        roles(**settings)


def test_an_entry_is_not_lent_to_another_behaviour_of_a_game_that_makes_up_its_agents():
    settings = load_settings({"default_settings": {}, "behaviors": {"ant": SELF_PLAY}})
    mapping = AgentMapping(settings, None, "game")
    assert [mapping.role(agent).behavior for agent in ("ant_0", "bee_0")] == ["ant?team=0", "bee"]


def test_settings_for_no_behaviour_get_a_notice(notices):
    roles(behaviors={"red_0": {}})
    assert "['red_0'] have no effect" in notices.text


def test_a_behaviour_without_settings_is_refused_before_any_step():
    with pytest.raises(ValueError, match="no entry for the behaviour 'blue'"):
        AgentMapping(load_settings({"behaviors": {"red": {}}}), AGENTS, "game").role("blue_0")


@pytest.mark.parametrize("default", [{}, SELF_PLAY])
def test_one_behaviour_with_two_spaces_is_refused_and_the_remedy_works(default):
    with open_environment(Simultaneous(["p_0", "p_1"], [{}], sizes={"p_1": 4})) as environment:
        with pytest.raises(ValueError, match=r"'p_0' and 'p_1' .* different action spaces"):
            environment.map_agents(load_settings({"default_settings": default}))
        environment.map_agents(load_settings({"agents": {"p_1": {"behavior": "other"}}}))
        assert {k: v.action_space.n for k, v in environment.behaviors.items()} == {
            "p": 3,
            "other": 4,
        }


def test_copies_with_different_spaces_are_refused():
    games = (Simultaneous("a", [{}], sizes={"a": size}) for size in (2, 3))
    with open_environment(games.__next__, 2) as env, pytest.raises(ValueError, match="All copies"):
        env.reset(0)


def test_an_evaluation_copy_has_the_same_mapping():
    with open_environment(lambda: Simultaneous(AGENTS, [{}])) as environment:
        environment.map_agents(load_settings({"agents": {"*": {"behavior": "p"}}}))
        assert list(environment.new_copy().behaviors) == ["p"]


def test_the_setting_is_refused_for_gymnasium():
    with open_environment("CartPole-v1") as env, pytest.raises(ValueError, match="is not one"):
        env.map_agents(load_settings({"agents": {"*": {"team": 1}}}))
