"""The floor: the dense product alone, and its gradients."""

import tensorflow as tf

from benchmarks.contenders.tensorflow_steps import MODES as MODES
from benchmarks.contenders.tensorflow_steps import compile_step, dense_params


def acting(problem, mode):
    kernel, bias = tf.Variable(problem.kernel), tf.Variable(problem.bias)
    return compile_step(lambda inputs: dense_params(inputs, kernel, bias), mode, problem.inputs)


def training(problem, mode):
    kernel, bias = tf.Variable(problem.kernel), tf.Variable(problem.bias)

    def step(inputs):
        params = dense_params(inputs, kernel, bias)
        return params[:1, 0], tf.gradients(params, [kernel, bias], params)

    return compile_step(step, mode, problem.inputs, weights=[kernel, bias])
