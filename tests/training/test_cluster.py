import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tf_policy_dists as tpd
from tests.training.toy_tasks import Guess
from tf_policy_dists.training import cluster
from tf_policy_dists.training.cluster import Cluster

WORKER = """
import functools, hashlib, json, sys, tempfile
import numpy as np
import tensorflow as tf
import tf_policy_dists as tpd
from tests.training.demonstrations.writers import record, write_demo
from tests.training.toy_tasks import Aim, config

rank, actions = int(sys.argv[1]), []
episode_seeds = []
# One worker brings its own strategy, and the other leaves that to `train`.
strategy = tf.distribute.MultiWorkerMirroredStrategy() if rank else None
train = functools.partial(tpd.train, progress=False, strategy=strategy)

class OneSided(Aim):
    # Each worker meets only one of the two signs, so neither can learn the task alone.
    def observe(self):
        self.sign = 2 * rank - 1
        return super().observe() + 10

    def reset(self, *, seed=None, options=None):
        episode_seeds.extend([] if seed is None else [seed])
        return super().reset(seed=seed)

    def score(self, action):
        actions.append(float(action[0]))
        return super().score(action)

settings = config(network={"normalize": True}, max_steps=3072)
result = train(OneSided, settings)["OneSided"]
settings["default_settings"]["jit_compile"] = False
resumed = train(OneSided, settings, resume=True, export_dir=None)["OneSided"]
(normalizer,) = [layer for layer in result.model.layers if hasattr(layer, "variance")]
params = result.model({"observation": np.array([[9.0], [11.0]])})["params"]
actions, first_actions, digests = [], actions, {}

class Digest(tpd.Callback):
    def on_update(self, run, metrics):
        for name, variable in run.variables.items():
            digests[name] = hashlib.sha256(variable.numpy().tobytes()).hexdigest()

with tempfile.TemporaryDirectory() as folder:
    records = [record([10 + sign], continuous=[12 + sign]) for sign in (-1, 1) * 9]
    demos = {"demo_path": write_demo(folder + "/expert.demo", records, 1)}
    signals = {"gail": demos | {"use_vail": True}, "rnd": {"network_settings": {"normalize": True}}}
    settings = config(reward_signals=signals, behavioral_cloning=demos, max_steps=256)
    seeds_so_far = list(episode_seeds)
    train(OneSided, settings, run_id="signals", export_dir=None, callbacks=[Digest()])
print(json.dumps({
    "steps": result.steps,
    "actions": first_actions,
    "weights": [weight.tolist() for weight in result.model.get_weights()],
    "normalizer": [weight.item() for weight in normalizer.get_weights()],
    "resumed": [resumed.steps, [weight.tolist() for weight in resumed.model.get_weights()]],
    "episode_seeds": seeds_so_far,
    "means": params.numpy()[:, 0].tolist(),
    "with_signals": digests,
}))
"""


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


@pytest.mark.slow
def test_two_workers_train_and_resume_one_policy_and_only_the_chief_writes(tmp_path):
    jobs, workers = {"worker": free_addresses(2)}, []
    folders = [tmp_path / "chief", tmp_path / "other"]
    try:
        for rank, folder in enumerate(folders):
            folder.mkdir()
            variables = {
                "TF_CONFIG": json.dumps(
                    {"cluster": jobs, "task": {"type": "worker", "index": rank}}
                ),
                "PYTHONPATH": str(Path(__file__).parents[2]),
                "no_proxy": "127.0.0.1",
            }
            command = [sys.executable, "-c", WORKER, str(rank)]
            workers.append(
                subprocess.Popen(
                    command, cwd=folder, env=os.environ | variables, stdout=subprocess.PIPE
                )
            )
        chief, other = (json.loads(worker.communicate(timeout=600)[0]) for worker in workers)
    finally:
        for worker in workers:
            worker.kill()

    assert chief["steps"] == other["steps"] == len(chief["actions"]) + len(other["actions"]) == 3072
    assert chief["weights"] == other["weights"]
    assert chief["resumed"] == other["resumed"] == [3072, chief["weights"]]
    assert chief["with_signals"] == other["with_signals"]
    assert "rewards/gail/bottleneck/layer/beta" in chief["with_signals"]
    # Two workers, two starts, eight copies: none replays another's episodes.
    assert len({*chief["episode_seeds"], *other["episode_seeds"]}) == 2 * 2 * 8
    np.testing.assert_allclose(chief["normalizer"], [10, 1, 3072], rtol=1e-5)
    assert chief["means"][0] < -0.3 < 0.3 < chief["means"][1]
    # Before the first update the policies are all but equal, so shared noise would show here.
    assert abs(np.corrcoef(chief["actions"][:64], other["actions"][:64])[0, 1]) < 0.5
    assert (folders[0] / "saved_models/OneSided/1/saved_model.pb").exists()
    assert not list(folders[1].iterdir())
