"""One connection in the sandbox protocol (docs/formats.md), shared by any threads and event loops.

Nothing that is sent waits: what the stream can't take is queued. One thread reads, sends what is
queued, and wakes those who wait. `lock` guards all state, also that of the channels.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import os
import select
import struct
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from ._program import Link
from ._results import SandboxEndedError

HEADER = struct.Struct(">cII")
MAX_FRAME = 4 << 20


class Waiters:
    """Lets threads and tasks wait for something that the lock guards."""

    def __init__(self, lock: threading.RLock) -> None:
        self._condition = threading.Condition(lock)
        self._futures: set[asyncio.Future[None]] = set()

    def notify(self) -> None:
        self._condition.notify_all()
        for future in self._futures:
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                future.get_loop().call_soon_threadsafe(_resolve, future)
        self._futures.clear()

    def wait(self, holds: Callable[[], object], timeout: float | None = None) -> bool:
        with self._condition:
            return bool(self._condition.wait_for(holds, timeout))

    async def wait_async(self, holds: Callable[[], object]) -> None:
        while True:
            with self._condition:
                if holds():
                    return
                future = asyncio.get_running_loop().create_future()
                self._futures.add(future)
            try:
                await future
            finally:
                with self._condition:
                    self._futures.discard(future)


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
        self._numbers = itertools.count(1)
        self._queued = bytearray()
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC)
        self._is_open = True
        for stream in link.input, link.output:
            os.set_blocking(stream, False)
        _connections.add(self)
        threading.Thread(target=self._serve, name=f"dago {link.name}", daemon=True).start()

    def open_channel(self, channel: Channel, start: dict[str, Any]) -> int:
        body = _encode({"type": "start", **start})
        with self.lock:
            if self.end is not None:
                raise SandboxEndedError(self.end)
            number = next(self._numbers)
            self.channels[number] = channel
            self.send(b"m", number, body)
            return number

    def say(self, number: int, /, **message: object) -> None:
        self.send(b"m", number, _encode(message))

    def send(self, kind: bytes, number: int, body: bytes | memoryview) -> None:
        with self.lock:
            if self.end is not None:
                return
            was_empty = not self._queued
            self._queued += HEADER.pack(kind, number, len(body)) + body
            if was_empty and not self._flush():
                os.eventfd_write(self._wakeup, 1)

    def close(self, why: str = "") -> None:
        """The sandbox then kills our commands, and ends unless it was kept."""
        with self.lock:
            if self.end is not None:
                return
            self.end = why or f"the sandbox {self.link.name} is closed"
            for channel in self.channels.values():
                channel.fail(self.end)
            self.channels.clear()
            self.waiters.notify()
            os.eventfd_write(self._wakeup, 1)

    def _flush(self) -> bool:
        """Returns whether all has gone."""
        try:
            del self._queued[: os.write(self.link.output, self._queued)]
        except BlockingIOError:
            pass
        except OSError:  # What is still to be read tells why.
            self._queued.clear()
        return not self._queued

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
                if self.link.output in ready:
                    self._flush()
                if self.link.input in ready:
                    if not (piece := os.read(self.link.input, 1 << 17)):
                        return
                    received += piece
                    self._take_frames(received)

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
        self.lock = threading.RLock()
        self.waiters = Waiters(self.lock)
        self.end = f"{self.link.name} belongs to the parent process; attach to it by its name"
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
