import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy import special

import tf_policy_dists as tpd
from tests.checks import assert_close, assert_same_structure
from tests.layers.shared.suite import flat, spread_weights

F, E = 5, 3


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def built(head):
    head([normal(1, F), normal(1, 2, E)])
    spread_weights(head)
    return head


def scores_of(head, query, candidates):
    keys = np.float64(query) @ head.kernel.numpy() + head.bias.numpy()
    return (keys[..., None, :] * candidates).sum(-1) / np.sqrt(E)


def gradients(head, inputs, **arguments):
    """The head's output, and the gradients of a loss by its weights, query and candidates."""
    inputs = list(map(tf.convert_to_tensor, inputs))
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        out = head(inputs, **arguments)
        loss = out["total_log_probs"][..., 0] + out.get("entropy", out.get("entropy_estimate"))
    return out, tape.gradient(loss, [*(weight.value for weight in head.trainable_weights), *inputs])


def test_outputs_of_one_place():
    head, query, candidates = built(tpd.PointerHead()), normal(4, F), normal(4, 7, E)
    out, scores = head([query, candidates]), scores_of(head, query, candidates)
    assert_close(out["params"], scores)
    assert_close(out["log_probs"], special.log_softmax(scores, -1))
    assert_close(out["sample_onehot"], np.eye(7)[out["sample"][:, 0]])
    assert out["sample"].dtype == tf.int64
    assert head.describe_actions() == {"type": "MultiDiscrete", "nvec": [None]}


@pytest.mark.parametrize("rows", [(2, 1), (1, 1), (1, 3)])
def test_rows_share_a_list(rows):
    head, query, shared = built(tpd.PointerHead()), normal(2, 3, F), normal(*rows, 4, E)
    out, (*got, by_shared) = gradients(head, [query, shared], seed=0)
    assert_close(out["params"], scores_of(head, query, shared))
    *expected, by_copy = gradients(head, [query, np.broadcast_to(shared, (2, 3, 4, E))], seed=0)[1]
    assert_same_structure(got, expected)
    assert_close(
        by_shared, np.sum(by_copy, tuple(np.flatnonzero(np.equal(rows, 1))), keepdims=True)
    )


@pytest.mark.parametrize("units", [(2,), (3, 2)])
@pytest.mark.parametrize("per_unit", [False, True])
def test_a_rows_list_is_shared_with_its_keras_mask(units, per_unit, compiled):
    pointer, query, lists = built(tpd.PointerHead()), normal(2, *units, F), normal(2, 4, E)
    lists[0, 2:] = lists[1, 0] = 0
    head = tpd.PerUnitHead(pointer, len(units)) if per_unit else pointer
    present = {"present": np.ones([2, *units], bool)} if per_unit else {}
    masking = keras.layers.Masking()
    out = compiled(lambda x: head([query, masking(x)], **present))(lists)
    copies = lists.reshape(2, *[1] * len(units), 4, E)
    scores = np.where(copies.any(-1), scores_of(pointer, query, copies), -np.inf)
    assert_close(np.exp(out["log_probs"]), special.softmax(scores, -1))


def test_a_shared_candidate_may_hold_nan_if_every_step_masks_it():
    shapes = {"query": (2, F), "items": (None, E), "action_mask": (2, None)}
    inputs = {name: keras.Input(shape, name=name) for name, shape in shapes.items()}
    out = tpd.PointerHead()([inputs["query"], inputs["items"]], inputs["action_mask"])
    policy, items = tpd.PolicyModel(keras.Model(inputs, out)), normal(3, 4, E)
    items[:, 3] = np.nan
    observation, mask = {"query": normal(3, 2, F), "items": items}, np.eye(4)[[[0, 2]] * 3]
    assert policy.act(observation, mask).tolist() == [[[0], [2]]] * 3
    mask[1, 0, 3] = 1
    with pytest.raises(ValueError, match="NaN"):
        policy.act(observation, mask)


