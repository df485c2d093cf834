"""Gives mori's log to a Python callback, on a thread of its own."""

import atexit
import contextlib
import logging
import os
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from mori import _constants as c
from mori import _core
from mori._arguments import keyword
from mori._errors import InvalidArgumentError

_LEVELS = {"off": c.MORI_LOG_OFF, "warning": c.MORI_LOG_WARNING, "info": c.MORI_LOG_INFO}
# How long the end of a program waits for a callback that is running.
_EXIT_SECONDS = 2.0


@dataclass(frozen=True)
class LogRecord:
    """One line of mori's log. Its strings have no control characters.

    `level` is "warning" or "info", and `time` is as from `time.time()`. `rank` and `device` are
    None where they are not known. `line` has all of these, the host and the process, as standard
    error would get it.
    """

    level: str
    time: float
    rank: int | None
    device: str | None
    message: str
    line: str


Callback = Callable[[LogRecord], object]


class _Reader:
    """Takes lines out of the extension's queue. A process has at most one, which never ends."""

    def __init__(self) -> None:
        self.callback: Callback | None = None
        self.lock = threading.RLock()  # held while the callback runs or changes
        self.pipe = os.pipe()
        os.set_blocking(self.pipe[1], False)
        self.queue = _core.LogQueue(self.pipe[1])
        threading.Thread(target=self._run, name="mori-log", daemon=True).start()
        atexit.register(_finish)
        # The workers of multiprocessing end without atexit's functions.
        with contextlib.suppress(AttributeError, RuntimeError):
            threading._register_atexit(_flush)  # type: ignore[attr-defined]

    def _run(self) -> None:
        while os.read(self.pipe[0], 4096):
            while self._deliver():
                pass

    def _take(self) -> LogRecord | None:
        if (taken := self.queue.take()) is not None:
            level, nanoseconds, rank, device, message, line = taken
            name = "warning" if level == c.MORI_LOG_WARNING else "info"
            known_rank = None if rank < 0 else rank
            return LogRecord(name, nanoseconds / 1e9, known_rank, device or None, message, line)
        if dropped := self.queue.take_dropped():
            message = f"the log has lost {dropped} lines, since its callback was too slow"
            return LogRecord("warning", time.time(), None, None, message, f"mori: {message}")
        return None

    def _deliver(self) -> bool:
        with self.lock:
            record = self._take()
            if record is not None and self.callback is not None:
                try:
                    self.callback(record)
                except (Exception, SystemExit):
                    traceback.print_exc()
            return record is not None

    def flush(self) -> None:
        """Delivers what is waiting. The limit is for a callback whose own calls log."""
        for _ in range(_core.LOG_QUEUE_LINES + 1):
            if not self._deliver():
                return


_reader: _Reader | None = None
_starting = threading.Lock()


def _to_logger(logger: logging.Logger) -> Callback:
    def forward(record: LogRecord) -> None:
        rank = "" if record.rank is None else f"rank {record.rank}"
        source = f"{rank} {record.device or ''}".strip()
        logger.log(
            logging.WARNING if record.level == "warning" else logging.INFO,
            "%s",
            f"{source}: {record.message}" if source else record.message,
            extra={"mori": record},
        )

    return forward


def set_log_callback(
    callback: Callable[[LogRecord], object] | logging.Logger | None, level: str | None = None
) -> None:
    """Gives mori's log to a function or a `logging.Logger`, or with None to standard error.

    `level` is "off", "warning" or "info". By default it is MORI_LOG, but a logger gets all lines
    and applies its own level. A logger's records have the `LogRecord` as their `mori` attribute.

    The callback runs soon after each line, on a thread of its own, and may call mori. Up to 1,024
    lines wait for it, and a warning counts any that are lost. Those that are waiting go to the
    earlier callback before this call returns, and to the last one when the program ends. A forked
    child starts without a callback.
    """
    global _reader
    chosen = c.MORI_LOG_DEFAULT if level is None else keyword("level", level, _LEVELS)
    if isinstance(callback, logging.Logger):
        callback, chosen = _to_logger(callback), chosen or c.MORI_LOG_INFO
    if callback is not None and not callable(callback):
        raise InvalidArgumentError(
            f"callback is a {type(callback).__name__}, but must be a function, a logger or None"
        )
    with _starting:
        if _reader is None and callback is not None:
            _reader = _Reader()
        reader = _reader
    if reader is None:
        _core.log_to_stderr(chosen)
        return
    with reader.lock:
        if callback is None:
            _core.log_to_stderr(chosen)
        reader.flush()
        reader.callback = callback
        if callback is not None:
            reader.queue.attach(chosen)


def _flush() -> None:
    if _reader is not None and _reader.lock.acquire(timeout=_EXIT_SECONDS):
        try:
            _reader.flush()
        finally:
            _reader.lock.release()


def _finish() -> None:
    if _reader is not None and _reader.callback is not None:
        _core.log_to_stderr(c.MORI_LOG_DEFAULT)
        _flush()


def _leave_to_parent() -> None:
    global _reader, _starting
    if _reader is not None:
        for end in _reader.pipe:
            os.close(end)
    _reader, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_leave_to_parent)
