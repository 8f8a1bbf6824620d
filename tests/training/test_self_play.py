"""Who learns, whom they play, how games are rated, and what survives a resume."""

import collections
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.training.duels import ASYMMETRIC, SYMMETRIC, Duel, Versions, duel_config, head_of
from tests.training.toy_tasks import STORED_RUNS, Guess, logged, saved
from tf_policy_dists.training.self_play import teams as self_play
from tf_policy_dists.training.settings.file import load_settings

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def symmetric(tmp_path_factory):
    """A run of 200 steps whose opponents are always snapshots."""
    folder, env, versions = tmp_path_factory.mktemp("duel"), Duel(), Versions()
    settings = duel_config(play_against_latest_model_ratio=0, keys={"summary_freq": 50})
    folders = {"results_dir": folder / "results", "export_dir": folder / "exports"}
    results = tpd.train(env, settings, callbacks=[versions], progress=False, **folders)
    return SimpleNamespace(folder=folder, env=env, versions=versions, results=results)


def test_the_teams_of_a_symmetric_game_share_a_run_a_folder_and_an_export(symmetric):
    assert list(symmetric.results) == ["X"]
    assert [x.name for x in symmetric.folder.glob("results/Duel/*/")] == ["X"]
    path = symmetric.results["X"].export_path
    assert path == symmetric.folder / "exports/Duel/1"
    latest = len(symmetric.versions.batches)
    assert tpd.load_policy(path).act(np.zeros(1, np.float32)) == latest


def test_only_the_latest_policy_on_the_learning_team_is_learned_from(symmetric):
    teams = []
    for _, version, steps in symmetric.versions.batches:
        # An action may have been taken just before the last update, and rewarded after it.
        assert set(steps.actions.tolist()) <= {version - 1, version}
        assert np.count_nonzero(steps.actions != version) <= 4
        teams += steps.inputs["observation"][:, 0].tolist()
    turns = np.diff([0, *(np.flatnonzero(np.diff(teams)) + 1)])
    # A step of the environment gives up to four agent steps.
    assert teams[0] == 0
    assert len(turns) >= 2
    assert all(64 <= steps < 68 for steps in turns)
    assert symmetric.env.resets == 3


def test_an_opponent_plays_each_game_with_one_snapshot_of_the_window(symmetric):
    versions_by_game, by_turn = collections.defaultdict(set), collections.defaultdict(set)
    for move in symmetric.env.moves:
        if move.team != move.resets % 2:
            versions_by_game[move.game].add(move.action)
            by_turn[move.resets].add(move.action)
    assert {len(versions) for versions in versions_by_game.values()} == {1}
    # Every second update is saved, and the window holds two.
    assert by_turn[0] <= {0, 2}
    assert min(by_turn[2]) > 2
    assert len(by_turn[2]) > 1


def test_elo_is_summarised_and_follows_the_results(train):
    # The one snapshot loses three games: 1/2, then at leads of 1 and of 1.997122.
    settings = duel_config(max_steps=3, play_against_latest_model_ratio=0, initial_elo=1000)
    settings["default_settings"]["summary_freq"] = 1
    train(Duel(lengths=[2]), settings)
    gains = np.cumsum([0.5, 1 / (1 + 10 ** (1 / 400)), 1 / (1 + 10 ** (1.997122 / 400))])
    state = saved("results/Duel")[0]["self_play"]
    assert state["elo"] == pytest.approx(1000 + gains[2], abs=1e-6)
    assert state["snapshot_elos"] == pytest.approx([1000 - gains[2]], abs=1e-6)
    elos = logged("results/Duel/X")["Self-play/ELO"]
    assert elos[2] == pytest.approx(1000 + gains[0], abs=1e-4)


def test_each_game_is_rated_against_the_snapshot_that_played_it(train, monkeypatch):
    env, rated = Duel(), []

    def note(player, opponents, score, share):
        (snapshot,) = [x for x in versions.runs["X"].window.snapshots if x.rating in opponents]
        rated.append(int(np.argmax(snapshot.weights.values[-1])))

    monkeypatch.setattr(self_play, "rate_game", note)
    settings = duel_config(
        max_steps=99, team_change=98, save_steps=16, window=9, play_against_latest_model_ratio=0
    )
    train(env, settings, callbacks=[versions := Versions()])
    moves = [move for move in env.moves if move.resets == 0 and move.team == 1]
    played = {move.game: move.action for move in moves}
    unfinished = collections.Counter(played.values()) - collections.Counter(rated)
    assert len(set(rated)) > 2
    assert not collections.Counter(rated) - collections.Counter(played.values())
    assert unfinished.total() <= 4


