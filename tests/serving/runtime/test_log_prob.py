"""`log_prob`, against SciPy and against the log-probs that actions had when they were drawn."""

import keras
import numpy as np
import pytest
from gymnasium import spaces
from scipy import special, stats

import tf_policy_dists as tpd
from tests.checks import ROOT, assert_close
from tests.serving import models

# The log-prob of an action that the policy can't take.
IMPOSSIBLE = np.float32(-1e30)
LOGITS = np.float32([1, 5, 3, 2, 0])
MASK = [1, 0, 1, 1, 1]


@pytest.fixture(scope="module", params=["format_1", "keras"])
def policy(request, tmp_path_factory):
    """Two branches, of 3 and 2 actions, whose logits are the observation."""
    if request.param == "format_1":
        return tpd.load_policy(models.FORMAT_1 / "saved_model")
    file = tmp_path_factory.mktemp("scoring") / "policy.keras"
    models.logits_model([3, 2]).save(file)
    return tpd.load_policy(file)


def policy_for(head, *shape):
    observation = keras.Input(shape)
    return tpd.PolicyModel(keras.Model(observation, head(observation)))


def test_one_action_and_a_batch_score_as_a_masked_softmax(policy):
    first, second = special.log_softmax([1, 3]), special.log_softmax([2, 0])
    single = policy.log_prob(LOGITS, [2, 1], MASK)
    assert isinstance(single, np.float32)
    assert_close(single, first[1] + second[1])
    batch = policy.log_prob([LOGITS, LOGITS], [[0, 0], [2, 0]], MASK)
    assert_close(batch, first + second[0])


def test_a_masked_or_out_of_space_action_is_impossible_and_spoils_no_other_row(policy):
    actions = [[1, 0], [3, 0], [-1, 2], [2**40, 0], [0, 0]]
    scores = policy.log_prob([LOGITS] * 5, actions, MASK)
    assert (scores[:4] == IMPOSSIBLE).all()
    assert_close(scores[4], policy.log_prob(LOGITS, [0, 0], MASK))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((LOGITS, [0], MASK), r"`action` must have shape \(2,\).*Received shape \(1,\)"),
        (
            ([LOGITS] * 2, [0, 1], MASK),
            r"must have shape \(2, 2\): one action for each observation",
        ),
        ((LOGITS, [0.5, 0], MASK), "whole numbers"),
        ((LOGITS, None, MASK), "must hold numbers"),
        ((LOGITS, [0, 0], [1, 1, 1, 0, 0]), "No valid action"),
        ((LOGITS * np.nan, [0, 0], MASK), "holds NaN"),
    ],
)
def test_what_has_no_log_prob_is_refused(policy, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        policy.log_prob(*arguments)


@pytest.mark.parametrize("name", ["policy.tflite", "policy.onnx"])
def test_a_converted_file_says_what_to_load_instead(name):
    with pytest.raises(ValueError, match=r"`log_prob` needs a SavedModel or a \.keras file"):
        tpd.load_policy(models.FORMAT_1 / name).log_prob(LOGITS, [0, 0])


def test_a_discrete_action_is_a_scalar_with_or_without_an_axis():
    policy = tpd.load_policy(ROOT / "saved_models" / "cartpole")
    both = policy.log_prob(np.zeros((2, 4)), [0, 1])
    assert_close(np.exp(both).sum(), 1)
    assert_close(policy.log_prob(np.zeros((2, 4)), [[0], [1]]), both)
    assert_close(policy.log_prob(np.zeros(4), 1), both[1])


@pytest.mark.slow
def test_an_episode_of_several_heads_and_recurrent_state_scores_as_it_was_drawn(agent_policy):
    policy = agent_policy("")
    steps = [models.nested(models.agent_inputs(2, seed)) for seed in range(3)]
    drawn = [policy.run(x["observation"], x["action_mask"], seed=[1, 2]) for x in steps]
    policy.reset()
    for step, outputs in zip(steps, drawn, strict=True):
        action = {head: outputs[f"{head}/sample"] for head in ("move", "aim")}
        expected = outputs["move/total_log_probs"] + outputs["aim/total_log_probs"]
        score = policy.log_prob(step["observation"], action, step["action_mask"])
        assert_close(score, expected[:, 0], 1e-3)
    with pytest.raises(ValueError, match=r"`action\['aim'\]` holds NaN in the rows \[1\]"):
        policy.log_prob(step["observation"], action | {"aim": [[1, 1], [1, np.nan]]}, np.ones(5))
    with pytest.raises(ValueError, match="nested like the action space"):
        policy.log_prob(step["observation"], {"aim": action["aim"]}, np.ones(5))
    assert_close(policy.state["state"], outputs["next_state"])


@pytest.mark.slow
def test_nested_spaces_score_what_act_returns():
    space = spaces.Dict(
        {
            "a b": spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(0, 3, (1, 2), np.uint8)]),
            "move": spaces.OneOf([spaces.Box(-np.inf, np.inf, ()), spaces.MultiBinary(2)]),
        }
    )
    policy = policy_for(tpd.head_for_space(space), 1)  # With no input, every choice is uniform.

    def expected(index, move):
        return -np.log(3 * 16 * 2) + (-np.log(4) if index else stats.norm.logpdf(move))

    actions = policy.act(np.zeros((40, 1)), seed=range(40))
    assert {index for index, _ in actions["move"]} == {0, 1}
    scores = policy.log_prob(np.zeros((40, 1)), actions)
    assert_close(scores, [expected(*move) for move in actions["move"]])
    action = {"a b": (-1, [[3, 0]]), "move": (0, 0.5)}
    assert_close(policy.log_prob([0], action), expected(0, 0.5))
    for outside in ({"a b": (-1, [[256, 0]])}, {"move": (2, 0.5)}, {"move": (1, [256, 0])}):
        assert policy.log_prob([0], action | outside) == IMPOSSIBLE
    with pytest.raises(ValueError, match=r"a pair \(index, action\)"):
        policy.log_prob([0], action | {"move": 0.5})


