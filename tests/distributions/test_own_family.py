"""What a family written on public names gets by default, and how its mistakes are reported."""

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import tf_policy_dists as tpd
from tests.checks import assert_close, value_and_gradient

PARAMS = np.float32([[0.0, 1.0], [-1.0, 0.5], [2.0, 0.0]])


class Exponential(tpd.Distribution):
    """Two waiting times, with only what a family must write. `params` are the log-rates."""

    def __init__(self, params):
        self.params = tf.convert_to_tensor(params)

    def draw_from(self, noise, pathwise):
        times = -tf.math.log(noise.uniform(self.params, 2)) * tf.exp(-self.params)
        return self.score(tf.stop_gradient(times))

    def deterministic_draw(self):
        return self.score(tf.stop_gradient(tf.exp(-self.params)))

    def score(self, action):
        times = self.as_action(action, 2)
        return tpd.Draw(times, times, self.params - tf.exp(self.params) * times)


def family(**members):
    return type("Mine", (Exponential,), members)


def head_on(make, **members):
    members = {
        "params_size": 2,
        "make_distribution": lambda self, params, action_mask: make(params),
        "describe_actions": lambda self: {
            "type": "Box",
            "shape": [2],
            "dtype": "float32",
            "low": [0.0, 0.0],
            "high": [None, None],
        },
        **members,
    }
    return type("MyHead", (tpd.PolicyHead,), members)(project=False)


def test_without_closed_forms_the_estimates_are_right_in_value_and_gradient():
    dist, rows = Exponential(PARAMS), tf.tile([[0.0, 1.0]], [200_000, 1])
    assert not dist.has_exact_entropy
    with pytest.raises(NotImplementedError, match=r"Exponential .* `estimate_entropy`"):
        dist.entropy()
    with pytest.raises(NotImplementedError, match=r"Exponential .* `estimate_kl`"):
        dist.kl(dist)

    # The entropy is 1 - log(rate), and the KL to a rate of 1 is log(rate) + 1 / rate - 1.
    value, gradient = value_and_gradient(lambda x: Exponential(x).estimate_entropy(0), rows)
    assert_close([np.mean(value), *np.mean(gradient, 0)], [1, -1, -1], 0.03)
    unit = Exponential([0.0, 0.0])
    value, gradient = value_and_gradient(lambda x: Exponential(x).estimate_kl(unit, 0), rows)
    assert_close([np.mean(value), *np.mean(gradient, 0)], [1 / np.e, 0, 1 - 1 / np.e], 0.03)


def test_a_head_gives_the_entropy_only_if_the_family_wrote_one():
    estimated = head_on(Exponential)(PARAMS, seed=0)
    exact = head_on(family(entropy=lambda self: tf.reduce_sum(1 - self.params, -1)))(PARAMS)
    assert estimated.keys() ^ exact.keys() == {"entropy", "entropy_estimate"}
    law = stats.expon(scale=np.exp(-PARAMS))
    assert_close(exact["entropy"], law.entropy().sum(-1))
    assert_close(estimated["log_probs"], law.logpdf(estimated["sample"]))


def test_other_defaults():
    dist = Exponential.from_params([[0.0, 1.0], [0.0, np.nan], [np.inf, 0.0]])
    assert dist.valid.numpy().tolist() == [True, False, False]
    assert dist.to_deterministic().valid.numpy().tolist() == [True, False, False]
    assert_close(dist.to_deterministic().sample()[0], [1, 1 / np.e])
    with pytest.raises(tf.errors.InvalidArgumentError, match="Exponential: row 1"):
        dist.assert_valid()
    with pytest.raises(ValueError, match="no reparameterised draw"):
        dist.draw(reparameterize=True)
    with pytest.raises(ValueError, match="`action` must have width 2"):
        dist.log_prob([1.0])


def test_it_nests_in_composite_and_parameterized_heads(compiled):
    gear = tpd.MultiCategoricalHead([2], project=False)
    either = tpd.ParameterizedHead([head_on(Exponential), {"wait": head_on(Exponential)}])
    head = tpd.CompositeHead((head_on(Exponential), gear, either))
    params = np.hstack([PARAMS, 0 * PARAMS, 0 * PARAMS, -PARAMS, 2 * PARAMS])
    head.build(params.shape)
    out = compiled(lambda x: head(x, seed=0, deterministic=[True, False, False]))(params)

    wait, _, (index, (first, second)) = out["sample"]
    parts = [(wait, PARAMS), (first, -PARAMS), (second["wait"], 2 * PARAMS)]
    own, *alternatives = (stats.expon.logpdf(x, scale=np.exp(-p)).sum(-1) for x, p in parts)
    assert_close(out["part_log_probs"][0], own)
    expected = own + 2 * np.log(0.5) + np.choose(index, alternatives)
    assert_close(out["total_log_probs"][:, 0], expected)
    assert out["entropy_estimate"].shape == out["valid"].shape == (3,)


