import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_policy_dists as tpd
from tests.checks import assert_close

PAIR = [[], [0]]


def test_outputs_are_conditioned_on_the_action():
    head = tpd.DependentCategoricalHead([2, 3], PAIR)
    mask = [np.ones(2), np.array([[1, 0, 1], [0, 1, 0]])]
    head.build([None, 4])
    head.embedding_kernel.assign(np.zeros([32, 3]))
    out = head(tf.zeros([2, 4]), action_mask=mask, given_action=np.array([[0, 2], [1, 1]]))
    assert_close(np.exp(out["log_probs"]), [[0.5, 0.5, 0.5, 0, 0.5], [0.5, 0.5, 0, 1, 0]])
    assert_close(np.exp(out["branch_log_probs"]), [[0.5, 0.5], [0.5, 1]])
    assert_close(out["sample_onehot"], [[1, 0, 0, 0, 1], [0, 1, 0, 1, 0]])


def test_embedding_learns_a_dependence_that_changes_with_the_state():
    # The second choice is the first XOR the state, so independent branches can reach only 1/4.
    head = tpd.DependentCategoricalHead([2, 2])
    states = tf.constant([[-1.0], [-1.0], [1.0], [1.0]])
    actions = tf.constant([[0, 0], [1, 1], [0, 1], [1, 0]])
    head.build(states.shape)
    optimizer = keras.optimizers.Adam(0.05)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            log_probs = head.distribution(head.compute_params(states)).log_prob(actions)
            loss = -tf.reduce_mean(log_probs)
        optimizer.apply(tape.gradient(loss, head.trainable_weights), head.trainable_weights)
        return log_probs

    assert np.exp([step() for _ in range(100)][-1]).min() > 0.45


def test_params_determine_the_distribution_without_built_weights():
    tables_only = tpd.DependentCategoricalHead([2, 3], PAIR, embedding_size=None)
    assert (tables_only.params_size, tables_only.mask_size) == (5, 8)
    assert_close(tables_only.distribution(tf.zeros(5)).entropy(), np.log(6))
    # Logits of 0, a context of 0, the embeddings 1 and -1, and a kernel of log(3) and 0.
    params = [0, 0, 0, 0, 0, 1, -1, np.log(3), 0]
    dist = tpd.DependentCategoricalHead([2, 2], embedding_size=1).distribution(params)
    assert_close(np.exp(dist.log_prob(dist.enumerate_support())), [3 / 8, 1 / 8, 1 / 4, 1 / 4])


def test_kl_from_stored_params():
    head, features = tpd.DependentCategoricalHead([2, 2], embedding_size=1), tf.zeros([3, 1])
    head.build(features.shape)
    head.embeddings.assign([[1], [-1]])
    head.embedding_kernel.assign([[np.log(3), 0]])
    old = head.distribution(head(features)["params"].numpy())
    head.embedding_kernel.assign([[0, 0]])
    new = head.distribution(head(features)["params"])
    assert_close(old.kl(new), 3 / 8 * np.log(3 / 2) + np.log(1 / 2) / 8)


def test_params_without_the_weights_are_refused():
    head = tpd.DependentCategoricalHead([2, 3], weights_in_params=False)
    params = head(tf.zeros([1, 4]))["params"]
    assert params.shape == (1, 5 + 32)
    with pytest.raises(ValueError, match="weights_in_params=True"):
        head.distribution(params)


def test_params_without_the_weights_serve_a_loaded_head_until_it_changes(tmp_path):
    head = tpd.DependentCategoricalHead([2, 2], embedding_size=1, weights_in_params=False)
    model = keras.Sequential([keras.Input((1,)), head])
    head.embeddings.assign([[1], [-1]])
    head.embedding_kernel.assign([[np.log(3), 0]])
    model.save(tmp_path / "head.keras")
    head = keras.saving.load_model(tmp_path / "head.keras").layers[-1]
    params = head(tf.zeros([1, 1]))["params"]
    in_graph = tf.function(lambda: head.distribution(params).log_prob([[0, 0]]))
    assert_close(head.distribution(params).log_prob([[0, 0]]), [np.log(3 / 8)])
    assert_close(in_graph(), [np.log(3 / 8)])
    head.embedding_kernel.assign([[0, 0]])
    assert np.isnan(in_graph())
    with pytest.raises(ValueError, match="weights_in_params=True"):
        head.distribution(params)


def test_many_branches_give_an_entropy_estimate():
    out = tpd.DependentCategoricalHead([10] * 4)(tf.zeros([1, 4]))
    assert "entropy" not in out
    assert_close(out["entropy_estimate"], [4 * np.log(10)], 0.1)


def test_bad_arguments():
    with pytest.raises(ValueError, match="at least two sizes"):
        tpd.DependentCategoricalHead([3])
    with pytest.raises(ValueError, match="`embedding_size` must be at least 1"):
        tpd.DependentCategoricalHead([3, 2], embedding_size=0)
    with pytest.raises(ValueError, match="within 16777216 entries"):
        tpd.DependentCategoricalHead([300] * 3, [[], [0], [0, 1]])