@pytest.mark.parametrize("rows", [(2,), (2, 1)])
def test_a_shared_list_is_not_copied(rows):
    head = tpd.PointerHead()
    specs = [tf.TensorSpec([2, 50, F]), tf.TensorSpec([*rows, 1000, 64])]
    step = tf.function(lambda inputs: gradients(head, inputs)[1], autograph=False)
    tensors = [
        x for op in step.get_concrete_function(specs).graph.get_operations() for x in op.outputs
    ]
    assert max(x.shape.num_elements() or 0 for x in tensors) == 2 * 1000 * 64


@pytest.mark.parametrize("top_k", [1, 3])
def test_a_masked_candidate_may_hold_anything(top_k, compiled):
    head, query, candidates = built(tpd.PointerHead(top_k)), normal(3, F), normal(3, 4, E)
    mask = np.array([[1, 1, 0, 1], [0, 1, 0, 1], [0, 0, 0, 0]], bool)
    broken = np.where(mask[..., None], candidates, np.float32([np.nan, np.inf, 1]))
    run = compiled(lambda x: gradients(head, [query, x], action_mask=mask, seed=0))
    (out, got), (clean, expected) = run(broken), run(candidates)
    assert_same_structure(got, expected)
    assert_same_structure(out, clean | {"params": np.where(mask, clean["params"], 0)})
    assert out["valid"].numpy().tolist() == [True, True, False]


def test_a_second_gradient_through_a_compiled_call():
    head, inputs = built(tpd.PointerHead()), [normal(1, F), normal(1, 4, E)]
    log_prob = tf.function(lambda: head(inputs, seed=0)["total_log_probs"], jit_compile=True)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            value = log_prob()
        slope = inner.gradient(value, head.bias.value)[0]
    # A softmax's Hessian is minus the covariance of the features.
    probs = special.softmax(scores_of(head, *inputs)[0])
    covariance = np.cov(inputs[1][0].T, aweights=probs, bias=True) / E
    assert_close(outer.gradient(slope, head.bias.value), -covariance[0])


def test_a_keras_mask_on_the_candidates_marks_padding():
    query, ids = keras.Input((F,)), keras.Input((None,), dtype="int32")
    embed, head = keras.layers.Embedding(9, E, mask_zero=True), tpd.PointerHead(2)
    model = keras.Model([query, ids], head([query, embed(ids)], deterministic=True))
    spread_weights(model)
    queries, lists = normal(3, F), np.array([[4, 0, 7], [0, 5, 0], [0, 0, 0]])
    expected = head([queries, embed.embeddings.numpy()[lists]], lists > 0, deterministic=True)
    for out in (model([queries, lists]), model.predict([queries, lists], verbose=0)):
        assert np.isfinite(flat(out)).all()
        for key in ("sample", "total_log_probs", "valid"):
            assert_close(out[key], expected[key])
        # The padding is in `params`, so a learner needn't store it.
        assert_close(head.distribution(out["params"]).deterministic_sample(), expected["sample"])


def test_cloning_says_that_a_target_is_padding():
    query, ids = keras.Input((F,), name="query"), keras.Input((None,), dtype="int32", name="ids")
    out = tpd.PointerHead()([query, keras.layers.Embedding(9, E, mask_zero=True)(ids)])
    policy = tpd.PolicyModel(keras.Model({"query": query, "ids": ids}, out))
    policy.compile("adam")
    with pytest.raises(ValueError, match=r"for a pointer.*padding"):
        policy.evaluate(
            {"query": normal(2, F), "ids": np.array([[4, 0]] * 2)}, np.int64([[1], [-1]])
        )


