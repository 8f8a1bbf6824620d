import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_policy_dists.training.gradients.compilation import compiled
from tf_policy_dists.training.gradients.gradient_step import Adam


@pytest.mark.parametrize(("jit_compile", "limit"), [(False, None), (False, 0.5), (True, 0.5)])
def test_its_steps_and_state_are_those_of_keras(jit_compile, limit):
    def trained(optimizer, wrap):
        variables = [keras.Variable(np.ones((2, 3), "f")), keras.Variable(np.zeros(4, "f"))]
        variables[1].constraint = keras.constraints.NonNeg()
        optimizer.build(variables)

        def step(gradients, rate):
            optimizer.learning_rate.assign(rate)
            optimizer.apply(list(map(tf.convert_to_tensor, gradients)), variables)
            return rate

        step, random = wrap(step), np.random.default_rng(0)
        for rate in np.float32([0.1, 0.3, 0.2]):
            step([random.normal(size=x.shape).astype("f") for x in variables], rate)
        return [x.numpy() for x in (*variables, *optimizer.variables)]

    ours = trained(Adam(limit), lambda step: compiled(step, in_xla=jit_compile))
    expected = trained(keras.optimizers.Adam(global_clipnorm=limit), lambda step: step)
    for found, wanted in zip(ours, expected, strict=True):
        # In float32, 1 - 0.999 is off by 1.3e-5 of itself. Keras subtracts in float64.
        np.testing.assert_allclose(found, wanted, rtol=3e-5, atol=1e-6)
