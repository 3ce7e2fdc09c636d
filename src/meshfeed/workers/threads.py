"""Jobs on threads of this process."""

import threading
import time
from concurrent.futures import Future
from queue import SimpleQueue

from meshfeed.core.jobs import Job, Outcome, Run, execute

JOIN_SECONDS = 2.0


def join_briefly(threads: list[threading.Thread]) -> None:
    """Wait for threads to end, but not for one that is stuck in a user's function."""
    deadline = time.monotonic() + JOIN_SECONDS
    for thread in threads:
        if thread is not threading.current_thread():  # the collector may close a pass from any thread
            thread.join(max(0, deadline - time.monotonic()))


class Threads:
    """Daemon threads: `ThreadPoolExecutor` would keep the process alive while a user's function hangs."""

    def __init__(self, run: Run, count: int) -> None:
        self.count, self._run = count, run
        self._queue: SimpleQueue[tuple[Job, Future[Outcome]] | None] = SimpleQueue()
        self._closed = False
        self._threads = [
            threading.Thread(target=self._work, name="meshfeed-worker", daemon=True) for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, job: Job) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        self._queue.put((job, future))
        if self._closed:
            future.cancel()
        return future

    def close(self) -> None:
        self._closed = True
        for _ in self._threads:
            self._queue.put(None)
        join_briefly(self._threads)

    def _work(self) -> None:
        while self._do(self._queue.get()):
            pass

    def _do(self, task: tuple[Job, Future[Outcome]] | None) -> bool:
        if task is None:
            return False
        job, future = task
        if self._closed:
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(execute(self._run, job))
            except BaseException as error:  # such as SystemExit from a user's function
                future.set_exception(error)
        return True