def test_a_keras_mask_on_scores_marks_padding_and_does_not_pass_on():
    class Scores(keras.layers.Layer):
        def call(self, items):
            return items[..., 0]

        def compute_mask(self, inputs, previous_mask):
            return previous_mask

    class HasMask(keras.layers.Layer):
        def call(self, inputs, mask=None):
            return tf.constant(mask is not None)

    items = keras.layers.Masking()(np.float32([[[-1], [0], [-1]]]))
    out = tpd.PointerHead(project=False)(Scores()(items))
    assert_close(np.exp(out["log_probs"]), [[0.5, 0, 0.5]])
    assert not HasMask()(out["total_log_probs"])


@pytest.mark.parametrize(
    ("inputs", "project", "message"),
    [
        (normal(2, 4), True, r"head\(\[query, candidates\]\).*project=False"),
        ([normal(2, F), normal(2, 4, E)], False, "takes one tensor"),
        ([normal(2, F), normal(4, E)], True, r"candidates\[None\]"),
        ([normal(2, F), normal(3, 4, E)], True, r"leading axes of the query, \(2,\)"),
        ([normal(2, 4, E), normal(2, F)], True, "`candidates` must"),
    ],
)
def test_wrong_inputs(inputs, project, message):
    head = tpd.PointerHead(project=project)
    with pytest.raises(ValueError, match=message):
        head(inputs)
    head([normal(2, F), normal(2, 4, E)] if project else normal(2, 4))
    with pytest.raises(ValueError, match=message):
        head(inputs)


def test_wrong_arguments():
    with pytest.raises(ValueError, match="`top_k` must be at least 1"):
        tpd.PointerHead(0)
    head = built(tpd.PointerHead())
    with pytest.raises(ValueError, match="`candidates` must have width 3"):
        head([normal(2, F), normal(2, 4, E + 1)])
    with pytest.raises(ValueError, match=r"action\[..., None\]"):
        head([normal(2, F), normal(2, 4, E)], given_action=np.array([0, 1]))
    with pytest.raises(TypeError, match="to_tensor"):
        head([normal(2, F), tf.RaggedTensor.from_row_lengths(normal(3, E), [1, 2])])
    with pytest.raises(ValueError, match="same `project`"):
        tpd.CompositeHead([tpd.PointerHead(), tpd.PointerHead(project=False)])
    with pytest.raises(ValueError, match=r"CompositeHead.*head\(\[query, candidates\]\)"):
        tpd.CompositeHead([tpd.PointerHead(), tpd.GaussianHead(1)])(normal(2, F))


def test_type_and_targets_in_one_trace():
    kind, first, second = tpd.MultiCategoricalHead([2]), tpd.PointerHead(), tpd.PointerHead(2)
    head = built(tpd.CompositeHead({"a": first, "kind": kind, "z": (second,)}))

    @tf.function(input_signature=[*map(tf.TensorSpec, [[None, F], [None, None, E], [None, None]])])
    def run(query, candidates, mask):
        masks = {"a": mask, "z": (mask,)}
        out = head([query, candidates], action_mask=masks)
        return out, head.distribution(out["params"], masks).log_prob(out["sample"])

    for size in (0, 2, 6):
        query, candidates = normal(3, F), normal(3, size, E)
        mask = np.float32(np.arange(size) > np.zeros([3, 1]))
        out, rescored = run(query, np.where(mask[..., None], candidates, np.nan), mask)
        scores = [scores_of(part, query, candidates) * mask for part in (first, second)]
        logits = kind(query)["params"]
        assert_close(out["params"], np.concatenate([scores[0], logits, scores[1]], -1))
        assert_close(rescored, out["total_log_probs"][:, 0])
        assert out["valid"].numpy().tolist() == [size > 0] * 3
    with pytest.raises(ValueError, match=r"width 2 \+ 2 \* N"):
        head.distribution(normal(3, 5))


def test_an_alternative_with_no_candidate_is_never_chosen():
    head = tpd.ParameterizedHead([tpd.PointerHead(), tpd.GaussianHead(1)])
    query = normal(40, F)
    for candidates, mask in [
        (normal(40, 0, E), None),
        (keras.layers.Masking()(np.zeros([40, 2, E], np.float32)), None),
        (normal(40, 2, E), (np.zeros([40, 2]), None)),
    ]:
        out = head([query, candidates], action_mask=mask)
        assert out["valid"].numpy().all()
        assert (out["sample"][0].numpy() == 1).all()


