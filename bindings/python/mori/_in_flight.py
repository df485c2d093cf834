"""Keeps what a transfer uses until it has ended, also if the program has dropped all of that."""

import _thread
import atexit
import collections
import contextlib
import functools
import os
import sys
import threading
import time

from mori import _core
from mori._arguments import INT64_MAX
from mori._errors import Error

_SWEEP_SECONDS = 0.01

# A finalizer can run in the middle of any code, so nothing here waits for a lock.
_held: dict[_core.Transfer, object] = {}
_dropped: collections.deque[_core.Transfer] = collections.deque()
_sweeping = _thread.allocate_lock()
_of_parents: list[object] = []


def hold(transfer: _core.Transfer, what: object) -> None:
    _held[transfer] = what


def release(transfer: _core.Transfer) -> None:
    """Drops what is held for a transfer that has ended."""
    _held.pop(transfer, None)


def release_when_ended(transfer: _core.Transfer) -> None:
    """Releases a transfer that the program has dropped, once it ends. A thread polls for that."""
    if transfer not in _held:
        return
    if _core.Transfer.ended([transfer])[0]:
        return release(transfer)
    _dropped.append(transfer)
    if _sweeping.acquire(blocking=False):
        try:
            _thread.start_new_thread(_sweep_until_none_is_left, ())
        except RuntimeError:  # The next transfer that is dropped tries again.
            _sweeping.release()


def _sweep_until_none_is_left() -> None:
    seconds = 0.0
    while True:
        time.sleep(max(_SWEEP_SECONDS, min(10 * seconds, 1)))
        start = time.monotonic()
        _sweep()
        seconds = time.monotonic() - start
        # The lock is released before the check, so that a transfer that is dropped just now gets
        # this thread or another.
        _sweeping.release()
        if not (_dropped and _sweeping.acquire(blocking=False)):
            return


def _sweep() -> None:
    transfers = [_dropped.popleft() for _ in range(len(_dropped))]
    for transfer, ended in zip(transfers, _core.Transfer.ended(transfers), strict=True):
        if ended:
            release(transfer)
        else:
            _dropped.append(transfer)


@functools.cache
def finish_at_exit() -> None:
    """Makes the process wait for its transfers at exit.

    Call this after making a finalizer that closes an agent: exit handlers run last to first.
    """
    atexit.register(_finish)
    # A forked worker of multiprocessing runs no exit handlers, but it inherits and runs those of
    # `threading`.
    with contextlib.suppress(RuntimeError):  # The process is already ending.
        threading._register_atexit(_finish_in_worker)  # type: ignore[attr-defined]


def _finish_in_worker() -> None:
    """Makes a worker of multiprocessing wait for its transfers once its other threads have ended.

    Those threads can still post, and may end only after this function has returned.
    """
    process = sys.modules.get("multiprocessing.process")
    if process is not None and process.parent_process() is not None:
        try:
            threading.Thread(target=_finish_after_threads, name="mori-finish", daemon=False).start()
        except RuntimeError:  # The process has no thread to spare.
            _finish()


def _finish_after_threads() -> None:
    ours = threading.current_thread(), threading.main_thread()
    while others := [
        each
        for each in threading.enumerate()
        if each.is_alive() and not (each.daemon or each in ours)
    ]:
        others[0].join()
    _finish()


def _finish() -> None:
    if not hasattr(sys, "last_value"):  # which an uncaught exception sets
        with contextlib.suppress(Error):
            _core.Transfer.wait_all(list(_held), INT64_MAX)


def _leave_to_parent() -> None:
    global _sweeping
    _of_parents.append((_held.copy(), list(_dropped)))
    _held.clear()
    _dropped.clear()
    _sweeping = _thread.allocate_lock()


os.register_at_fork(after_in_child=_leave_to_parent)
