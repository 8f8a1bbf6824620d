"""Arguments with fewer leading axes than the features."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tf_policy_dists as tpd

ONE_EACH = np.eye(3, dtype=np.float32)  # Row i allows only action i.
LOGITS = np.zeros([3, 3, 3], np.float32)
BITS = spaces.MultiBinary([1, 2])


@pytest.mark.parametrize(
    "make",
    [
        lambda: tpd.MultiCategorical(LOGITS, action_mask=ONE_EACH),
        lambda: tpd.MultiCategorical(LOGITS[:, :1], action_mask=ONE_EACH),
        lambda: tpd.MultiCategorical(LOGITS, [1, 2], [np.ones([3, 3, 1]), ONE_EACH[:, 1:]]),
        lambda: tpd.MultiCategorical(np.zeros([3, 3, 2, 3]), action_mask=ONE_EACH[:, None]),
        lambda: tpd.Bernoulli(LOGITS, ONE_EACH.astype(np.int8)),
        lambda: tpd.Bernoulli(LOGITS, [np.ones([3, 3, 2]), None, ONE_EACH[:, 1:]]),
        lambda: tpd.head_for_space(BITS)(LOGITS, action_mask=np.ones([3, 1, 2], np.int8)),
        lambda: tpd.DependentCategorical(LOGITS, [1, 2], [None, np.ones([3, 1, 2])], [[], [0]]),
        lambda: tpd.Gaussian(LOGITS, ONE_EACH),
        lambda: tpd.Gaussian(LOGITS, 0.0, True, low=-1.0, high=tf.constant(ONE_EACH)),
        lambda: tpd.ClippedGaussian(LOGITS, 0.0, low=-1.0, high=tf.constant(ONE_EACH)),
        lambda: tpd.StateDependentGaussian(LOGITS, ONE_EACH, ONE_EACH),
    ],
)
def test_rows_that_could_be_sequences_are_refused(make):
    with pytest.raises(ValueError, match="every leading axis"):
        make()


def test_masks_that_can_be_read_in_one_way_broadcast():
    def sample(sequences, mask):
        return tpd.MultiCategoricalHead([3])(LOGITS[:sequences], action_mask=mask)["sample"][..., 0]

    by_step = np.tile([0, 1, 2], [3, 1])
    assert np.array_equal(sample(3, ONE_EACH[:, None]), by_step.T)
    assert np.array_equal(sample(3, ONE_EACH[None]), by_step)
    assert np.array_equal(sample(2, ONE_EACH), by_step[:2])
    assert np.all(sample(3, ONE_EACH[2:]) == 2)


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, True])
def test_sizes_that_are_unknown_when_traced(xla):
    head = tpd.MultiCategoricalHead([3], project=False)
    specs = [tf.TensorSpec([None, None, 3]), tf.TensorSpec([None, 3])]
    sample = tf.function(lambda x, m: head(x, action_mask=m)["sample"], specs, jit_compile=xla)
    assert np.array_equal(sample(LOGITS[:2], ONE_EACH)[..., 0], [[0, 1, 2]] * 2)
    assert np.all(sample(LOGITS[:1], ONE_EACH[2:]) == 2)
    for logits in (LOGITS, LOGITS[:, :1]):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"every.leading.axis"):
            sample(logits, ONE_EACH)


def test_a_constant_mask_for_each_agent_serves_a_batch_of_any_size():
    head = tpd.MultiCategoricalHead([3], project=False)
    specs = [tf.TensorSpec([None, 3, 3])]
    sample = tf.function(lambda x: head(x, action_mask=tf.constant(ONE_EACH))["sample"], specs)
    assert np.array_equal(sample(LOGITS)[..., 0], [[0, 1, 2]] * 3)


def test_seeds_and_greedy_flags_belong_to_sequences():
    head, x = tpd.GaussianHead(1), np.zeros([3, 3, 2], np.float32)
    sample = head(x, seed=np.array([5, 5, 6]), deterministic=np.arange(3) == 2)["sample"].numpy()
    assert np.all(sample[0] == sample[1])
    assert np.all(sample[0])
    assert not np.any(sample[2])