@pytest.mark.parametrize("trainer_type", ["ppo", "sac"])
def test_asymmetric_teams_take_turns_until_each_has_had_its_steps(train, trainer_type):
    settings = duel_config(trainer_type, max_steps=40, team_change=30, save_steps=10, window=9)
    settings["behaviors"] = {"Mouse": {"max_steps": 100, "self_play": {"window": 3}}}
    env, versions = Duel(ASYMMETRIC), Versions()
    results = train(env, settings, callbacks=[versions])
    assert 40 <= results["Cat"].steps < 44
    assert 100 <= results["Mouse"].steps < 104
    assert env.resets == 3  # Cat, Mouse, Cat, and Mouse for the rest.
    for name, _, steps in versions.batches:
        assert set(steps.inputs["observation"][:, 0]) == {name == "Mouse"}
    cat, mouse = (versions.runs[name].window for name in ("Cat", "Mouse"))
    assert len(cat.snapshots) > len(mouse.snapshots) == 3
    assert cat.rating.elo > 1200 > mouse.rating.elo
    # Cat's ratings went on changing after its last step.
    assert newest_header("results/Duel/Cat")["self_play"] == cat.state().model_dump()


@pytest.mark.parametrize("trainer_type", ["ppo", "poca"])
def test_three_teams_learn_in_the_order_of_their_numbers(train, trainer_type):
    env = Duel([f"X?team={team}" for team in range(3)], lengths=[3, 6])
    settings = duel_config(trainer_type, max_steps=70, team_change=16)
    train(env, settings, callbacks=[versions := Versions()])
    first_teams = [steps.inputs["observation"][0, 0] for *_, steps in versions.batches]
    assert first_teams == [0, 1, 2, 0]


def newest_header(folder):
    newest = max(Path(folder, "checkpoints").iterdir(), key=lambda path: int(path.name))
    return json.loads((newest / "checkpoint.json").read_text())


class NoteStart(Versions):
    def on_start(self, run):
        super().on_start(run)
        self.state = run.window.state().model_dump()
        self.snapshots = [int(np.argmax(x.weights.values[-1])) for x in run.window.snapshots]


@pytest.mark.parametrize("source", ["self_play_v2", "self_play_v2_second", "new"])
def test_the_window_the_ratings_and_the_counters_survive_a_resume(train, symmetric, source):
    stored = symmetric.folder / "results" if source == "new" else STORED_RUNS / source
    # Without the unfinished rollout, the updates hold only the steps that follow the resume.
    shutil.copytree(stored, "results", ignore=shutil.ignore_patterns("replay.npz"))
    header, arrays = saved("results/Duel")
    before, env, noted = header["self_play"], Duel(), NoteStart()
    biases = [x for name, x in arrays.items() if name.startswith("window/") and x.shape == (32,)]
    train(env, resume=True, max_steps=header["steps"] + 80, callbacks=[noted])
    assert noted.state == before
    assert noted.snapshots == [np.argmax(bias) for bias in biases]
    assert len(set(noted.snapshots)) == 2
    # Team 0 moves first, and is an opponent even before the learning team has appeared.
    assert before["learning_team"] == 1
    assert env.moves[0].action in noted.snapshots
    teams = np.concatenate([steps.inputs["observation"][:, 0] for *_, steps in noted.batches])
    steps_left = before["team_changed_at"] + 64 - header["steps"]
    assert steps_left <= teams.sum() < steps_left + 4
    assert teams[0] == 1


def test_the_keras_file_of_a_stored_self_play_checkpoint_plays_the_trained_policy():
    run = STORED_RUNS / "self_play_v2_second/Duel"
    (path,) = run.rglob("policy.keras")
    arrays = saved(run)[1]
    (bias,) = [x for name, x in arrays.items() if name.startswith("policy/") and x.shape == (32,)]
    assert tpd.load_policy(path).act(np.zeros(1, np.float32)) == np.argmax(bias) > 0


