"""A stand-in for TF Serving's gRPC `Predict`, which answers from real exports."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from tests.serving.c_api import Session


class Exports(prediction_service_pb2_grpc.PredictionServiceServicer):
    def __init__(self, folder):
        self._folder = folder

    def Predict(self, request, context):
        versions = (self._folder / request.model_spec.name).glob("[0-9]*")
        session = Session(max(versions, key=lambda version: int(version.name)))
        inputs = {name: tf.make_ndarray(proto) for name, proto in request.inputs.items()}
        outputs = session.run(request.model_spec.signature_name, inputs)
        wanted = request.output_filter or outputs
        return predict_pb2.PredictResponse(
            outputs={name: tf.make_tensor_proto(outputs[name]) for name in wanted}
        )


@contextlib.contextmanager
def serving(folder):
    """Serves each folder of versions in `folder` by its name, and yields the loopback address."""
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool)
        prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(Exports(folder), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(None).wait()
