"""Every head through its config, a SavedModel and a .keras file."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_policy_dists as tpd
from tests.checks import assert_close, assert_same_structure, run_python
from tests.layers.shared.suite import (
    CASES,
    ROWS,
    SEEDS,
    built,
    call,
    each_case,
    features,
    flat,
    functional_model,
    mask_for,
)


@each_case
def test_config_round_trip(case):
    head, out = built(case)
    config = json.dumps(keras.saving.serialize_keras_object(head))
    copy = keras.saving.deserialize_keras_object(json.loads(config))
    copy.set_weights(head.get_weights())
    again = call(case, copy, features(ROWS), action_mask=mask_for(head, ROWS), seed=SEEDS)
    assert_same_structure(again, out)


@pytest.mark.slow
@each_case
def test_saved_model(case, tmp_path):
    head, x = built(case)[0], tf.constant(features(ROWS))
    path = tpd.export_saved_model(functional_model(case, head, seeded=False), tmp_path)
    loaded = tf.saved_model.load(str(path))
    signatures = loaded.signatures
    assert set(signatures) == {"serving_default", "deterministic", "seeded", "evaluate"}

    def sample_of(reply):
        names = sorted(name for name in reply if name.split("/")[0] == "sample")
        return {name: reply[name] for name in names}

    seeded = signatures["seeded"](x=x, seed=SEEDS, deterministic=np.zeros(ROWS, bool))
    greedy = signatures["deterministic"](x=x)
    given = {k.replace("sample", "given_action", 1): v for k, v in sample_of(seeded).items()}
    scored = signatures["evaluate"](x=x, **given)
    expected = call(case, head, x, seed=SEEDS)
    assert_close(flat(sample_of(seeded)), flat(expected["sample"]))
    assert_close(seeded["total_log_probs"], expected["total_log_probs"])
    assert_close(scored["total_log_probs"], expected["total_log_probs"], 1e-3)
    assert_close(flat(sample_of(greedy)), flat(call(case, head, x, deterministic=True)["sample"]))
    assert np.isfinite(flat(signatures["serving_default"](x=x))).all()


RELOAD = """
import pathlib, sys
import examples.own_distribution, tests.layers.cases.units, keras, numpy as np
folder = pathlib.Path(sys.argv[1])
for path in folder.glob("*.keras"):
    out = keras.saving.load_model(path)(dict(np.load(folder / "inputs.npz")))
    np.savez(path.with_suffix(".npz"), *keras.tree.flatten(out))
"""


@pytest.mark.slow
def test_keras_files_load_in_a_new_process(tmp_path):
    inputs = {"x": features(ROWS), "row_seed": SEEDS}
    np.savez(tmp_path / "inputs.npz", **inputs)
    models = {case.name: functional_model(case, built(case)[0]) for case in CASES}
    for name, model in models.items():
        model.save(tmp_path / f"{name}.keras")
    run_python("-c", RELOAD, tmp_path)
    for name, model in models.items():
        reloaded = list(np.load(tmp_path / f"{name}.npz").values())
        assert_close(flat(reloaded), flat(keras.tree.flatten(model(inputs))))
