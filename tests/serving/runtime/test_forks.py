"""Workers forked from a process that holds a policy, as under gunicorn's --preload."""

import json
import os

import numpy as np
import pytest
from scipy import stats

import tf_policy_dists as tpd
from tests.checks import run_python
from tests.serving import models

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")

# Prints the draws of each worker, and then of the parent. Odd workers load the file themselves.
SERVER = """
import json, os, signal, sys
import numpy as np, tf_policy_dists as tpd

def report(policy):
    for rows in (300, 1, 300):
        draws = policy.act(np.log([[1, 2, 5, 1, 1]] * rows), [1, 1, 1, 0, 1])
        if rows > 1:
            print(json.dumps(draws.tolist()), flush=True)

policy = tpd.load_policy(sys.argv[1])
policy.act(np.zeros(5), np.ones(5))
for worker in range(4):
    if os.fork() == 0:
        signal.alarm(300)
        report(tpd.load_policy(sys.argv[1]) if worker % 2 else policy)
        sys.exit()
    assert os.wait()[1] == 0
report(policy)
"""


def assert_workers_draw_independently(file):
    batches = [json.loads(line) for line in run_python("-c", SERVER, file).splitlines()]
    assert len({str(batch) for batch in batches}) == len(batches) == 10
    first_branch, second_branch = zip(*(action for x in batches for action in x), strict=True)
    counts = np.bincount(first_branch)
    assert stats.chisquare(counts, np.array([1, 2, 5]) / 8 * 3000).pvalue > models.SMALLEST_P_VALUE
    assert set(second_branch) == {1}


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".tflite", ".onnx"])
def test_workers_draw_independently_from_a_released_file(suffix):
    assert_workers_draw_independently(models.FORMAT_1 / f"policy{suffix}")


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "options"), [(".tflite", {}), (".onnx", {"noise_input": True})])
def test_workers_draw_independently_from_a_new_file(suffix, options, exports):
    assert_workers_draw_independently(exports(models.two_branches).path(suffix, **options))


def test_tensorflow_is_refused_in_a_worker_instead_of_hanging(monkeypatch, tmp_path):
    model = models.logits_model([3, 2])
    model.save(tmp_path / "policy.keras")
    saved, live = tpd.load_policy(models.FORMAT_1 / "saved_model"), tpd.PolicyModel(model)
    monkeypatch.setattr(os, "getpid", os.getppid)  # As a forked worker sees it: another process.
    for call in (
        lambda: saved.act([0] * 5, [1] * 5),
        lambda: saved.log_prob([0] * 5, [0, 0], [1] * 5),
        lambda: live.act([0] * 5, [1] * 5),
        lambda: tpd.load_policy(models.FORMAT_1 / "saved_model"),
        lambda: tpd.load_policy(tmp_path / "policy.keras"),
    ):
        with pytest.raises(RuntimeError, match=r"was forked.*without --preload"):
            call()
