"""Inputs on which policy heads go wrong, each with its answer from independent maths.

A library's `categorical(logits, mask)` returns the log-probs, the entropy and the entropy's
gradient. Its `gaussian(mu, log_sigma, value, squash, query)` answers one query about a
one-dimensional law. Everything is float32, and asked through the library's public methods.
"""

import math

import numpy as np

HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2
LOW = 1 / (1 + math.e**2)  # The smaller of two probabilities whose logits differ by 2.
Z = np.linspace(-9, 9, 20_001)


def _log_tanh_slope(x):
    return math.log(4) - 2 * np.logaddexp(x, -x)


def _squashed_entropy(mu):
    density = np.exp(-(Z**2) / 2 - HALF_LOG_TWO_PI)
    return HALF_LOG_TWO_PI + 0.5 + np.trapezoid(density * _log_tanh_slope(mu + Z), Z)


def _categorical(logits, mask, read):
    return lambda library: read(*library.categorical(np.float32([logits]), np.bool_([mask])))


def _gaussian(mu, log_sigma, squash, query, value=0.0, rows=1, read=np.mean):
    def ask(library):
        arrays = (np.full((rows, 1), x, np.float32) for x in (mu, log_sigma, value))
        return read(np.asarray(library.gaussian(*arrays, squash, query), np.float64))

    return ask


# Name: (the right answer, the relative tolerance, how to ask).
CASES = {
    "logits 30, 2, 0, first masked: P(second)": (
        1 - LOW,
        1e-4,
        _categorical([30, 2, 0], [0, 1, 1], lambda log_probs, *_: np.exp(log_probs[0, 1])),
    ),
    "logits 0, -1e9, -1e9, first masked: P(second)": (
        0.5,
        1e-4,
        _categorical([0, -1e9, -1e9], [0, 1, 1], lambda log_probs, *_: np.exp(log_probs[0, 1])),
    ),
    "logits 1, 2, 3, second masked: entropy's slope": (
        2 * LOW * (1 - LOW),
        1e-4,
        _categorical([1, 2, 3], [1, 0, 1], lambda _, __, gradient: gradient[0, 0]),
    ),
    "logits 1000, 1000, 1000: log-prob": (
        -math.log(3),
        1e-4,
        _categorical([1000] * 3, [1] * 3, lambda log_probs, *_: log_probs[0, 0]),
    ),
    "wholly masked branch: e^entropy": (
        1.0,
        1e-4,
        _categorical([0] * 3, [0] * 3, lambda _, entropy, __: np.exp(entropy[0])),
    ),
    "squashed, mu 3, sigma 1: entropy": (
        _squashed_entropy(3),
        1e-4,
        _gaussian(3, 0, True, "entropy"),
    ),
    "squashed, mu 10: log-prob of pre-tanh 10": (
        -HALF_LOG_TWO_PI - _log_tanh_slope(10),
        1e-4,
        _gaussian(10, 0, True, "raw_log_prob", 10),
    ),
    "squashed: log-prob of +1 is finite": (
        1.0,
        0,
        _gaussian(0, 0, True, "log_prob", 1, read=lambda x: np.isfinite(x).all()),
    ),
    "mu 1, log-sigma -20: mean log-prob of own draws": (
        20 - HALF_LOG_TWO_PI - 0.5,
        1e-3,
        _gaussian(1, -20, False, "own_log_prob", rows=100_000),
    ),
    "log-sigmas 1e-4 apart: KL": (1e-8, 1e-2, _gaussian(0, 1e-4, False, "kl")),
}


def answers(library):
    """The library's answer to each case, or None where it has none."""

    def answer(ask):
        try:
            return float(ask(library))
        except NotImplementedError:
            return None

    return {name: answer(ask) for name, (_, _, ask) in CASES.items()}
