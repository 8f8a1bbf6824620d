"""This package, through its public heads."""

import keras
import numpy as np

import tf_policy_dists as tpd
from benchmarks.contenders.tensorflow_steps import MODES as MODES
from benchmarks.contenders.tensorflow_steps import compile_step, training_step


def _head(problem):
    if problem.candidates is not None:
        head = tpd.PointerHead()
    elif problem.is_grid:
        cell = tpd.MultiCategoricalHead(problem.branches, optional_branches=True)
        head = tpd.PerUnitHead(cell, unit_axes=2)
    elif problem.branches:
        head = tpd.MultiCategoricalHead(problem.branches)
    else:
        head = tpd.GaussianHead(problem.stored.shape[1], tanh_squash=True)
    head.build(keras.tree.map_structure(np.shape, problem.inputs))
    head.kernel.assign(problem.kernel)
    head.bias.assign(problem.bias)
    return head


def acting(problem, mode):
    head = _head(problem)
    keys = ["sample", "total_log_probs"] + (["entropy"] if problem.branches else [])

    def step(features, mask=None):
        out = head(features, action_mask=mask)
        return [out[key] for key in keys]

    return compile_step(step, mode, problem.inputs, problem.mask)


def training(problem, mode):
    head = _head(problem)

    def score(features, stored, mask=None):
        if problem.is_grid:  # Unlike `distribution`, a call knows that no unit is absent.
            out = head(features, action_mask=mask, given_action=stored)
            return out["total_log_probs"][:, 0], out["entropy"]
        dist = head.distribution(head.compute_params(features), mask)
        return dist.raw_log_prob(stored), dist.entropy()

    return training_step(score, head.trainable_weights, problem, mode)
