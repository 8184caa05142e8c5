"""Writing step records on a background thread."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from ..appending import LogAppender
from .encoding import StepEncoder
from .records import StepRecord


class StepLog:
    """At most one record is in flight, so a killed process loses little.

    It synchronizes with queues only. An interrupt can leave a lock or a `Future` acquired forever,
    even in a `with` statement.
    """

    def __init__(self, open_appender: Callable[[], LogAppender], encoder: StepEncoder) -> None:
        self._open_appender, self._encoder = open_appender, encoder
        self._appender: LogAppender | None = None
        self._queue: SimpleQueue[tuple[StepRecord, int] | None] = SimpleQueue()
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._submitted_count = self._written_count = 0
        self._error: Exception | None = None

    def open(self) -> LogAppender:
        """Create the file on first use, by when the process knows its rank."""
        if self._appender is None:
            self._appender = self._open_appender()
            threading.Thread(target=self._write_queued, name="tl.watch", daemon=True).start()
        return self._appender

    def submit(self, record: StepRecord) -> None:
        """Wait for the previous record, and queue this one. Submitting it twice is harmless."""
        self.wait()
        self._queue.put((record, self._submitted_count + 1))
        self._submitted_count += 1

    def wait(self) -> None:
        """Wait until every submitted record is written, and raise the first error."""
        self.open()
        self._wait_until_idle()
        if self._error:
            raise self._error

    def close(self, *, is_complete: bool) -> None:
        self._queue.put(None)
        self._wait_until_idle()
        if self._appender:
            self._appender.close(is_complete=is_complete)

    def _wait_until_idle(self) -> None:
        while self._written_count < self._submitted_count or not self._wakeups.empty():
            # Another waiting thread may take the wakeup.
            with suppress(Empty):
                self._wakeups.get(timeout=0.1)

    def _write_queued(self) -> None:
        assert self._appender
        while item := self._queue.get():
            record, count = item
            try:
                if not (record.is_written or self._error):
                    record.is_written = True
                    self._encoder.append_record(record, self._appender)
            except Exception as error:
                self._error = error
            del item, record
            self._written_count = count
            self._wakeups.put(None)
