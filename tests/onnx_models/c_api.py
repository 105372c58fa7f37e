"""Serves a model through the C API of several copies of ONNX Runtime, all in this process.

Usage: c_api.py MODEL KPGEMM_LIBRARY HOST...    where a host is a libonnxruntime.so, or `python`.
"""

import ctypes
import sys
from ctypes import byref, c_char_p, c_void_p

import numpy as np

X = np.ones((2, 7), np.float32)
# Positions in OrtApi.
GET_ERROR_MESSAGE, CREATE_ENV, CREATE_SESSION, RUN, CREATE_OPTIONS = 2, 3, 7, 9, 10
CREATE_TENSOR, GET_DATA, CREATE_CPU_INFO, REGISTER_LIBRARY = 49, 51, 69, 228


def python_session(model, library):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(library)
    session = onnxruntime.InferenceSession(model, options)
    return lambda: session.run(None, {"x": X})[0].ravel().tolist()


def c_session(host, model, library):
    get_base = ctypes.CDLL(host).OrtGetApiBase
    get_base.restype = ctypes.POINTER(c_void_p)
    api = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), ctypes.c_uint32)(get_base()[0])(17)

    def call(slot, *arguments):
        if status := ctypes.CFUNCTYPE(c_void_p, *[c_void_p] * len(arguments))(api[slot])(
            *arguments
        ):
            sys.exit(ctypes.CFUNCTYPE(c_char_p, c_void_p)(api[GET_ERROR_MESSAGE])(status).decode())

    def make(slot, *arguments):
        call(slot, *arguments, byref(made := c_void_p()))
        return made

    env, options = make(CREATE_ENV, 3, b"test"), make(CREATE_OPTIONS)
    call(REGISTER_LIBRARY, options, library.encode())
    session = make(CREATE_SESSION, env, model.encode(), options)
    shape = (ctypes.c_int64 * 2)(*X.shape)
    x = make(CREATE_TENSOR, make(CREATE_CPU_INFO, 0, 0), X.ctypes.data, X.nbytes, shape, 2, 1)

    def run():
        y = make(RUN, session, None, (c_char_p * 1)(b"x"), byref(x), 1, (c_char_p * 1)(b"y"), 1)
        return ctypes.cast(make(GET_DATA, y), ctypes.POINTER(ctypes.c_float))[:10]

    return run


if __name__ == "__main__":
    model, library, *hosts = sys.argv[1:]
    sessions = [
        python_session(model, library) if host == "python" else c_session(host, model, library)
        for host in hosts
    ]
    print([run() for run in sessions])