@pytest.mark.slow
def test_a_model_of_sequences_scores_each_step(tmp_path):
    steps = keras.Input((None, 1))
    model = keras.Model(
        steps, tpd.GaussianHead(1)(keras.layers.GRU(2, return_sequences=True)(steps))
    )
    policy = tpd.load_policy(tpd.export_saved_model(model, tmp_path))
    actions = np.float32([[0.5], [-2], [np.inf]])
    expected = [*stats.norm.logpdf([0.5, -2]), IMPOSSIBLE]
    assert_close(policy.log_prob(np.zeros((3, 1)), actions), expected)
    assert_close(policy.log_prob(np.zeros((2, 3, 1)), [actions] * 2), [expected] * 2)


def test_a_model_that_rescales_its_heads_action_is_refused():
    head = tpd.GaussianHead(1)
    policy = policy_for(lambda x: (outputs := head(x)) | {"sample": 2 * outputs["sample"]}, 1)
    with pytest.raises(ValueError, match="'sample' is not its head's own"):
        policy.log_prob([0], [0.5])


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_head",
    [
        lambda: tpd.ClippedGaussianHead(2, low=0.1, high=0.7),
        lambda: tpd.head_for_space(spaces.Box(0.1, 0.7, (2,), np.float64), "clipped_gaussian"),
        lambda: tpd.BetaHead(2, low=-300.0, high=500.0),
        lambda: tpd.DirichletHead(3),
        lambda: tpd.RankingHead(4, top_k=2),
        lambda: tpd.GumbelSoftmaxHead([3]),
        lambda: tpd.EpsilonGreedyHead([3]),
    ],
)
def test_other_heads_score_their_own_draws(make_head):
    policy, observations = policy_for(make_head(), 1), np.ones((8, 1))
    expected = policy(observations, seed=np.arange(8))["total_log_probs"][:, 0]
    actions = policy.act(observations, seed=range(8))
    assert_close(policy.log_prob(observations, actions), expected, 1e-3)
