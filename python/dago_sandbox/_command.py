"""One command on a connection. No method waits; callers wait on `waiters`."""

from __future__ import annotations

import json
import struct
from collections import deque
from typing import Any

from ._connection import Connection, Waiters
from ._results import Output, Result, SandboxEndedError, SandboxError, Stream

#: How much output may be on its way, or wait for a reader that iterates.
WINDOW = 2 << 20
FIRST_CREDIT = 64 << 10
MAX_PIECE = 256 << 10
MAX_NOTES = 100
STREAMS: dict[bytes, Stream] = {b"o": "stdout", b"e": "stderr"}


def as_bytes(data: str | bytes) -> bytes:
    """A buffer that could still change is copied."""
    if isinstance(data, str):
        return data.encode()
    return data if isinstance(data, bytes) else bytes(memoryview(data))


class Command:
    def __init__(
        self,
        connection: Connection,
        start: dict[str, Any],
        max_capture: int,
        *,
        is_read: bool = False,
    ) -> None:
        """With `is_read`, nothing is dropped from the start, as after `set_read(True)`."""
        self.args: list[str] = start.get("command", [])
        self.truncated = False
        self._connection, self._lock = connection, connection.lock
        self.waiters = Waiters(self._lock)
        self._max_capture, self._is_read = max_capture, is_read
        self._held: deque[Output] = deque()
        self._sizes = {"stdout": 0, "stderr": 0}
        #: Output that has come, and for which no more has been granted.
        self._owed = 0
        self._input: deque[memoryview] = deque()
        self._credit, self._takes_input, self._ends_input = FIRST_CREDIT, start.get("input"), False
        self._notes: list[str] = []
        self._report: dict[str, Any] | None = None
        self._failure: str | None = None
        self._number = next(connection.numbers)
        connection.open_channel(self._number, self, {**start, "window": WINDOW})

    def is_over(self) -> bool:
        return self._report is not None or self._failure is not None

    def has_news(self) -> bool:
        return bool(self._held) or self.is_over()

    def has_sent(self) -> bool:
        return not self._input or self.is_over()

    def say(self, **message: object) -> None:
        with self._lock:
            if not self.is_over():
                self._connection.say(self._number, **message)

    def kill(self) -> None:
        self.say(type="kill")

    def write(self, data: str | bytes) -> None:
        """As with a pipe to `subprocess.run`, what a command does not read is no error."""
        view = memoryview(as_bytes(data))
        with self._lock:
            if not self._takes_input:
                raise ValueError("its standard input is closed; start it with stdin=True")
            self._input.extend([view] if view else [])
            self._connection.soon(self._send_input)

    def close_input(self) -> None:
        with self._lock:
            if self._takes_input:
                self._takes_input, self._ends_input = False, True
                self._connection.soon(self._send_input)

    def set_read(self, is_read: bool) -> None:
        """The command waits for a reader. With none, output past the cap is dropped."""
        with self._lock:
            self._is_read = is_read
            self._grant()

    def take(self) -> Output | None:
        """Once it `has_news`. `None` is the end."""
        with self._lock:
            if not self._held:
                self._outcome()
                return None
            piece = self._held.popleft()
            self._sizes[piece.stream] -= len(piece.data)
            self._grant()
            return piece

    def captured(self, stream: Stream) -> bytes:
        with self._lock:
            return b"".join(piece.data for piece in self._held if piece.stream == stream)

    def result(self) -> Result:
        """Once it `is_over`."""
        report = self._outcome()
        notes = self._notes + ([report["message"]] if report.get("message") else [])
        stdout, stderr = self.captured("stdout"), self.captured("stderr")
        status, reason = report["exit_status"], report["reason"]
        return Result(self.args, stdout, stderr, status, reason, self.truncated, notes, report)

    def _outcome(self) -> dict[str, Any]:
        if self._report is None:
            raise SandboxEndedError(self._failure)
        if self._report["reason"] == "refused":
            raise SandboxError(self._report.get("message"))
        return self._report

    def receive(self, kind: bytes, body: bytes) -> None:
        if kind in STREAMS:
            self._keep(STREAMS[kind], body)
        elif kind == b"w":
            self._credit += struct.unpack(">I", body)[0]
            self._send_input()
        elif (message := json.loads(body))["type"] == "note" and len(self._notes) < MAX_NOTES:
            self._notes.append(message["text"])
        elif message["type"] == "finished":
            self._report = dict(message["report"])
            self._input.clear()
            del self._connection.channels[self._number]
            self.waiters.notify()

    def fail(self, why: str) -> None:
        self._failure = why
        self.waiters.notify()

    def _keep(self, stream: Stream, data: bytes) -> None:
        self._owed += len(data)
        room = max(0, self._max_capture - self._sizes[stream])
        if self._is_read or len(data) <= room:
            self._hold(stream, data)
        elif room or not self.truncated:
            self._hold(stream, data[:room])
            self.truncated = True
        if self._is_read or self.truncated:
            self.waiters.notify()
        self._grant()

    def _hold(self, stream: Stream, data: bytes) -> None:
        self._sizes[stream] += len(data)
        # Many small pieces would take far more memory than their bytes.
        last = self._held[-1] if self._held else None
        if data and last and last.stream == stream and len(last.data) < 4096:
            data = self._held.pop().data + data
        self._held.append(Output(stream, data))

    def _grant(self) -> None:
        is_behind = self._is_read and sum(self._sizes.values()) >= WINDOW
        if self._owed >= WINDOW // 4 and not is_behind and not self.is_over():
            self._connection.send(b"w", self._number, struct.pack(">I", self._owed))
            self._owed = 0

    def _send_input(self) -> None:
        if self.is_over():
            self._input.clear()
        while self._input and self._credit:
            view = self._input.popleft()
            count = min(len(view), self._credit, MAX_PIECE)
            self._connection.send(b"i", self._number, view[:count])
            self._credit -= count
            self._input.extendleft([view[count:]] if count < len(view) else [])
        if not self._input:
            if self._ends_input:
                self._ends_input = False
                self.say(type="close", stream="stdin")
            self.waiters.notify()
