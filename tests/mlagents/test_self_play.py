"""Self-play on a `BaseEnv`, whose second team appears only when it first has to move."""

import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.mlagents.toy_env import ScriptedEnv, behavior_spec, decisions, endings
from tests.training.toy_tasks import config, saved

TEAMS = ("Duel?team=0", "Duel?team=1")
AREAS = 8


def remember_and_answer():
    """Each team in turn sees a sign, and at its next move must repeat it. The better one wins."""
    random, ended, blank = np.random.default_rng(0), {}, np.zeros((AREAS, 1))
    ids = {name: np.arange(AREAS) + AREAS * team for team, name in enumerate(TEAMS)}
    while True:
        signs, right = {name: random.choice([-1, 1], (AREAS, 1)) for name in TEAMS}, {}
        for seen in (signs, dict.fromkeys(TEAMS, blank)):
            for name in TEAMS:
                steps = {team: (None, last) for team, last in ended.items()}
                steps[name] = decisions(ids[name], [seen[name]]), ended.get(name)
                actions, ended = (yield steps), {}
                right[name] = (2 * actions[name].discrete - 1 == signs[name])[:, 0]
        lead = right[TEAMS[0]] * 1.0 - right[TEAMS[1]]
        for name, sign in zip(TEAMS, (1, -1), strict=True):
            ended[name] = endings(ids[name], [blank], sign * lead)


@pytest.mark.slow
@pytest.mark.parametrize("trainer_type", ["ppo", "sac", "poca"])
def test_a_policy_with_memory_learns_to_beat_its_past(trainer_type, tmp_path):
    network = {"normalize": True, "memory": {"memory_size": 16, "sequence_length": 2}}
    self_play = {"save_steps": 500, "team_change": 400, "swap_steps": 50}
    settings = config(trainer_type, network, gamma=0.9, self_play=self_play)
    settings["env_settings"] = {"seed": 0}
    env = ScriptedEnv(dict.fromkeys(TEAMS, behavior_spec(branches=(2,))), remember_and_answer)
    folders = {"results_dir": tmp_path, "export_dir": None}
    (result,) = tpd.train(env, settings, run_id="duel", progress=False, **folders).values()

    state = saved(tmp_path / "duel")[0]["self_play"]
    assert state["elo"] > state["snapshot_elos"][0] + 10
    policy = tpd.PolicyModel(result.model)
    policy.act(np.array([[-1], [1]], np.float32), [True, True], deterministic=True)
    answers = policy.act(np.zeros((2, 1), np.float32), [True, True], deterministic=True)
    assert answers.tolist() == [[0], [1]]
