"""One connection in the sandbox protocol (docs/formats.md), shared by any threads and event loops.

Callers only queue whole frames, so none waits, and Ctrl-C can tear no frame. One thread of our own
writes, reads, and wakes those who wait. `lock` guards all state, also that of the channels.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import json
import os
import select
import struct
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from ._program import Link
from ._results import SandboxEndedError

HEADER = struct.Struct(">cII")
MAX_FRAME = 4 << 20


class Waiters:
    """Lets threads and tasks wait for something that the lock guards.

    It has no `threading.Condition`, whose `wait` can lose the lock to a KeyboardInterrupt.
    """

    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock
        self._wakers: set[Callable[[], object]] = set()

    def notify(self) -> None:
        while self._wakers:
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                self._wakers.pop()()

    def wait(self, holds: Callable[[], object], timeout: float | None = None) -> bool:
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            signal = threading.Lock()
            signal.acquire()
            try:
                if self._holds_or_add(holds, signal.release):
                    return True
                left = -1 if deadline is None else max(0, deadline - time.monotonic())
                if not signal.acquire(timeout=left):
                    return False
            finally:
                self._discard(signal.release)

    async def wait_async(self, holds: Callable[[], object]) -> None:
        loop = asyncio.get_running_loop()
        while True:
            future = loop.create_future()
            wake = functools.partial(loop.call_soon_threadsafe, _resolve, future)
            try:
                if self._holds_or_add(holds, wake):
                    return
                await future
            finally:
                self._discard(wake)

    def _holds_or_add(self, holds: Callable[[], object], wake: Callable[[], object]) -> bool:
        with self._lock:
            if holds():
                return True
            self._wakers.add(wake)
            return False

    def _discard(self, wake: Callable[[], object]) -> None:
        with self._lock:
            self._wakers.discard(wake)


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class Channel(Protocol):
    def receive(self, kind: bytes, body: bytes) -> None: ...
    def fail(self, why: str) -> None: ...


class Connection:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.lock = threading.RLock()
        self.waiters = Waiters(self.lock)
        self.channels: dict[int, Channel] = {}
        #: Why it is of no more use.
        self.end: str | None = None
        self.numbers = itertools.count(1)
        self._queued = bytearray()
        self._due: list[Callable[[], None]] = []
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC)
        self._is_open = True
        for stream in link.input, link.output:
            os.set_blocking(stream, False)
        _connections.add(self)
        threading.Thread(target=self._serve, name=f"dago {link.name}", daemon=True).start()

    def open_channel(self, number: int, channel: Channel, start: dict[str, Any]) -> None:
        body = _encode({"type": "start", **start})
        with self.lock:
            if self.end is not None:
                raise SandboxEndedError(self.end)
            self.channels[number] = channel
            self.send(b"m", number, body)

    def say(self, number: int, /, **message: object) -> None:
        self.send(b"m", number, _encode(message))

    def send(self, kind: bytes, number: int, body: bytes | memoryview) -> None:
        with self.lock:
            if self.end is not None:
                return
            self._queued += HEADER.pack(kind, number, len(body)) + body
            os.eventfd_write(self._wakeup, 1)

    def soon(self, work: Callable[[], None]) -> None:
        """Has our own thread do `work`, where no signal's handler can interrupt it."""
        with self.lock:
            if self.end is None:
                self._due.append(work)
                os.eventfd_write(self._wakeup, 1)

    def close(self, why: str = "", *, wakes: bool = True) -> None:
        """The sandbox then kills our commands, and ends unless it was kept."""
        with self.lock:
            if self.end is not None:
                return
            self.end = why or f"the sandbox {self.link.name} is closed"
            for channel in self.channels.values():
                channel.fail(self.end)
            self.channels.clear()
            self.waiters.notify()
            if wakes:
                os.eventfd_write(self._wakeup, 1)

    def _flush(self) -> None:
        try:
            del self._queued[: os.write(self.link.output, self._queued)]
        except BlockingIOError:
            pass
        except OSError:  # What is still to be read tells why.
            self._queued.clear()

    def _serve(self) -> None:
        why = f"the connection to the sandbox {self.link.name} was lost"
        try:
            self._carry()
        except (OSError, ValueError, LookupError, TypeError, struct.error) as error:
            why += f": {error}"
        finally:
            self.close(why)
            self._release()
            self.link.holder.wait()

    def _carry(self) -> None:
        received = bytearray()
        while self.end is None:
            poll = select.poll()
            poll.register(self.link.input, select.POLLIN)
            poll.register(self._wakeup, select.POLLIN)
            if self._queued:
                poll.register(self.link.output, select.POLLOUT)
            ready = dict(poll.poll())
            if self._wakeup in ready:
                os.eventfd_read(self._wakeup)
            with self.lock:
                while self._due:
                    self._due.pop()()
                if self._queued:
                    self._flush()
                if self.link.input in ready:
                    if not (piece := os.read(self.link.input, 1 << 17)):
                        return
                    received += piece
                    self._take_frames(received)
        self._flush()

    def _take_frames(self, received: bytearray) -> None:
        while len(received) >= HEADER.size:
            kind, number, length = HEADER.unpack_from(received)
            if length > MAX_FRAME:
                raise ValueError("a frame is too long")
            if len(received) < (end := HEADER.size + length):
                return
            body = bytes(received[HEADER.size : end])
            del received[:end]
            if number in self.channels:
                self.channels[number].receive(kind, body)
            elif number == 0 and kind == b"m":
                message = json.loads(body)
                if message["type"] in ("ended", "refused"):
                    self.close(f"the sandbox {self.link.name} has ended: {message['message']}")

    def _release(self) -> None:
        with self.lock:
            if self._is_open:
                self._is_open = False
                os.close(self._wakeup)
                self.link.close()

    def disown(self) -> None:
        """In a forked child, whose descriptors would keep the sandbox alive."""
        # The thread that held it is not here. The standard library resets its own locks so.
        self.lock._at_fork_reinit()  # type: ignore[attr-defined]
        self.close(
            f"{self.link.name} belongs to the parent process; attach to it by its name", wakes=False
        )
        self._release()


def _encode(message: dict[str, Any]) -> bytes:
    body = json.dumps(message, ensure_ascii=False).encode()
    if len(body) > MAX_FRAME:
        raise ValueError("a command with its environment may have 4 MiB; pass the rest as input")
    return body


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


def _disown_all() -> None:
    for connection in list(_connections):
        connection.disown()


os.register_at_fork(after_in_child=_disown_all)
