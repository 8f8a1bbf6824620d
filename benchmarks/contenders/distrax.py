"""Distrax under `jax.jit`: one `Categorical` per branch, and a normal under `Tanh`."""

import distrax
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.contenders.problems import ENTROPY_BONUS, LOOP, NUDGE

MODES = ["jit", LOOP]
TANH = distrax.Block(distrax.Tanh(), 1)


def _branches(logits, mask, sizes):
    parts = jnp.split(jnp.where(mask, logits, -jnp.inf), np.cumsum(sizes)[:-1], -1)
    return [distrax.Categorical(part) for part in parts]


def _normal(params):
    mu, log_sigma = jnp.split(params, 2, -1)
    return distrax.Independent(distrax.Normal(mu, jnp.exp(jnp.clip(log_sigma, -20, 2))), 1)


def _score_branches(branches, actions):
    log_prob = sum(each.log_prob(a) for each, a in zip(branches, actions, strict=True))
    return log_prob, sum(each.entropy() for each in branches)


def _score_raw(normal, raw):
    return normal.log_prob(raw) - TANH.forward_log_det_jacobian(raw)


def _compiled(step, mode, problem, *inputs, trains=False):
    """`step` takes a random key, the weights and `inputs`."""
    arguments = jax.device_put([jax.random.key(0), (problem.kernel, problem.bias), *inputs])

    def nudged(x, nudge):
        return x & (nudge < 1) if x.dtype == bool else x + nudge.astype(x.dtype)

    def loop(steps, key, weights, *inputs):
        def body(index, carry):
            nudge, weights = carry
            now = jax.tree.map(lambda x: nudged(x, nudge), inputs)
            results = step(jax.random.fold_in(key, index), weights, *now)
            if trains:
                results, gradients = results
                weights = jax.tree.map(lambda w, g: w - NUDGE * g, weights, gradients)
            total = sum(x.astype(jnp.float32).sum() for x in jax.tree.leaves(results))
            return NUDGE * total, weights

        return jax.lax.fori_loop(0, steps, body, (jnp.float32(0), weights))[0]

    function = jax.jit(loop if mode == LOOP else step)
    return lambda *steps: jax.block_until_ready(function(*steps, *arguments))


def acting(problem, mode):
    def step(key, weights, features, mask):
        params = features @ weights[0] + weights[1]
        if not problem.branches:
            return distrax.Transformed(_normal(params), TANH).sample_and_log_prob(seed=key)
        branches = _branches(params, mask, problem.branches)
        keys = jax.random.split(key, len(branches))
        actions = [each.sample(seed=k) for each, k in zip(branches, keys, strict=True)]
        return jnp.stack(actions, -1), *_score_branches(branches, actions)

    return _compiled(step, mode, problem, problem.features, problem.mask)


def training(problem, mode):
    def loss(weights, features, stored, mask):
        params = features @ weights[0] + weights[1]
        if problem.branches:
            log_prob, entropy = _score_branches(_branches(params, mask, problem.branches), stored.T)
        else:
            normal = _normal(params)  # The squashed law has no entropy here.
            log_prob, entropy = _score_raw(normal, stored), normal.entropy()
        return -log_prob.mean() - ENTROPY_BONUS * entropy.mean(), log_prob

    def step(key, weights, features, stored, mask):
        return jax.grad(loss, has_aux=True)(weights, features, stored, mask)[::-1]

    inputs = problem.features, problem.stored, problem.mask
    return _compiled(step, mode, problem, *inputs, trains=True)