def test_it_can_add_outputs_and_diagnostics(tmp_path):
    def head_outputs(self, draw):
        return {**Exponential.head_outputs(self, draw), "rate": tf.exp(self.params)}

    def diagnostics(self, raw_sample):
        return {"log_rate": self.params}

    head = head_on(family(head_outputs=head_outputs, diagnostics=diagnostics))
    out = head(PARAMS)
    assert_close(out["rate"], np.exp(PARAMS))
    with tf.summary.create_file_writer(str(tmp_path)).as_default():
        tpd.write_diagnostics(head, out, step=0)
        tf.summary.flush()
    events = tf.compat.v1.train.summary_iterator(str(next(tmp_path.iterdir())))
    written = {value.tag: value.tensor for event in events for value in event.summary.value}
    assert_close(tf.make_ndarray(written["policy/log_rate"]), PARAMS.mean())


def test_cloning_scores_the_action_that_it_moved_off_a_bound():
    moved = family(off_bounds=lambda self, action: tf.maximum(action, 0.25))
    head = tpd.CompositeHead({"wait": head_on(moved)})
    model = tpd.PolicyModel(keras.Sequential([keras.Input((2,)), head]))
    model.compile(run_eagerly=True)
    scores = model.evaluate(PARAMS, {"wait": 0 * PARAMS}, verbose=0, return_dict=True)
    assert_close(scores["log_prob"], stats.expon.logpdf(0.25, scale=np.exp(-PARAMS)).sum(-1).mean())


def test_a_setting_of_its_own_changes_without_retracing():
    def check(value):
        if value < 0:
            raise ValueError("Too low.")

    def make_distribution(self, params, action_mask):
        return Exponential(params + self.haste)

    head = head_on(None, make_distribution=make_distribution)
    head.haste = head.add_setting("haste", 0.0, check)
    greedy = tf.function(lambda: head(PARAMS, deterministic=True)["sample"], autograph=False)
    assert_close(greedy(), np.exp(-PARAMS))
    head.haste = 1.0
    assert_close(greedy(), np.exp(-PARAMS - 1))
    with pytest.raises(ValueError, match="Too low"):
        head.haste = -1.0


def giving(sample=(3, 2), terms=(3, 2), dtype=tf.float32):
    return lambda self, *_: tpd.Draw(tf.ones(sample), tf.ones(sample), tf.zeros(terms, dtype))


GIVEN, GREEDY = {"given_action": PARAMS}, {"deterministic": True}
MISTAKES = {
    "no params": ({"__init__": lambda self, params: None}, {}, "Mine must set `self.params`"),
    "params in a list": (
        {"__init__": lambda self, params: setattr(self, "params", [params])},
        {},
        "`Mine.params` must be a float tensor",
    ),
    "no Draw": ({"draw_from": lambda self, *_: self.params}, {}, "`Mine.draw_from` must return"),
    "summed terms": ({"draw_from": giving(terms=[3])}, {}, "`Mine.draw_from` .* Don't sum"),
    "summed score": ({"score": giving(terms=[3])}, GIVEN, "`Mine.score` .* Don't sum"),
    "another dtype": ({"score": giving(dtype=tf.float64)}, GIVEN, "`Mine.score` .* float32"),
    "a sample without rows": (
        {"deterministic_draw": giving(sample=[2])},
        GREEDY,
        "`Mine.deterministic_draw` must give `sample`",
    ),
    "entropy by dimension": (
        {"entropy": lambda self: 1 - self.params},
        {},
        r"`Mine.entropy` .* shape \(3,\)",
    ),
    "valid by row": (
        {"valid_terms": lambda self: tf.ones([3], tf.bool)},
        {},
        "`Mine.valid_terms` must return bool",
    ),
    "no log_probs": ({"head_outputs": lambda self, draw: {}}, {}, "`Mine.head_outputs` must"),
}


