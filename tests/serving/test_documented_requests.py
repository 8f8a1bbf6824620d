"""The requests that docs/deploy.md shows are the ones that its export takes."""

import json
import re

import numpy as np
import tensorflow as tf

from tests.checks import ROOT
from tests.serving.c_api import Session


def test_the_rest_and_grpc_requests_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "deploy.md").read_text().partition("\n## LiteRT and ONNX")[0]
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    session = Session(names["version"])

    body = json.loads(re.search(r"curl .*? -d '(.*?)'", page, re.DOTALL)[1])
    assert body == json.loads(names["body"])
    infos = session.signatures[body["signature_name"]].inputs
    row = {
        name: np.array([value], tf.as_dtype(infos[name].dtype).as_numpy_dtype)
        for name, value in body["instances"][0].items()
    }
    over_rest = session.run(body["signature_name"], row)

    request = names["request"]
    tensors = {name: tf.make_ndarray(proto) for name, proto in request.inputs.items()}
    over_grpc = session.run(request.model_spec.signature_name, tensors)
    assert over_rest["valid"].tolist() == [True]
    assert over_rest["sample"].tolist() == over_grpc["sample"].tolist()
