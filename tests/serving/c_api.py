"""Loads and runs a SavedModel as TF Serving does: the C++ loader, then `Session::Run`."""

import contextlib
import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import tensorflow as tf


class _Buffer(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("length", c_size_t), ("deallocator", c_void_p)]


class _Output(ctypes.Structure):
    _fields_ = [("operation", c_void_p), ("index", c_int)]


_PROTOTYPES = {
    "TF_NewStatus": (c_void_p, []),
    "TF_GetCode": (c_int, [c_void_p]),
    "TF_Message": (c_char_p, [c_void_p]),
    "TF_DeleteStatus": (None, [c_void_p]),
    "TF_NewGraph": (c_void_p, []),
    "TF_NewSessionOptions": (c_void_p, []),
    "TF_NewBuffer": (POINTER(_Buffer), []),
    "TF_LoadSessionFromSavedModel": (
        c_void_p,
        [c_void_p, c_void_p, c_char_p, c_void_p, c_int, c_void_p, c_void_p, c_void_p],
    ),
    "TF_GraphOperationByName": (c_void_p, [c_void_p, c_char_p]),
    "TF_SessionRun": (None, [c_void_p, c_void_p, *[c_void_p, c_void_p, c_int] * 2,
                             c_void_p, c_int, c_void_p, c_void_p]),
    "TF_AllocateTensor": (c_void_p, [c_int, c_void_p, c_int, c_size_t]),
    "TF_TensorData": (c_void_p, [c_void_p]),
    "TF_TensorByteSize": (c_size_t, [c_void_p]),
    "TF_TensorType": (c_int, [c_void_p]),
    "TF_NumDims": (c_int, [c_void_p]),
    "TF_Dim": (c_int64, [c_void_p, c_int]),
    "TF_DeleteTensor": (None, [c_void_p]),
    "TF_StringInit": (None, [c_void_p]),
    "TF_StringCopy": (None, [c_void_p, c_char_p, c_size_t]),
    "TF_StringGetDataPointer": (c_void_p, [c_void_p]),
    "TF_StringGetSize": (c_size_t, [c_void_p]),
}  # fmt: skip
_STRING_BYTES = 24  # The size of a TF_TString.

_api = ctypes.CDLL(str(next(Path(tf.sysconfig.get_lib()).glob("libtensorflow_cc.*"))))
for _name, (_result, _arguments) in _PROTOTYPES.items():
    getattr(_api, _name).restype = _result
    getattr(_api, _name).argtypes = _arguments


class Session:
    """One load of a version folder. `run` releases the GIL, so threads really overlap."""

    def __init__(self, folder):
        self._graph = _api.TF_NewGraph()
        buffer = _api.TF_NewBuffer()
        self._session = _checked(
            _api.TF_LoadSessionFromSavedModel,
            *(_api.TF_NewSessionOptions(), None, str(folder).encode()),
            *((c_char_p * 1)(b"serve"), 1, self._graph, buffer),
        )
        content = ctypes.string_at(buffer.contents.data, buffer.contents.length)
        self.meta_graph = tf.compat.v1.MetaGraphDef.FromString(content)
        self.signatures = {
            name: signature
            for name, signature in self.meta_graph.signature_def.items()
            if not name.startswith("__")
        }

    def run(self, signature, inputs, outputs=None):
        """The reply to one request: every output, or those named in `outputs`."""
        names = list(outputs or self.signatures[signature].outputs)
        with self.request(signature, inputs, names) as send:
            return dict(zip(names, send(read=_to_array), strict=True))

    @contextlib.contextmanager
    def request(self, signature, inputs, outputs):
        """Yields a function that sends `inputs`, and does little else than call `Session::Run`."""
        definition = self.signatures[signature]
        assert set(inputs) == set(definition.inputs)
        fed = (c_void_p * len(inputs))(*map(_to_tensor, inputs.values()))
        fetched = (c_void_p * len(outputs))()
        arguments = (
            *(self._session, None),
            *(self._endpoints(definition.inputs, inputs), fed, len(fed)),
            *(self._endpoints(definition.outputs, outputs), fetched, len(fetched)),
            *(None, 0, None),
        )

        def send(read=None):
            _checked(_api.TF_SessionRun, *arguments)
            reply = read and [read(tensor) for tensor in fetched]
            for tensor in fetched:
                _api.TF_DeleteTensor(tensor)
            return reply

        try:
            yield send
        finally:
            for tensor in fed:
                _api.TF_DeleteTensor(tensor)

    def _endpoints(self, tensor_infos, names):
        endpoints = []
        for name in names:
            operation, index = tensor_infos[name].name.split(":")
            found = _api.TF_GraphOperationByName(self._graph, operation.encode())
            endpoints.append(_Output(found, int(index)))
        return (_Output * len(endpoints))(*endpoints)


def _checked(function, *arguments):
    status = _api.TF_NewStatus()
    result = function(*arguments, status)
    code, message = _api.TF_GetCode(status), _api.TF_Message(status)
    _api.TF_DeleteStatus(status)
    if code:
        raise RuntimeError(message.decode())
    return result


def _to_tensor(array):
    array = np.ascontiguousarray(array)
    shape = (c_int64 * array.ndim)(*array.shape)
    if array.dtype.kind in "OSU":
        size = array.size * _STRING_BYTES
        tensor = _api.TF_AllocateTensor(tf.string.as_datatype_enum, shape, array.ndim, size)
        for place, text in zip(
            _strings_in(tensor), map(tf.compat.as_bytes, array.flat), strict=True
        ):
            _api.TF_StringInit(place)
            _api.TF_StringCopy(place, text, len(text))
        return tensor
    dtype = tf.as_dtype(array.dtype).as_datatype_enum
    tensor = _api.TF_AllocateTensor(dtype, shape, array.ndim, array.nbytes)
    ctypes.memmove(_api.TF_TensorData(tensor), array.ctypes.data, array.nbytes)
    return tensor


def _to_array(tensor):
    shape = [_api.TF_Dim(tensor, axis) for axis in range(_api.TF_NumDims(tensor))]
    if _api.TF_TensorType(tensor) == tf.string.as_datatype_enum:
        texts = [
            ctypes.string_at(_api.TF_StringGetDataPointer(place), _api.TF_StringGetSize(place))
            for place in _strings_in(tensor)
        ]
        return np.array(texts, object).reshape(shape)
    content = ctypes.string_at(_api.TF_TensorData(tensor), _api.TF_TensorByteSize(tensor))
    dtype = tf.as_dtype(_api.TF_TensorType(tensor)).as_numpy_dtype
    return np.frombuffer(content, dtype).reshape(shape)


def _strings_in(tensor):
    """The address of each entry of a string tensor."""
    start = _api.TF_TensorData(tensor) or 0
    return range(start, start + _api.TF_TensorByteSize(tensor), _STRING_BYTES)
