"""Compiles steps in the same way for everything that runs on TensorFlow."""

import functools

import tensorflow as tf

from benchmarks.contenders.problems import ENTROPY_BONUS, LOOP, NUDGE

MODES = ["graph", "XLA", LOOP]


def compile_step(function, mode, *arrays, weights=()):
    """With `weights`, `function` returns log-probs and the gradients of those weights."""
    tensors = tf.nest.map_structure(tf.constant, [x for x in arrays if x is not None])
    if mode == LOOP:
        return _looped(function, tensors, weights)
    # This hides the default `mask=None`, which `tf.function` would bind again on every call.
    step = tf.function(lambda *inputs: function(*inputs), jit_compile=mode == "XLA")
    return functools.partial(step, *tensors)


def _looped(function, tensors, weights):
    def nudged(x, nudge):
        return x & (nudge < 1) if x.dtype.is_bool else x + tf.cast(nudge, x.dtype)

    @tf.function(jit_compile=True, autograph=False)
    def loop(steps, inputs):
        def step(index, nudge):
            results = function(*tf.nest.map_structure(lambda x: nudged(x, nudge), inputs))
            if weights:
                results, gradients = results
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight.assign_sub(NUDGE * gradient)
            sums = [tf.reduce_sum(tf.cast(x, tf.float32)) for x in tf.nest.flatten(results)]
            return index + 1, NUDGE * tf.add_n(sums)

        return tf.while_loop(lambda index, _: index < steps, step, (0, 0.0))[1]

    return lambda steps: loop(tf.constant(steps), tensors)


def dense_params(inputs, kernel, bias):
    """The product before any distribution: of features, or of a pointer's query and candidates."""
    if not isinstance(inputs, list):
        return inputs @ kernel + bias
    return pointer_scores(inputs[0] @ kernel + bias, inputs[1])


def pointer_scores(query, candidates):
    return tf.linalg.matvec(candidates, query * candidates.shape[-1] ** -0.5)


def training_step(score, weights, problem, mode):
    """`score(features, stored, mask)` returns log-probs and entropies."""

    def step(*inputs):
        with tf.GradientTape() as tape:
            log_prob, entropy = score(*inputs)
            loss = -tf.reduce_mean(log_prob) - ENTROPY_BONUS * tf.reduce_mean(entropy)
        return log_prob, tape.gradient(loss, weights)

    return compile_step(step, mode, problem.inputs, problem.stored, problem.mask, weights=weights)
