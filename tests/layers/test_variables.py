"""A head's variables can be read and set by name, also through a wrapper or a composite."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.checks import assert_close

THREE, GRID = spaces.Discrete(3), spaces.Box(-1, 1, (2, 2))
FEATURES = tf.ones([1, 3])


@pytest.mark.parametrize(
    ("space", "family", "options", "name"),
    [
        (THREE, "epsilon_greedy", {}, "epsilon"),
        (THREE, "gumbel_softmax", {}, "temperature"),
        (GRID, "deterministic", {"noise_sigma": 0.1}, "noise_sigma"),
        (GRID, "gaussian", {"condition_sigma": False}, "log_sigma"),
        (THREE, None, {}, "kernel"),
        (THREE, None, {}, "bias"),
    ],
)
def test_a_wrapper_shows_and_sets_its_heads_variable(space, family, options, name):
    head = tpd.head_for_space(space, family, **options)
    head.build(FEATURES.shape)
    variable = getattr(head.leaves()[0], name)
    setattr(head, name, np.full(variable.shape, 0.25))
    assert getattr(head, name) is variable
    assert np.all(variable.numpy() == 0.25)


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_a_traced_function_sees_a_new_epsilon(is_wrapped):
    wrapper = tpd.head_for_space(THREE, "epsilon_greedy", epsilon=0.3, project=False)
    head = wrapper if is_wrapped else wrapper.leaves()[0]
    probs = tf.function(lambda: head.distribution([0.0, 1.0, 0.0]).probs(), autograph=False)
    assert_close(probs(), [0.1, 0.8, 0.1])
    head.epsilon = 0
    assert_close(probs(), [0, 1, 0])


def test_a_composite_sets_every_part_and_reads_only_a_single_one():
    space = spaces.Dict(a=THREE, b=spaces.Tuple([THREE, GRID]))
    head = tpd.head_for_space(space, "epsilon_greedy")
    head.epsilon = 0.5
    assert [float(leaf.epsilon.numpy()) for leaf in head.leaves()[:2]] == [0.5, 0.5]
    assert head.parts["b"].epsilon is head.leaves()[1].epsilon
    with pytest.raises(AttributeError, match=r"2 parts.*head\.leaves\(\)"):
        _ = head.epsilon


@pytest.mark.parametrize("name", ["epsilon", "temperature"])
def test_a_wrapper_refuses_a_variable_that_no_part_has(name):
    head = tpd.head_for_space(THREE)
    assert head.temperature is None
    with pytest.raises(AttributeError, match=f"no variable `{name}`"):
        setattr(head, name, 0.5)


def test_a_value_set_through_a_wrapper_is_saved(tmp_path):
    model = keras.Sequential([keras.Input((3,)), tpd.head_for_space(THREE, "epsilon_greedy")])
    model.layers[-1].epsilon = 0.25
    model.save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").layers[-1].epsilon.numpy() == 0.25


@pytest.mark.parametrize(
    ("family", "name"),
    [
        (tpd.EpsilonGreedyHead, "epsilon"),
        (tpd.MultiCategoricalHead, "temperature"),
        (tpd.GumbelSoftmaxHead, "temperature"),
        (tpd.DeterministicHead, "noise_sigma"),
    ],
)
def test_setting_a_plain_heads_attribute_assigns_to_its_variable(family, name):
    head = family(3 if family is tpd.DeterministicHead else [3], **{name: 0.5})
    variable = getattr(head, name)
    setattr(head, name, 0.25)
    assert getattr(head, name) is variable
    assert np.all(variable.numpy() == 0.25)


def test_a_plain_head_keeps_other_values_as_attributes():
    head, shared = tpd.MultiCategoricalHead([3], temperature=0.5), keras.Variable(2.0)
    head.temperature, head.epsilon = shared, 0.2
    assert head.temperature is shared
    assert head.epsilon == 0.2


OUT_OF_RANGE = pytest.mark.parametrize(
    ("family", "name", "wrong"),
    [
        (tpd.EpsilonGreedyHead, "epsilon", [-0.1, 1.1, np.nan]),
        (tpd.MultiCategoricalHead, "temperature", [-0.1, 0.0, np.inf, np.nan]),
        (tpd.GumbelSoftmaxHead, "temperature", [-0.1, 0.0, np.inf, np.nan]),
        (tpd.DeterministicHead, "noise_sigma", [-0.1, np.inf, np.nan]),
    ],
)


def with_setting(family, name):
    size = 3 if family is tpd.DeterministicHead else [3]
    head = family(size, project=False, **{name: np.array(0.5)})
    head.build(FEATURES.shape)
    return head, getattr(head, name)


@OUT_OF_RANGE
def test_a_setting_out_of_range_is_refused(family, name, wrong, tmp_path):
    head, variable = with_setting(family, name)
    model, path = keras.Sequential([keras.Input((3,)), head]), tmp_path / "wrong.weights.h5"
    for value in wrong:
        variable.value.assign(value)
        model.save_weights(path)
        variable.assign(0.5)
        for change, *arguments in [
            (setattr, head, name, value),
            (setattr, tpd.CompositeHead([head]), name, tf.constant(value)),
            (variable.assign, np.array(value)),
            (variable.assign_add, value - 0.5),
            (head.set_weights, [np.array(value)]),
            (model.load_weights, path),
        ]:
            with pytest.raises(ValueError, match=f"`{name}` must be"):
                change(*arguments)
            assert variable.numpy() == 0.5


@OUT_OF_RANGE
def test_a_setting_that_a_graph_takes_out_of_range_makes_rows_invalid(family, name, wrong):
    head, variable = with_setting(family, name)
    assign = tf.function(variable.assign, [tf.TensorSpec([])], autograph=False)
    mask = None if head.mask_size is None else [0, 1, 1]
    for value in wrong:
        assign(value)
        for deterministic in (False, True):
            out = head(FEATURES, action_mask=mask, deterministic=deterministic)
            assert not out["valid"][0]
            assert np.isnan(out["total_log_probs"])
            assert np.all(np.isin(out["sample"], [1, 2]))


def test_a_setting_cannot_be_added_later():
    with pytest.raises(AttributeError, match="give it a first value"):
        tpd.MultiCategoricalHead([3]).temperature = 0.5
    with pytest.raises(AttributeError, match="give it a first value"):
        tpd.DeterministicHead(3).noise_sigma = 0.5