def test_a_checkpoint_that_lacks_a_snapshot_is_damaged(train):
    shutil.copytree(STORED_RUNS / "self_play_v2", "results")
    (path,) = Path("results").rglob("state.npz")
    arrays = saved("results/Duel")[1]
    np.savez(path, **{name: x for name, x in arrays.items() if not name.startswith("window/1")})
    with pytest.raises(ValueError, match=r"is damaged .*window/1"):
        train(Duel(), resume=True, max_steps=1000)


def test_in_inference_every_team_plays_the_trained_policy(train):
    shutil.copytree(STORED_RUNS / "self_play_v2", "results")
    env = Duel()
    results = train(env, resume=True, inference=True, max_steps=70)
    assert list(results) == list(SYMMETRIC)
    trained = np.argmax(head_of(results["X?team=1"].model).bias)
    assert trained > 0
    assert {(move.resets, move.action) for move in env.moves} == {(0, trained)}


@pytest.mark.parametrize("has_self_play", [True, False])
def test_a_new_run_takes_the_policy_of_a_self_play_run_but_not_its_window(train, has_self_play):
    shutil.copytree(STORED_RUNS / "self_play_v2", "results")
    env, settings = Duel(), duel_config(max_steps=8, play_against_latest_model_ratio=0)
    if not has_self_play:
        settings["default_settings"]["self_play"] = None
        with pytest.raises(ValueError, match="trained 'X' with `self_play`"):
            train(env, settings, resume=True)
    train(env, settings, run_id="new", initialize_from="Duel")
    (action,) = {move.action for move in env.moves}
    assert action > 0
    if has_self_play:
        assert len(saved("results/new")[0]["self_play"]["snapshot_elos"]) == 1
    else:
        with pytest.raises(ValueError, match=r"trained 'X\?team=0' without `self_play`"):
            train(env, duel_config(), run_id="new", resume=True)


def test_a_lesson_may_name_any_team_of_the_shared_behaviour(train):
    env, values = Duel(), []
    env.set_parameters = lambda samplers: values.append(str(samplers["size"]))
    criteria = {"behavior": "X?team=1", "measure": "progress", "threshold": 0.5}
    lessons = [
        {"value": 1, "completion_criteria": criteria | {"require_reset": True}},
        {"value": 2},
    ]
    settings = duel_config(max_steps=14) | {"behaviors": {"X": {}, "Other": {}}}
    train(env, settings | {"environment_parameters": {"size": {"curriculum": lessons}}})
    assert (values, env.resets) == (["1", "2"], 1)


def with_entries(**entries):
    return duel_config() | {"behaviors": entries}


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Guess(), duel_config(), "needs at least two teams"),
        (Duel(SYMMETRIC[:1]), duel_config(), r"only for \['X\?team=0'\], on team 0"),
        (Duel(ASYMMETRIC), with_entries(Mouse={"self_play": None}), r"only for \['Cat"),
        (Duel(sizes=(1, 2)), duel_config(), "share one policy, but their observation_space"),
        (Duel(), with_entries(X={}, **{"X?team=1": {"max_steps": 9}}), "settings differ"),
        (Duel(), duel_config(keys={"evaluation": {}}), "`evaluation` can't be combined"),
    ],
)
def test_a_set_up_that_cannot_work_is_refused_before_the_first_step(train, env, settings, message):
    with pytest.raises(ValueError, match=message):
        train(env, settings)
    assert isinstance(env, Guess) or env.resets == -1
    assert not Path("results").exists()


def test_an_evaluation_environment_is_refused(train):
    with pytest.raises(ValueError, match="`eval_env` can't be combined with `self_play`"):
        train(Duel(), duel_config(), eval_env=Duel())


@pytest.mark.parametrize("max_steps", [4, 1000])
def test_a_second_team_that_never_appears_is_an_error(train, monkeypatch, max_steps):
    monkeypatch.setattr(self_play, "STEPS_TO_APPEAR", 3)
    env = Duel(SYMMETRIC[:1])
    env.has_fixed_behaviors = False
    with pytest.raises(ValueError, match="needs at least two teams"):
        train(env, duel_config(max_steps=max_steps))
    assert len(env.moves) <= 8


def test_team_change_is_five_times_save_steps_by_default():
    settings = load_settings({"default_settings": {"self_play": {"save_steps": 7}}})
    assert settings.default_settings.self_play.team_change_steps == 35
