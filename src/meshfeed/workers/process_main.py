"""The life of a worker process."""

import ctypes
import mmap
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress

import numpy as np

from meshfeed.workers.failures import dump_failure
from meshfeed.workers.pickling import Parts, load_pipeline
from meshfeed.workers.remote import answer, borrow_chunks
from meshfeed.workers.watch import NAMED_RECORDS, Position
from meshfeed.workers.wire import map_stored, receive, send

REPLY, WANTS_ROWS = range(2)  # the kinds of message from a worker
_PR_SET_PDEATHSIG = 1


class Board:
    """A worker's position, in memory that the trainer can read while the worker hangs or once it is dead."""

    BYTES = 8 * (2 + NAMED_RECORDS)

    def __init__(self, descriptor: int) -> None:
        self._words = np.frombuffer(mmap.mmap(descriptor, self.BYTES), np.int64)

    def write(self, step: int, records: np.ndarray) -> None:
        named = records[:NAMED_RECORDS]
        self._words[2 : 2 + len(named)] = named
        self._words[:2] = step, len(records)

    def clear(self) -> None:
        self._words[1] = 0

    def read(self) -> Position | None:
        step, rows, *records = self._words.tolist()
        return Position(step, rows, records[:rows]) if rows else None


def main(link: socket.socket, trainer: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the trainer's to handle
    _die_with(trainer)
    link.set_inheritable(False)
    link.setblocking(True)
    with suppress(ConnectionError):
        _serve(link)


def _serve(link: socket.socket) -> None:
    asking = threading.Lock()

    def ask(message: Parts) -> Parts:
        with asking:
            send(link, WANTS_ROWS, message)
            return receive(link)[1]

    if not (descriptors := socket.recv_fds(link, 1, 2)[1]):
        return
    try:
        run, codec = load_pipeline(map_stored(descriptors[0]))
    except BaseException as error:
        send(link, REPLY, dump_failure(error))
        return
    run.on_begin = Board(descriptors[1]).write
    borrow_chunks(run, codec, ask)
    send(link, REPLY, codec.dumps(None))
    while True:
        reply = answer(run, codec, receive(link)[1])
        for stream in sys.stdout, sys.stderr:  # a worker ends by SIGKILL, which would lose what it printed
            stream.flush()
        send(link, REPLY, reply)
        del reply


def _die_with(trainer: int) -> None:
    if sys.platform == "linux":  # this works even while a function holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == trainer:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, name="meshfeed-lifeline", daemon=True).start()
