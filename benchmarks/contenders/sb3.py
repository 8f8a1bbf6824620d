"""Stable-Baselines3's squashed Gaussian, and sb3-contrib's masked multi-categorical."""

import torch
from sb3_contrib.common.maskable.distributions import MaskableMultiCategoricalDistribution
from stable_baselines3.common.distributions import (
    DiagGaussianDistribution,
    SquashedDiagGaussianDistribution,
    kl_divergence,
)

from benchmarks.contenders.problems import ENTROPY_BONUS

MODES = ["eager"]
torch.distributions.Distribution.set_default_validate_args(False)  # Its fastest setting.


def _branches(logits, mask, sizes):
    dist = MaskableMultiCategoricalDistribution(sizes).proba_distribution(logits)
    dist.apply_masking(mask)
    return dist


def _squashed(params):
    mu, log_sigma = params.chunk(2, -1)
    dist = SquashedDiagGaussianDistribution(mu.shape[-1])
    return dist.proba_distribution(mu, log_sigma.clamp(-20, 2))


def _dense(problem):
    weights = [torch.tensor(w, requires_grad=True) for w in (problem.bias, problem.kernel)]
    features = torch.tensor(problem.features)
    return weights, lambda: torch.addmm(weights[0], features, weights[1])


def acting(problem, mode):
    _, dense = _dense(problem)

    @torch.inference_mode()
    def step():
        if not problem.branches:
            dist = _squashed(dense())
            sample = dist.sample()
            return sample, dist.log_prob(sample, dist.gaussian_actions)
        dist = _branches(dense(), problem.mask, problem.branches)
        sample = dist.sample()
        return sample, dist.log_prob(sample), dist.entropy()

    return step


def training(problem, mode):
    weights, dense = _dense(problem)
    stored = torch.tensor(problem.stored)

    def step():
        if problem.branches:
            dist = _branches(dense(), problem.mask, problem.branches)
            log_prob, entropy = dist.log_prob(stored), dist.entropy()
        else:
            dist = _squashed(dense())  # The squashed law has no entropy here.
            log_prob = dist.log_prob(stored.tanh(), stored)
            entropy = dist.distribution.entropy().sum(-1)
        loss = -log_prob.mean() - ENTROPY_BONUS * entropy.mean()
        return log_prob.detach(), torch.autograd.grad(loss, weights)

    return step


def categorical(logits, mask):
    logits = torch.tensor(logits, requires_grad=True)
    dist = _branches(logits, mask, [3])
    log_probs = torch.stack([dist.log_prob(torch.tensor([[action]])) for action in range(3)], 1)
    (gradient,) = torch.autograd.grad(dist.entropy().sum(), logits)
    return log_probs.detach().numpy(), dist.entropy().detach().numpy(), gradient.numpy()


def gaussian(mu, log_sigma, value, squash, query):
    mu, log_sigma, value = map(torch.tensor, (mu, log_sigma, value))
    family = SquashedDiagGaussianDistribution if squash else DiagGaussianDistribution
    dist = family(1).proba_distribution(mu, log_sigma)
    answer = {
        "entropy": dist.entropy,
        "log_prob": lambda: dist.log_prob(value),
        "raw_log_prob": lambda: dist.log_prob(value.tanh(), value),
        "own_log_prob": lambda: dist.log_prob_from_params(mu, log_sigma)[1],
        "kl": lambda: kl_divergence(dist, family(1).proba_distribution(mu, value)),
    }[query]()
    if answer is None:
        raise NotImplementedError
    return answer
