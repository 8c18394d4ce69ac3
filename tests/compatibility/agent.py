"""Runs calls in one release's Python, so that a test can use two releases side by side.

Plain data is copied between the processes. Any other object stays here, and the test gets a handle.
"""

import io
import pickle
import sys
import traceback
import warnings
from multiprocessing.connection import Connection

import numpy as np

_COPIED = (type(None), int, float, complex, str, bytes, list, tuple, dict, set, np.ndarray)


class _Held:
    def __init__(self, number):
        self.number = number


class _Pickler(pickle.Pickler):
    def persistent_id(self, value):
        return value.number if isinstance(value, _Held) else None


def serve(connection):
    held = [None]

    def outgoing(value):
        if type(value) in (list, tuple):
            return type(value)(map(outgoing, value))
        if isinstance(value, (*_COPIED, np.generic)):
            return value
        held.append(value)
        return _Held(len(held) - 1)

    while True:
        try:
            unpickler = pickle.Unpickler(io.BytesIO(connection.recv_bytes()))
        except EOFError:
            return
        unpickler.persistent_load = held.__getitem__
        try:
            function, arguments, keywords = unpickler.load()
            answer = None, outgoing(function(*arguments, **keywords))
        except Exception as error:
            answer = (type(error).__name__, str(error), traceback.format_exc()), None
        file = io.BytesIO()
        _Pickler(file).dump(answer)
        connection.send_bytes(file.getvalue())


if __name__ == "__main__":
    # Nothing in these tests drops data, so a DataWarning is a failure.
    warnings.simplefilter("error", UserWarning)
    serve(Connection(int(sys.argv[1])))
