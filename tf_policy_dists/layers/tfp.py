"""The head for any TensorFlow Probability distribution."""

import copy
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.distributions.tfp.bridge import TfpDistribution, TfpFamily
from tf_policy_dists.layers.head import PolicyHead, register_head
from tf_policy_dists.specs.action_spaces import describe_box


@register_head
class TfpHead(PolicyHead):
    """Actions from a TensorFlow Probability distribution whose parameters a dense layer computes.

    In `template`, each `tf.Variable` stands for a learned parameter, and constants stay fixed. The
    parameter is constraint(start + its piece of `params`): it starts at the variable's value, and
    stays in range by TFP's default constraint, or the bijector of a `TransformedVariable`. The
    template is saved as data, with no code, and its own variables are never trained.

    `sample` is [..., *batch_shape, *event_shape] of the template, and `log_probs` is [..., 1]. If
    the template ends in a bijector with no variables, such as tanh, `raw_sample` is the value
    before it, except over a simplex or a sphere. Where TFP has no exact entropy, `entropy_estimate`
    takes the place of `entropy`. An export describes the actions as an unbounded Box.

    Distributions with a quantile function, multivariate normals, categoricals, Bernoullis, and
    their mixtures and transforms are drawn from this package's noise: row seeds work everywhere,
    and the greedy action is the median (in a mixture, of the likeliest component). Others use TFP's
    sampler one row at a time, which is slow and can draw differently under XLA, and their greedy
    action is the mode or, failing that, the mean (if that is no action, the rounded mean or one
    fixed draw). With no mode or mean, greedy calls and exports fail. See `PolicyHead` for the call.

    Accuracy is TFP's: a float32 `TruncatedNormal` loses about 1e-7 z² of log-prob for a mean z
    sigmas outside its bounds. An action outside the support, or exactly on a bijector's bound, has
    the log-prob -1e30 and no gradient. An infinite density has the log-prob 87. A reparameterised
    draw can round onto the bound of an inner bijector, so put a squash outermost.

    LiteRT and ONNX take `Normal`, `LogNormal`, `LogitNormal`, `HalfNormal`, `TruncatedNormal`,
    `MultivariateNormalDiag`, `MultivariateNormalTriL`, `Laplace` and `Logistic`, and a normal's
    `Independent`, `Sample`, `MixtureSameFamily` or `Tanh`. For a Beta, a Dirichlet or a
    categorical there, use the built-in head.

    Args:
        template: One action's distribution, made of classes in `tfp.distributions` and
            `tfp.bijectors`. Give each variable its full shape, and a categorical `logits`: TFP
            0.25's constraint for `probs` fails under current NumPy. For a joint distribution, put
            a head for each part in a `CompositeHead`.
        reparameterize: Whether gradients flow through the sample. TFP must support it.

    Example:
        >>> from tensorflow_probability import distributions as tfd
        >>> head = tpd.TfpHead(tfd.Laplace(loc=tf.Variable([1.0, 2.0]), scale=0.5))
        >>> head(tf.zeros([1, 8]), deterministic=True)["sample"].numpy()
        array([[1., 2.]], dtype=float32)
    """

    def __init__(self, template: Any, reparameterize: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._family = TfpFamily(template)
        if reparameterize and not self._family.is_pathwise:
            raise ValueError(
                "`reparameterize=True` needs a template that TensorFlow Probability can "
                f"reparameterise. Received: {self._family.name}. Use the gradient of its log-prob."
            )
        self.reparameterize = reparameterize

    @property
    def params_size(self) -> int:
        return self._family.params_size

    def make_distribution(self, params: tf.Tensor, action_mask: Any) -> TfpDistribution:
        return TfpDistribution(params, self._family, self.reparameterize)

    def describe_actions(self) -> dict[str, Any]:
        dtype, infinite = self._family.sample_dtype, np.full(self._family.shape, np.inf)
        name = self.params_dtype if dtype.is_floating else dtype.name
        return describe_box(-infinite, infinite, name)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "template": copy.deepcopy(self._family.recipe),
            "reparameterize": self.reparameterize,
        }
