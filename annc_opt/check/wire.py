"""Sends objects between a worker and its parent. Arrays go one by one, to spare copies of all."""

from __future__ import annotations

import pickle
from multiprocessing.connection import Connection
from typing import Any


def send(connection: Connection, message: object) -> None:
    buffers: list[pickle.PickleBuffer] = []
    outline = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    connection.send((outline, len(buffers)))
    for buffer in buffers:
        connection.send_bytes(buffer.raw())


def receive(connection: Connection) -> Any:
    outline, count = connection.recv()
    return pickle.loads(outline, buffers=[bytearray(connection.recv_bytes()) for _ in range(count)])
