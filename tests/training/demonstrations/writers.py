"""Writes demonstrations for tests. The .demo writer spells out protobuf's wire format by itself."""

import struct
import warnings
from pathlib import Path

import numpy as np
import optree
import pytest
import tensorflow as tf


def _varint(number):
    number &= 2**64 - 1
    head = bytes([number & 127 | (128 if number > 127 else 0)])
    return head + (_varint(number >> 7) if number > 127 else b"")


def _integer(field, value):
    return _varint(field << 3) + _varint(int(value)) if value else b""


def _prefixed(content):
    return _varint(len(content)) + content


def _nested(field, content):
    return _varint(field << 3 | 2) + _prefixed(content)


def _integers(field, values):
    return _nested(field, b"".join(_varint(int(x)) for x in values)) if len(values) else b""


def _floats(field, values):
    return _nested(field, struct.pack(f"<{len(values)}f", *values)) if len(values) else b""


def sensor(values, properties=(), name=b""):
    values = np.asarray(values)
    floats = _nested(4, _floats(1, values.ravel().tolist()))
    return _integers(1, values.shape) + floats + _integers(6, properties) + _nested(8, name)


def camera(shape, *images, mapping=()):
    """A compressed sensor of the declared `shape`, from uint8 images [height, width, 3]."""
    png = b"".join(tf.io.encode_png(image).numpy() for image in images)
    return _integers(1, shape) + _integer(2, 1) + _nested(3, png) + _integers(5, mapping)


def record(*sensors, continuous=(), discrete=(), old=(), done=False, masked=()):
    agent = _integer(8, done) + _integer(10, -7) + _integers(11, masked)
    agent += b"".join(_nested(13, x if isinstance(x, bytes) else sensor(x)) for x in sensors)
    action = _floats(1, old) + _floats(6, continuous) + _integers(7, discrete)
    return _nested(1, agent) + _nested(2, action)


def write_demo(path, records, size=0, branches=(), by_unity=False, is_old=False, **header):
    """`by_unity` ends the file as Unity's recorder does. `header`: `version`, `name`, `count`."""
    name = header.get("name", b"Test")
    meta = _integer(1, header.get("version", 1)) + (_nested(2, name) if name else b"")
    meta += _integer(3, header.get("count", len(records)))
    if is_old:
        brain = _integers(3, branches or [size]) + _integer(6, bool(size))
    else:
        brain = _nested(9, _integer(1, size) + _integer(2, len(branches)) + _integers(3, branches))
    body = b"".join(map(_prefixed, [brain, *records]))
    Path(path).write_bytes(_prefixed(meta).ljust(33, b"\0") + body + (meta if by_unity else b""))
    return Path(path)


def _column(*rows):
    return list(rows) if isinstance(rows[0], str) else np.array(rows)


def write_minari(folder, env, expert, /, episodes=20, **options):
    """Plays `expert(env)` in `env`, and returns the folder of the Minari data set."""
    minari = pytest.importorskip("minari")
    buffers = []
    for seed in range(episodes):
        observation, info = env.reset(seed=seed)
        seen, steps, is_over = [(observation, info)], [], False
        while not is_over:
            action = expert(env)
            observation, reward, terminated, truncated, info = env.step(action)
            seen.append((observation, info))
            steps.append((action, reward, terminated, truncated))
            is_over = terminated or truncated
        observations, infos = optree.tree_map(_column, *seen)
        actions, rewards, terminations, truncations = optree.tree_map(
            lambda *rows: np.array(rows), *steps
        )
        buffers.append(
            minari.data_collector.EpisodeBuffer(
                observations=observations,
                actions=actions,
                rewards=list(rewards),
                terminations=list(terminations),
                truncations=list(truncations),
                infos=infos,
            )
        )
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setenv("MINARI_DATASETS_PATH", str(Path(folder).absolute()))
        minari.create_dataset_from_buffers(
            "expert-v0",
            buffers,
            observation_space=env.observation_space,
            action_space=env.action_space,
            **options,
        )
    return Path(folder, "expert-v0")
