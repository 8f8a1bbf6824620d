"""Two workers on the loopback interface. What they run is in two_workers.py."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tf_policy_dists as tpd
from tests.training.test_ratings import elo_after
from tests.training.toy_tasks import Guess
from tf_policy_dists.training import cluster
from tf_policy_dists.training.cluster import Cluster


def free_addresses(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    addresses = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
    for listener in listeners:
        listener.close()
    return addresses


@pytest.mark.parametrize("error", [tf.errors.UnavailableError, tf.errors.AbortedError])
def test_a_lost_worker_is_named_as_the_cause(train, monkeypatch, error):
    def broken_exchange(tensor):
        raise error(None, None, "Socket closed, or a heartbeat missed")

    pair = Cluster()
    pair.size, pair._sum = 2, broken_exchange
    monkeypatch.setattr("tf_policy_dists.training.train.Cluster", lambda strategy: pair)
    with pytest.raises(ConnectionError, match="Another worker has stopped"):
        train(Guess)


@pytest.mark.parametrize("task", ["evaluator", "ps"])
def test_a_task_that_does_not_train_is_refused(train, monkeypatch, task):
    jobs = {"worker": ["127.0.0.1:1"], task: ["127.0.0.1:2"]}
    monkeypatch.setenv(
        "TF_CONFIG", json.dumps({"cluster": jobs, "task": {"type": task, "index": 0}})
    )
    # Without the cache, and with no strategy to make, nothing can connect to those addresses.
    monkeypatch.setattr(
        cluster, "_strategy_from_environment", cluster._strategy_from_environment.__wrapped__
    )
    monkeypatch.setattr(tf.distribute, "MultiWorkerMirroredStrategy", type("Unmade", (), {}))
    with pytest.raises(ValueError, match=f"the task '{task}'"):
        train(Guess)
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_beta_policy_splits_no_bool_tensor_because_a_gpu_cannot():
    head = tpd.BetaHead(2)
    head.build((None, 4))

    def act_and_score(params):
        beta = head.distribution(params)
        return beta.raw_log_prob(beta.draw(seed=0).raw_sample), beta.entropy()

    traced = tf.function(act_and_score, autograph=False).get_concrete_function(tf.ones((3, 4)))
    splits = [op for op in traced.graph.get_operations() if op.type in ("Split", "SplitV")]
    assert splits
    assert tf.bool not in [op.get_attr("T") for op in splits]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The workers share no disk."""
    return [tmp_path_factory.mktemp(name) for name in ("chief", "other")]


@pytest.fixture(scope="module")
def results(folders):
    """For each scenario, the chief's result and the other worker's."""
    jobs, workers = {"worker": free_addresses(2)}, []
    try:
        for rank, folder in enumerate(folders):
            task = {"type": "worker", "index": rank}
            variables = os.environ | {
                "TF_CONFIG": json.dumps({"cluster": jobs, "task": task}),
                "PYTHONPATH": str(Path(__file__).parents[2]),
                "no_proxy": "127.0.0.1",
            }
            command = [sys.executable, "-m", "tests.training.two_workers", str(rank)]
            workers.append(
                subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.PIPE)
            )
        chief, other = (json.loads(worker.communicate(timeout=600)[0]) for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
    return {name: (chief[name], other[name]) for name in chief}


@pytest.mark.slow
def test_two_workers_train_and_resume_one_policy_and_only_the_chief_writes(results, folders):
    chief, other = results["ppo"]
    assert chief["steps"] == other["steps"] == [3072, 3072]
    assert len(chief["actions"]) + len(other["actions"]) == 3072
    assert len({*chief["weights"], *other["weights"]}) == 1
    # Two workers, two starts, eight copies: none replays another's episodes.
    assert len({*chief["seeds"], *other["seeds"]}) == 2 * 2 * 8
    np.testing.assert_allclose(chief["normalizer"], [10, 1, 3072], rtol=1e-5)
    assert chief["means"][0] < -0.3 < 0.3 < chief["means"][1]
    # Before the first update the policies are all but equal, so shared noise would show here.
    assert abs(np.corrcoef(chief["actions"][:64], other["actions"][:64])[0, 1]) < 0.5
    assert (folders[0] / "saved_models/OneSided/1/saved_model.pb").exists()
    assert not list(folders[1].iterdir())


@pytest.mark.slow
def test_reward_signals_stay_equal(results):
    chief, other = results["signals"]
    assert chief == other
    assert "rewards/gail/bottleneck/layer/beta" in chief["last"]["Aim"]["variables"]


@pytest.mark.slow
def test_poca_learns_though_the_groups_differ_and_one_grows(results):
    chief, other = results["poca"]
    assert chief == other
    assert chief["odds"] > 4


@pytest.mark.slow
def test_self_play_stays_equal_through_a_lesson_a_resume_and_a_request_to_stop(results):
    chief, other = results["symmetric"]
    assert chief == other
    last, resumed = chief["last"]["X"], chief["resumed"]
    # Of 120 steps, a team has 64. The lesson and the change of teams each reset the game.
    assert (last["learning_team"], last["team_changes"], chief["resets"]) == (1, 1, 2)
    assert len(last["snapshot_elos"]) == 2
    assert resumed["first"]["X"] == last
    # The request comes after one update of 16 to 20 steps, and counts at the next.
    assert 32 <= resumed["last"]["X"]["steps"] - last["steps"] <= 40


@pytest.mark.slow
def test_elo_counts_the_games_of_both_workers(results):
    chief, other = results["elo"]
    assert chief["games"] > other["games"] > 0
    expected = elo_after([1] * (chief["games"] + other["games"]))
    assert chief["last"]["X"]["elo"] == other["last"]["X"]["elo"] == pytest.approx(expected)


@pytest.mark.slow
def test_two_policies_take_turns_though_they_appear_in_another_order_on_each_worker(results):
    chief, other = results["asymmetric"]
    assert chief == other
    assert chief["resumed"]["first"] == chief["last"]
    for name in ("Cat", "Mouse"):
        assert chief["last"][name]["steps"] >= 40
        assert chief["last"][name]["variables"] != chief["first"][name]["variables"]
    assert chief["last"]["Cat"]["elo"] > 1200 > chief["last"]["Mouse"]["elo"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("sac", "SAC can't run on several workers.* Use PPO"),
        ("two behaviours", "'a' and 'b' would learn at once.* unset TF_CONFIG"),
        ("other settings", "batch_size is 64 on the chief and 32 on worker 1"),
        ("the chief's run exists", "FileExistsError.* --resume"),
        ("an early crash", "EnvironmentDiedError.*ZeroDivisionError"),
        ("a crash", "ZeroDivisionError"),
    ],
)
def test_every_worker_is_told_the_cause(results, case, message):
    for errors in results["refusals"]:
        assert re.search(message, errors[case])


@pytest.mark.slow
def test_the_chief_saves_when_another_worker_fails(results):
    chief, _ = results["refusals"]
    assert re.match(r"ConnectionError.*Worker 1.*\nA checkpoint is saved", chief["a crash"])


@pytest.mark.slow
def test_a_users_compiled_step_keeps_the_workers_equal(results):
    chief, other = results["a2c"]
    assert chief == other
    bias = "policy/dense/bias"
    assert chief["first"]["A"]["variables"][bias] != chief["last"]["A"]["variables"][bias]