@pytest.mark.parametrize("project", [True, False])
def test_a_nested_pointer_takes_scores(project):
    kind = tpd.MultiCategoricalHead([2], project=project)
    target = tpd.head_for_space(spaces.Discrete(4), tpd.PointerHead(project=False))
    head, query, scores = tpd.CompositeHead([kind, target]), normal(3, 2), normal(3, 4)
    out = head([query, scores], deterministic=True)
    assert_close(out["params"], np.concatenate([kind(query)["params"], scores], -1))
    assert_close(out["sample"][1], scores.argmax(-1))
    with pytest.raises(ValueError, match=r"head\(\[query, scores\]\)"):
        head(out["params"])
    lone = tpd.head_for_space(spaces.Discrete(4), tpd.PointerHead(project=False))
    assert_close(lone(scores, deterministic=True)["sample"], scores.argmax(-1))


def test_a_masked_nan_stays_out_of_the_params_of_nested_units():
    target = tpd.head_for_space(spaces.Discrete(3), tpd.PointerHead(project=False))
    parts = tpd.MultiCategoricalHead([2], project=False), target
    logits, scores = normal(1, 2, 2, 2), np.tile(np.float32([1, np.nan, 2]), [1, 2, 2, 1])
    head = tpd.PerUnitHead(tpd.PerUnitHead(parts))
    out = head([logits, scores], action_mask=(None, np.isfinite(scores)))
    assert_close(out["params"], np.concatenate([logits, np.nan_to_num(scores)], -1))


def test_a_discrete_space_takes_a_pointer():
    head = built(tpd.head_for_space(spaces.Discrete(4, start=10), family=tpd.PointerHead()))
    query, candidates = normal(3, F), normal(3, 4, E)
    out = head([query, candidates], action_mask=np.int8([0, 1, 1, 1]), deterministic=True)
    assert_close(out["sample"], 11 + scores_of(head, query, candidates)[:, 1:].argmax(-1))


@pytest.mark.parametrize("how", ["eager", "graph", pytest.param("xla", marks=pytest.mark.slow)])
def test_more_candidates_than_the_space_has_values_are_refused(how):
    head = tpd.head_for_space(spaces.Discrete(3), tpd.PointerHead(project=False))

    def greedy(scores):
        return head(scores, deterministic=True)["sample"]

    if how != "eager":
        greedy = tf.function(greedy, [tf.TensorSpec([None, None])], jit_compile=how == "xla")
    for count in (2, 3):
        assert_close(greedy(normal(5, count)), normal(5, count).argmax(-1))
    with pytest.raises((ValueError, tf.errors.OpError), match=r"at most 3|too_many_candidates"):
        greedy(normal(5, 4))


@pytest.mark.parametrize("rows", [(2,), (2, 1), (2, 3)])
def test_units_point_at_lists_with_nan(rows):
    head, query, lists = tpd.PerUnitHead(tpd.PointerHead()), normal(2, 3, F), normal(*rows, 4, E)
    shared = lists.reshape(2, -1, 4, E)
    shared[:, :, 3] = shared[:, 2:] = query[:, 2] = np.nan
    mask, present = np.array([[[1, 1, 1, 0]]]), np.array([[True, True, False]] * 2)
    out, by_input = gradients(head, [query, lists], action_mask=mask, present=present)
    log_probs = special.log_softmax(scores_of(head, query, shared)[:, :2, :3], -1)
    chosen = np.take_along_axis(log_probs, out["sample"].numpy()[:, :2], -1)
    assert_close(out["total_log_probs"], chosen.sum(1))
    assert all(np.isfinite(each).all() for each in [flat(out), *by_input])
