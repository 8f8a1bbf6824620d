"""Steering a model, its distribution, acting with it and saving it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

import tf_policy_dists as tpd
from tests.checks import assert_close, assert_frequencies, run_python
from tests.model import models

ROWS = 6
BATCH = models.masked_batch(ROWS)
SEEDS = np.arange(ROWS, dtype=np.int64) * 101
KINDS = {
    "functional": models.masked_functional,
    "subclassed": models.MaskedSubclass,
    "compiled": models.CompiledSubclass,
}
each_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


@pytest.mark.slow
@each_kind
def test_steering_reaches_the_head(make, compiled):
    model = make()
    policy = tpd.PolicyModel(model)
    given = np.array([[0], [1], [2], [0], [2], [1]])

    def steer(batch):
        return (
            policy(batch, deterministic=True)["sample"],
            policy(batch, given_action=given)["total_log_probs"],
            policy(batch, seed=SEEDS)["sample"],
            policy.distribution(batch).probs(),
        )

    greedy, scores, seeded, probs = compiled(steer)(tf.nest.map_structure(tf.constant, BATCH))
    log_probs = models.masked_log_probs(model, BATCH)
    assert greedy.numpy()[:, 0].tolist() == log_probs.argmax(-1).tolist()
    assert_close(scores, np.take_along_axis(log_probs, given, 1))
    assert_close(probs, np.exp(log_probs))
    expected = tpd.MultiCategorical(log_probs.astype(np.float32)).sample(seed=SEEDS)
    assert seeded.numpy().tolist() == expected.numpy().tolist()


def test_a_plain_call_draws_and_returns_the_models_own_outputs():
    model = keras.Sequential([keras.Input((2,)), tpd.MultiCategoricalHead([2], project=False)])
    logits = np.tile(np.float32([0, 1]), (4000, 1))
    policy = tpd.PolicyModel(model)
    assert policy(logits).keys() == model(logits).keys()
    assert_frequencies(policy(logits)["sample"], special.softmax([0, 1]))
    by_row = policy(logits, deterministic=np.arange(4000) < 2000)["sample"].numpy()
    assert by_row[:2000].all()
    assert_frequencies(by_row[2000:], special.softmax([0, 1]))
    assert policy.predict(logits[:5], verbose=0)["sample"].shape == (5, 1)


def test_defaults_leave_the_models_own_arguments_alone():
    observation, expert = keras.Input((1,)), keras.Input((1,), name="expert")
    head = tpd.GaussianHead(1, condition_sigma=False, project=False)
    policy = tpd.PolicyModel(keras.Model([observation, expert], head(observation, None, expert)))
    inputs = [np.zeros((1, 1)), np.full((1, 1), 2.0)]
    assert_close(policy(inputs, seed=1)["total_log_probs"], [[stats.norm.logpdf(2)]])
    assert_close(policy(inputs, given_action=np.ones((1, 1)))["sample"], [[1]])
    assert policy.act([3.0], deterministic=True).tolist() == [3]


@pytest.mark.parametrize(("arrange", "move", "aim"), [(dict, "move", "aim"), (list, 0, 1)])
def test_several_heads_act_as_one_nested_action(arrange, move, aim):
    policy = tpd.PolicyModel(models.two_heads(arrange))
    observation = np.float32([[1, 2]])
    parts = {move: np.array([[1]]), aim: np.float32([[1, 3]])}
    action = parts if arrange is dict else (parts[0], parts[1])
    of_move, of_aim = special.log_softmax([0, 1])[1], stats.norm.logpdf([0, 1]).sum()

    scored = policy(observation, given_action=action)
    assert_close(scored[move]["total_log_probs"], [[of_move]])
    assert_close(scored[aim]["total_log_probs"], [[of_aim]])
    distribution = policy.distribution(observation)
    assert_close(distribution.log_prob(action), [of_move + of_aim])
    assert_close(distribution[aim].mu, observation)
    greedy = policy.act(observation[0], deterministic=True)
    assert (greedy[move].tolist(), greedy[aim].tolist()) == ([1], [1, 2])
    with pytest.raises(ValueError, match="`given_action` must be nested like the action space"):
        policy(observation, given_action=parts[aim])


def test_heads_get_different_noise_from_one_seed():
    observation = keras.Input((1,))
    heads = {key: tpd.GaussianHead(1, kernel_initializer="zeros") for key in "ab"}
    model = keras.Model(observation, {key: head(observation) for key, head in heads.items()})
    out = tpd.PolicyModel(model)(np.zeros((2000, 1)), seed=np.arange(2000))
    assert abs(np.corrcoef(out["a"]["sample"][:, 0], out["b"]["sample"][:, 0])[0, 1]) < 0.1


def test_a_head_that_reads_an_earlier_action_needs_that_action():
    policy = tpd.PolicyModel(models.two_heads(dependent=True))
    observation, action = np.zeros((1, 2)), {"aim": np.float32([[3, 0]]), "move": np.array([0])}
    with pytest.raises(ValueError, match="Pass the `given_action` to condition on"):
        policy.distribution(observation)
    probs = policy.distribution(observation, given_action=action)["move"].probs()
    assert_close(probs, [special.softmax([3, 1])])


def test_act_carries_state_until_reset():
    policy = tpd.PolicyModel(models.counter(), state={"h": "new_h"})
    assert [policy.act([0.0]).item() for _ in range(3)] == [0, 1, 2]
    policy.reset()
    assert policy.act([0.0]).item() == 0


def test_act_follows_the_weights_and_the_mask():
    model = models.MaskedSubclass()
    model(BATCH)
    policy = tpd.PolicyModel(model)
    model.head.bias.assign([0, 50, 40])
    assert policy.act(np.zeros(4), [True] * 3).tolist() == [1]
    assert policy.act(np.zeros(4), action_mask=[1, 0, 1]).tolist() == [2]
    model.head.bias.assign([50, 0, 0])
    assert policy.act(np.zeros((2, 4)), [True] * 3).tolist() == [[0], [0]]


@pytest.mark.slow
@each_kind
def test_act_and_call_agree_with_the_export(make, tmp_path):
    policy, batch = tpd.PolicyModel(make()), models.masked_batch(50)
    seeds = np.arange(50)
    drawn = policy(batch, seed=seeds)["sample"].numpy().tolist()
    export = tpd.load_policy(tpd.export_saved_model(policy, tmp_path))
    for actor in (policy, export):
        assert actor.act(batch["observation"], batch["legal"], seed=seeds).tolist() == drawn


def test_steering_stays_on_its_thread():
    entered, finished = threading.Event(), threading.Event()
    is_traced = tf.function(lambda: tf.constant(tf.inside_function()))

    class Waits(models.CompiledSubclass):
        should_wait = False

        def call(self, inputs):
            if self.should_wait:
                entered.set()
                finished.wait(60)
            return super().call(inputs)

    model, other = Waits(), tpd.GaussianHead(1)
    policy = tpd.PolicyModel(model)
    policy(BATCH)
    model.should_wait = True
    with ThreadPoolExecutor(1) as pool:
        steered = pool.submit(policy, BATCH, deterministic=True)
        assert entered.wait(60)
        seen = (tf.config.functions_run_eagerly(), bool(is_traced()))
        draws = other(tf.zeros((2, 1)))["sample"].numpy()
        finished.set()
    assert seen == (False, True)
    assert draws[0] != draws[1]
    expected = models.masked_log_probs(model, BATCH).argmax(-1)
    assert steered.result()["sample"].numpy()[:, 0].tolist() == expected.tolist()


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize(
    "hidden", ["head", "seeded head", "bare draw", "head that is also outside"]
)
def test_a_draw_that_a_graph_of_the_models_own_hides_is_refused(hidden, is_cached):
    class Hides(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.second = tpd.GaussianHead(1), tpd.GaussianHead(1, project=False)

        @tf.function(input_signature=[tf.TensorSpec([None, 2])])
        def draw(self, x):
            if hidden == "bare draw":
                return tpd.Gaussian.from_params(x).sample()
            if hidden == "head that is also outside":
                return self.first(x, seed=1)["sample"]
            return self.second(x, seed=1 if hidden == "seeded head" else None)["sample"]

        def call(self, x):
            return self.first(x) | {"other": self.draw(x)}

    model, x = Hides(), tf.zeros((1, 2))
    if is_cached:
        model(x)
    for _ in range(2):
        with pytest.raises(ValueError, match="compile the caller"):
            tpd.PolicyModel(model, input_signature=keras.Input((2,)))
    # The refused inspection has left no seed of its own in the model's graph.
    assert (model(x)["other"] == model(x)["other"]) == (hidden not in ("head", "bare draw"))


def test_a_graph_that_keras_traced_before_the_weights_existed_is_refused():
    class Trunk(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.hidden = keras.layers.Dense(2, name="hidden")

        @tf.function
        def call(self, x):
            return self.hidden(x)

    def policy(trunk):
        head = tpd.DeterministicHead(2, project=False)
        # Keras would also give this name to the ops of a second call of "hidden".
        after = keras.layers.Dense(2, kernel_initializer="identity", name="hidden_1")
        return tpd.PolicyModel(keras.Sequential([keras.Input((1,)), trunk, after, head]))

    with pytest.raises(ValueError, match="ignores the weights of 'hidden'"):
        policy(Trunk())
    built = Trunk()
    built.hidden.build((None, 1))
    acting = policy(built)
    built.hidden.kernel.assign([[0.25, -0.5]])
    assert acting.act([1.0]).tolist() == [0.25, -0.5]


def test_a_tf_function_may_hold_a_layer_that_computes_without_reading_its_weights():
    class Trunk(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.normalization = keras.layers.Normalization()
            self.normalization.adapt(np.float32([[6], [10]]))

        @tf.function
        def call(self, x):
            return self.normalization(x)

    layers = [keras.Input((1,)), Trunk(), tpd.DeterministicHead(1, project=False)]
    assert tpd.PolicyModel(keras.Sequential(layers)).act([9]) == [0.5]


def test_a_new_model_may_make_tensors_as_it_is_built():
    layers = [
        keras.layers.Normalization(mean=1.0, variance=4.0),
        tpd.DeterministicHead(1, project=False),
    ]
    policy = tpd.PolicyModel(keras.Sequential(layers), input_signature=keras.Input((1,)))
    assert policy.act([2.0]) == [0.5]


def test_a_policy_model_is_a_layer_of_another_model():
    inner = tpd.PolicyModel(models.two_heads())
    observation = keras.Input((2,))
    outer = tpd.PolicyModel(keras.Model(observation, inner(2 * observation, seed=3)))
    assert outer.act([1, 2], deterministic=True)["aim"].tolist() == [2, 4]


@pytest.mark.slow
def test_replicas_are_steered_apart():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        policy = tpd.PolicyModel(models.two_heads())
    greedy = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant([context.replica_id_in_sync_group == 0])
    )
    act = lambda flags: policy(tf.ones((1, 2)), deterministic=flags)["aim"]["sample"]  # noqa: E731
    first, second = strategy.experimental_local_results(
        tf.function(lambda: strategy.run(act, (greedy,)))()
    )
    assert first.numpy().tolist() == [[1, 1]]
    assert (second.numpy() != 1).all()


@pytest.mark.parametrize("make", [models.masked_functional, models.MaskedSubclass])
def test_saved_file_restores_weights_and_signature(make, tmp_path):
    model = make()
    policy = tpd.PolicyModel(model)
    policy(BATCH)
    policy.save(tmp_path / "policy.keras")
    model.save(tmp_path / "plain.keras")
    log_probs = models.masked_log_probs(model, BATCH)
    loaded = keras.saving.load_model(tmp_path / "policy.keras")
    assert_close(loaded.distribution(BATCH).probs(), np.exp(log_probs))
    for name in ("policy.keras", "plain.keras"):
        actions = tpd.load_policy(tmp_path / name).act(BATCH["observation"], BATCH["legal"], True)
        assert actions[:, 0].tolist() == log_probs.argmax(-1).tolist()


@pytest.mark.slow
def test_saved_file_keeps_its_state_pairs_in_a_new_process(tmp_path):
    tpd.PolicyModel(models.counter(), {"h": "new_h"}).save(tmp_path / "policy.keras")
    program = (
        "import tf_policy_dists, keras; policy = keras.saving.load_model('policy.keras');"
        "print([policy.act([0.0]).item() for _ in range(2)])"
    )
    assert run_python("-c", program, cwd=tmp_path).strip() == "[0.0, 1.0]"


@pytest.mark.slow
def test_a_file_of_the_first_format_opens_whole():
    """Its logits are 2 * (observation + h) + [0, 0, 1], and the next h is observation + h."""
    policy = keras.saving.load_model(Path(__file__).with_name("policy_model_1.keras"))
    assert policy.get_compile_config()["entropy_bonus"] == 0.25
    for logits in ([2, 1], [4, 1]):
        log_prob = policy.log_prob([1, 5, 0], [0], action_mask=[1, 0, 1])
        assert_close(log_prob, special.log_softmax(logits)[0])


def test_what_is_no_policy_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"must be a keras\.Model"):
        tpd.PolicyModel(tpd.GaussianHead(1))
    with pytest.raises(ValueError, match="must end in a policy head"):
        tpd.PolicyModel(keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]))
    with pytest.raises(ValueError, match="not known yet"):
        tpd.PolicyModel(models.MaskedSubclass()).act(np.zeros(4))
    (tmp_path / "cut.keras").write_bytes(b"PK")
    with pytest.raises(ValueError, match=r"Keras can't load .*cut\.keras"):
        tpd.load_policy(tmp_path / "cut.keras")


@pytest.mark.slow
def test_tracing_a_call_gives_autograph_nothing_that_it_cannot_convert(monkeypatch):
    # AutoGraph warns of such a function only once in a process. This makes the warning an error.
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")
    program = """
import keras, tensorflow as tf, tf_policy_dists as tpd
policy = tpd.PolicyModel(keras.Sequential([keras.Input((2,)), tpd.GaussianHead(1)]))
print(tf.function(policy)(tf.zeros([3, 2]))["sample"].shape)
"""
    assert run_python("-c", program).strip() == "(3, 1)"
