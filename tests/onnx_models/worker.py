"""An unchanged ONNX Runtime program: runs each pickled (path, feeds, threads) from stdin."""

import pickle
import sys

import onnxruntime


def run(path, feeds, threads):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    return [session.run(None, feed) for feed in feeds]


while sys.stdin.buffer.peek(1):
    request = pickle.load(sys.stdin.buffer)
    try:
        answer = run(*request)
    except Exception as error:
        answer = str(error)
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.flush()
