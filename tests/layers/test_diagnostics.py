import numpy as np
import pytest
import tensorflow as tf
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tf_policy_dists as tpd
from tests.checks import assert_close


def written(folder, write):
    """The value of each tag that `write` wrote, at step 7."""
    writer = tf.summary.create_file_writer(str(folder))
    with writer.as_default(step=7):
        write()
    writer.close()
    events = EventAccumulator(str(folder)).Reload()
    by_tag = {tag: events.Tensors(tag)[0] for tag in events.Tags()["tensors"]}
    assert {event.step for event in by_tag.values()} == {7}
    return {tag: tf.make_ndarray(event.tensor_proto) for tag, event in by_tag.items()}


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_a_squashed_gaussian_with_an_invalid_row(wrap, tmp_path):
    head = tpd.GaussianHead(1, tanh_squash=True, project=False)
    out = head(tf.constant([[1.0, 0.0], [2.0, 9.0], [np.nan, 0.0]]), deterministic=True)
    tags = written(tmp_path, wrap(lambda: tpd.write_diagnostics(head, out)))
    correction = np.mean(2 * np.log(np.cosh([1, 2])))
    expected = {
        "valid_share": 2 / 3,
        "mu": 1.5,
        "log_sigma": 1,
        "squash_correction": correction,
        "log_prob": stats.norm(0, np.exp([0, 2])).logpdf(0).mean() + correction,
        "entropy": np.mean(out["entropy"][:2]),
    }
    assert_close([tags[f"policy/{tag}"] for tag in expected], list(expected.values()))
    assert tags["policy/mu_histogram"][:, 2].sum() == 2


def test_each_part_of_a_composite_head(tmp_path):
    arm = (tpd.BetaHead(1), tpd.ClippedGaussianHead(2), tpd.DirichletHead(2))
    head = tpd.CompositeHead({"gear": tpd.MultiCategoricalHead([3]), "arm": arm})
    out = head(tf.zeros([2, 5, 4]))
    tags = written(tmp_path, lambda: tpd.write_diagnostics(head, out, 7, "actor"))
    assert_close(tags["actor/gear/entropy"], np.log(3))
    assert_close(tags["actor/gear/log_prob"], -np.log(3))
    assert_close([tags["actor/arm/0/alpha"], tags["actor/arm/2/concentration"]], 1 + np.log(2))
    assert tags["actor/arm/1/log_sigma"] == 0
    assert "actor/arm/1/squash_correction" not in tags


def test_wrong_arguments():
    head = tpd.GaussianHead(1)
    out = head(tf.zeros([1, 2]))
    with pytest.raises(TypeError, match="must be a head"):
        tpd.write_diagnostics(out, head)
    with pytest.raises(TypeError, match="dict that the head returned"):
        tpd.write_diagnostics(head, out["sample"])
