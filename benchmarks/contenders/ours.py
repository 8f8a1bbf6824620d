"""This package, through its public heads."""

import tf_policy_dists as tpd
from benchmarks.contenders.tensorflow_steps import MODES as MODES
from benchmarks.contenders.tensorflow_steps import (
    compile_step,
    training_step,
    with_entropy_gradient,
)


def _head(problem):
    if problem.branches:
        head = tpd.MultiCategoricalHead(problem.branches)
    else:
        head = tpd.GaussianHead(problem.stored.shape[1], tanh_squash=True)
    head.build(problem.features.shape)
    head.kernel.assign(problem.kernel)
    head.bias.assign(problem.bias)
    return head


def acting(problem, mode):
    head = _head(problem)
    keys = ["sample", "total_log_probs"] + (["entropy"] if problem.branches else [])

    def step(features, mask=None):
        out = head(features, action_mask=mask)
        return [out[key] for key in keys]

    return compile_step(step, mode, problem.features, problem.mask)


def training(problem, mode):
    head = _head(problem)

    def score(features, stored, mask=None):
        dist = head.distribution(head.compute_params(features), mask)
        return dist.raw_log_prob(stored), dist.entropy()

    return training_step(score, head.trainable_weights, problem, mode)


def categorical(logits, mask):
    return with_entropy_gradient(
        logits, lambda x: tpd.MultiCategorical(x, action_mask=mask), tpd.MultiCategorical.log_probs
    )


def gaussian(mu, log_sigma, value, squash, query):
    dist = tpd.Gaussian(mu, log_sigma, squash)
    return {
        "entropy": dist.entropy,
        "log_prob": lambda: dist.log_prob(value),
        "raw_log_prob": lambda: dist.raw_log_prob(value),
        "own_log_prob": lambda: dist.sample_and_log_prob()[1],
        "kl": lambda: dist.kl(tpd.Gaussian(mu, value)),
    }[query]()