@pytest.mark.parametrize("is_nested", [False, True], ids=["alone", "nested"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named(mistake, is_nested):
    members, arguments, message = MISTAKES[mistake]
    head = head_on(family(**members))
    if is_nested:
        head = tpd.CompositeHead([head])
        arguments = {"given_action": (PARAMS,)} if arguments is GIVEN else arguments
    with pytest.raises((AttributeError, TypeError, ValueError), match=message):
        head(PARAMS, **arguments)


def test_mistakes_outside_a_plain_call_are_named():
    by_dimension = family(kl_formula=lambda self, other: self.params - other.params)(PARAMS)
    with pytest.raises(ValueError, match=r"`Mine.kl_formula` .* one value for each row"):
        by_dimension.kl(by_dimension)
    with pytest.raises(TypeError, match=r"`MyHead.make_distribution` must return"):
        head_on(lambda params: params)(PARAMS)
    one_flag = family(valid_terms=lambda self: tf.ones([3, 1], tf.bool))
    with pytest.raises(ValueError, match=r"Mine.valid_terms.* 1 flags for 2 terms"):
        tpd.CompositeHead([head_on(one_flag)])(PARAMS)
    with pytest.raises(TypeError, match=r"`choice` must have a method `log_probs\(\)`"):
        tpd.Parameterized(family(branches=(1,))(PARAMS), [Exponential(PARAMS)])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wait.tflite", "wait.onnx"])
def test_a_converter_names_the_head_whose_op_it_lacks(name, tmp_path):
    head = head_on(lambda params: Exponential(tf.math.bessel_i0e(params)))
    export = tpd.export_onnx if name.endswith("onnx") else tpd.export_litert
    with pytest.raises(ValueError, match=r"MyHead.* can't be converted"):
        export(keras.Sequential([keras.Input((2,)), head]), tmp_path / name)

    # Only the entropy has the op here, and a converted file leaves the entropy out.
    head = head_on(family(entropy=lambda self: tf.math.bessel_i0e(self.params[..., 0])))
    path = export(keras.Sequential([keras.Input((2,)), head]), tmp_path / name)
    assert_close(tpd.load_policy(path).act(PARAMS, deterministic=True), np.exp(-PARAMS))


class Waiting(gymnasium.Env):
    """One step, which costs the time waited."""

    observation_space = gymnasium.spaces.Box(-1.0, 1.0, (1,))
    action_space = gymnasium.spaces.Box(0.0, np.inf, (2,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), -10 * float(action.sum()), True, False, {}


@pytest.mark.slow
def test_sac_trains_it_only_if_its_draw_is_pathwise(tmp_path, monkeypatch):
    def draw_from(self, noise, pathwise):
        times = -tf.math.log(noise.uniform(self.params, 2)) * tf.exp(-self.params)
        return self.score(times if pathwise else tf.stop_gradient(times))

    def train(make, run_id):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2), head_on(make)])
        options = {"learning_rate": 0.02, "batch_size": 32, "buffer_init_steps": 100}
        settings = {"default_settings": {"trainer_type": "sac", "hyperparameters": options}}
        tpd.train(Waiting, settings, model=model, run_id=run_id, max_steps=600, seed=0)
        return model(np.zeros((1, 1), np.float32), training=False)["params"]

    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"reparameterised draw\. Exponential"):
        train(Exponential, "refused")
    log_rates = train(family(has_pathwise_draw=True, draw_from=draw_from), "trained")
    assert np.min(log_rates) > 1


@pytest.mark.parametrize(
    "make",
    [
        lambda high: tpd.Gaussian([0.0], 0.0, tanh_squash=True, low=0.0, high=high),
        lambda high: tpd.Beta([2.0], [2.0], high=high),
        lambda high: tpd.MultiCategorical(tf.zeros(5), [high, 5 - high]),
    ],
    ids=["gaussian", "beta", "categorical"],
)
def test_an_estimate_of_kl_refuses_what_the_exact_kl_refuses(make):
    with pytest.raises(ValueError, match="KL needs the same"):
        make(2).estimate_kl(make(3))


def test_whether_a_family_has_an_exact_entropy_can_be_read_from_its_class():
    assert (Exponential.has_exact_entropy, tpd.Gaussian.has_exact_entropy) == (False, True)


def test_a_family_reads_a_mask_as_ours_do():
    dist = Exponential(PARAMS)
    allowed = dist.as_mask([np.eye(3), None], [3, 1]).numpy()
    assert np.array_equal(allowed, np.hstack([np.eye(3), np.ones((3, 1))]) > 0)
    assert dist.as_mask(None, [2]).numpy().all()
    with pytest.raises(ValueError, match="must have width 5"):
        dist.as_mask(np.ones((3, 1)), [5])


def test_a_mask_that_a_family_would_read_along_time_is_refused_by_its_head():
    with pytest.raises(ValueError, match="fewer leading axes"):
        head_on(Exponential, mask_size=5)(tf.zeros([4, 4, 2]), action_mask=np.eye(5)[:4])


def test_too_few_flags_in_one_part_do_not_cancel_too_many_in_another():
    few, many = (
        family(valid_terms=lambda self, count=count: tf.ones([3, count], bool))(PARAMS)
        for count in (1, 3)
    )
    with pytest.raises(ValueError, match="Received 1 flags for 2 terms"):
        tpd.Composite((few, many)).sample()


def test_a_family_cannot_replace_an_output_that_the_head_fills_in():
    mine = family(head_outputs=lambda self, draw: {"log_probs": draw.sample, "sample": 0})
    with pytest.raises(ValueError, match=r"must not return \['sample'\]"):
        head_on(mine)(PARAMS)


@pytest.mark.slow
@pytest.mark.parametrize("mistake", [{"shape": [3]}, {"high": [np.inf] * 2}])
def test_a_wrong_description_is_refused_by_name(mistake, tmp_path):
    space = head_on(Exponential).describe_actions() | mistake
    head = head_on(Exponential, describe_actions=lambda self: space)
    with pytest.raises(ValueError, match="`describe_actions`"):
        tpd.export_saved_model(keras.Sequential([keras.Input((2,)), head]), tmp_path)
