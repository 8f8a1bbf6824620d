"""A distribution of your own: a von Mises for angles, with a head, cloned with `fit` and exported.

A pilot steers roughly south, so the logged headings lie near both pi and -pi. A Gaussian would
average them to north. Run it with `python examples/own_distribution.py`.
"""

import math

import keras
import numpy as np
import tensorflow as tf

import tf_policy_dists as tpd

# Each proposal is accepted with probability above 0.65, so under 1 draw in 1e7 rejects them all.
PROPOSALS = 16
# Points of the midpoint rule that normalises the density.
NODES = 32


def versine(angle):
    """1 - cos(angle), with full precision near 0."""
    return 2 * tf.square(tf.sin(angle / 2))


def wrapped(angle):
    """The same direction, from -pi to pi. The clip undoes any rounding past those ends."""
    return tf.clip_by_value(tf.atan2(tf.sin(angle), tf.cos(angle)), -math.pi, math.pi)


def integrate(kappa):
    """The log of the integral of exp(-kappa * versine), and the mean versine under that density.

    Bessel functions would give both, but LiteRT and ONNX have none. So this sums over ten standard
    deviations, or the whole circle if that is less.
    """
    reach = tf.stop_gradient(tf.minimum(10 * tf.math.rsqrt(kappa), math.pi))
    versines = versine(reach[..., None] * ((np.arange(NODES) + 0.5) / NODES))
    weights = tf.exp(-kappa[..., None] * versines)
    total = tf.reduce_sum(weights, -1)
    return tf.math.log(total * reach * (2 / NODES)), tf.reduce_sum(weights * versines, -1) / total


class VonMises(tpd.Distribution):
    """Independent angles x, with density proportional to exp(-kappa * (1 - cos(x - loc))).

    `params` is [..., 2A]: loc, then log(kappa), which counts as at most 20.
    """

    def __init__(self, params):
        self.params = tf.convert_to_tensor(params)
        # An invalid row still gives an angle. Its NaN shows in the log-prob instead.
        usable = tf.where(self.valid[..., None], self.params, tf.zeros_like(self.params))
        self.loc, log_kappa = tf.split(usable, 2, -1)
        self.kappa, self.size = tf.exp(tf.minimum(log_kappa, 20)), self.loc.shape[-1]
        log_integral, self.mean_versine = integrate(self.kappa)
        self.log_normalizer = tf.where(self.valid[..., None], log_integral, math.nan)

    def draw_from(self, noise, pathwise):
        """Best and Fisher's (1979) rejection sampler, whose proposal is a wrapped Cauchy."""
        kappa = self.kappa[..., None]
        # In the paper's terms, `gap` is 2 * kappa * (r - 1), and `ratio` below is c.
        gap = 1 + 1 / (tf.sqrt(1 + 4 * tf.square(kappa)) + 2 * kappa)

        def uniform():
            """[..., A, PROPOSALS]. The noise may have more axes in front than the rows."""
            values = noise.uniform(self.params, self.size * PROPOSALS)
            return tf.stack(tf.split(values, self.size, -1), -2)

        half = math.pi * (uniform() - 0.5)
        offsets = 2 * tf.atan2(tf.sqrt(gap / (gap + 4 * kappa)) * tf.sin(half), tf.cos(half))
        ratio = gap / 2 + kappa * versine(offsets)
        is_accepted = uniform() < ratio * tf.exp(1 - ratio)
        # Keep the last accepted proposal, by a masked sum that every format converts. If none was
        # accepted, the offset is 0.
        order = tf.cast(is_accepted, offsets.dtype) * np.arange(1, PROPOSALS + 1)
        is_kept = is_accepted & (order >= tf.reduce_max(order, -1, keepdims=True))
        offset = tf.reduce_sum(offsets * tf.cast(is_kept, offsets.dtype), -1)
        return self.score(tf.stop_gradient(wrapped(self.loc + offset)))

    def deterministic_draw(self):
        return self.score(tf.stop_gradient(wrapped(self.loc)))

    def score(self, action):
        angle = self.as_action(action, self.size)
        return tpd.Draw(angle, angle, -self.kappa * versine(angle - self.loc) - self.log_normalizer)

    def entropy(self):
        return tf.reduce_sum(self.kappa * self.mean_versine + self.log_normalizer, -1)

    def kl_formula(self, other):
        # The mean of 1 - cos(x - other.loc), for x from this distribution.
        apart = self.mean_versine + (1 - self.mean_versine) * versine(self.loc - other.loc)
        return tf.reduce_sum(other.kappa * apart + other.log_normalizer, -1) - self.entropy()

    def check_comparable(self, other):
        if other.size != self.size:
            raise ValueError(f"KL needs equal sizes. Received: {self.size} and {other.size}.")


@keras.saving.register_keras_serializable("own_distribution")
class VonMisesHead(tpd.PolicyHead):
    """`size` angles, each from -pi to pi."""

    def __init__(self, size, **kwargs):
        super().__init__(**kwargs)
        self.size = size

    @property
    def params_size(self):
        return 2 * self.size

    def make_distribution(self, params, action_mask):
        return VonMises(params)

    def describe_actions(self):
        bounds = {"low": [-math.pi] * self.size, "high": [math.pi] * self.size}
        return {"type": "Box", "shape": [self.size], "dtype": self.params_dtype, **bounds}

    def get_config(self):
        return {**super().get_config(), "size": self.size}


def main():
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    winds = random.uniform(-1, 1, (4096, 1)).astype(np.float32)
    headings = random.vonmises(math.pi + 0.5 * winds, 20).astype(np.float32)

    model = tpd.PolicyModel(keras.Sequential([keras.Input((1,)), VonMisesHead(1)]))
    model.compile(keras.optimizers.Adam(0.03))
    model.fit(winds, headings, batch_size=128, epochs=20, verbose=0)
    model.save("pilot.keras")

    # Loading a .keras file needs the two classes above. Acting from an export doesn't.
    model = keras.saving.load_model("pilot.keras")
    policy = tpd.load_policy(tpd.export_saved_model(model, "saved_models/pilot"))
    for wind in (-0.8, 0.8):
        (heading,) = policy.act([wind], deterministic=True)
        pilot = wrapped(math.pi + 0.5 * wind)
        print(f"In a wind of {wind}, the policy steers {heading:.2f} and the pilot {pilot:.2f}.")


if __name__ == "__main__":
    main()
