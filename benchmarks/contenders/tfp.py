"""TensorFlow Probability: one `Categorical` per branch, and a normal under `Tanh`."""

import math

import tensorflow as tf
import tensorflow_probability as tfp

from benchmarks.contenders.tensorflow_steps import MODES as MODES
from benchmarks.contenders.tensorflow_steps import compile_step, dense_params, training_step

tfd = tfp.distributions


class Branches:
    """Masked categoricals. On a grid, [B, H, W, N], a branch that allows nothing counts as 0."""

    def __init__(self, logits, mask, sizes):
        self._in_play = None
        if logits.shape.rank > 2:
            self._in_play = [tf.reduce_any(part, -1) for part in tf.split(mask, sizes, -1)]
        # With -inf, a branch that allows nothing would give NaN.
        masked = tf.where(mask, logits, -1e8 if self._in_play else -math.inf)
        parts = tf.split(masked, sizes, -1) if len(sizes) > 1 else [masked]
        self._branches = [tfd.Categorical(part, dtype=tf.int64) for part in parts]

    def _where_in_play(self, values):
        if self._in_play is None:
            return values
        pairs = zip(self._in_play, values, strict=True)
        return [tf.where(flags, each, tf.zeros((), each.dtype)) for flags, each in pairs]

    def _total(self, values):
        total = tf.add_n(self._where_in_play(values))
        return tf.reduce_sum(total, [1, 2]) if self._in_play else total

    def sample(self):
        return self._where_in_play([each.sample() for each in self._branches])

    def log_prob(self, actions):
        return self._total([d.log_prob(a) for d, a in zip(self._branches, actions, strict=True)])

    def entropy(self):
        return self._total([each.entropy() for each in self._branches])


def squashed_draw(params):
    """A sample and its log-prob."""
    return tfp.bijectors.Tanh()(_normal(params)).experimental_sample_and_log_prob()


def _normal(params):
    mu, log_sigma = tf.split(params, 2, -1)
    return tfd.Independent(tfd.Normal(mu, tf.exp(tf.clip_by_value(log_sigma, -20, 2))), 1)


def _score_raw(normal, raw):
    return normal.log_prob(raw) - tfp.bijectors.Tanh().forward_log_det_jacobian(raw, 1)


def acting(problem, mode):
    kernel, bias = tf.Variable(problem.kernel), tf.Variable(problem.bias)

    def step(features, mask=None):
        params = dense_params(features, kernel, bias)
        if not problem.branches:
            return squashed_draw(params)
        branches = Branches(params, mask, problem.branches)
        actions = branches.sample()
        return tf.stack(actions, -1), branches.log_prob(actions), branches.entropy()

    return compile_step(step, mode, problem.inputs, problem.mask)


def training(problem, mode):
    kernel, bias = tf.Variable(problem.kernel), tf.Variable(problem.bias)

    def score(features, stored, mask=None):
        params = dense_params(features, kernel, bias)
        if not problem.branches:
            normal = _normal(params)  # The squashed law has no entropy here.
            return _score_raw(normal, stored), normal.entropy()
        branches = Branches(params, mask, problem.branches)
        return branches.log_prob(tf.unstack(stored, axis=-1)), branches.entropy()

    return training_step(score, [kernel, bias], problem, mode)
