"""What `Sandbox` and `AsyncSandbox` share, which is all but the waiting."""

from __future__ import annotations

import errno
import logging
import math
import os
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from . import _options, _program
from ._command import Command, as_bytes
from ._connection import Connection
from ._forward import Forward
from ._options import StrPath
from ._results import ProtectionWarning, SandboxError

Args = str | Sequence[StrPath]

#: How much of each of a command's two outputs is kept.
MAX_CAPTURE = 10 << 20
MAX_FILE = 1 << 30
#: How long a sandbox has to confirm its end, in seconds.
PATIENCE = 30
#: Python's own words, by which Inspect knows a mistake of the model's.
NULL_BYTE = "embedded null byte"

log = logging.getLogger("dago_sandbox")


class BaseProcess:
    def __init__(self, command: Command, sandbox: BaseSandbox) -> None:
        # It holds the sandbox, which would end if it were dropped.
        self._command, self._sandbox = command, sandbox
        #: The thread or the task that loops over it.
        self._reader: object = None

    def _begin_reading(self, reader: object) -> None:
        self._reader = reader
        self._command.set_read(True)
        if self._command.truncated:
            words = (
                "output past max_capture was dropped before this loop; raise that, or read sooner"
            )
            warnings.warn(words, RuntimeWarning, stacklevel=3)

    def _begin_waiting(self, waiter: object) -> None:
        """One who waits can't read too."""
        if waiter is self._reader:
            self._command.set_read(False)

    @property
    def running(self) -> bool:
        return not self._command.is_over()

    @property
    def stdout(self) -> bytes:
        """What it has written so far, and no loop has taken."""
        return self._command.captured("stdout")

    @property
    def stderr(self) -> bytes:
        return self._command.captured("stderr")

    def close_stdin(self) -> None:
        self._command.close_input()

    def send_signal(self, number: int) -> None:
        """To its process group."""
        self._command.say(type="signal", number=int(number))

    def kill(self) -> None:
        """With all its descendants."""
        self._command.kill()


class BaseSandbox:
    def __init__(
        self, options: Mapping[str, Any], *, keep: bool, strict: bool, attach: bool = False
    ) -> None:
        _options.check(options)
        # One that ends with its program need not end when idle.
        self._options = {"idle": None if keep else "24h", **options}
        if options.get("slurm") and options.get("host"):
            self._options["bootstrap"] = True
        self._place = _options.flags({key: self._options.get(key) for key in _options.PLACE})
        self._is_new, self._stays, self._is_strict = not attach, keep or attach, strict
        #: More flags for `dago sandbox create`.
        self._flags: list[str] = []
        self._opened: Connection | None = None

    @property
    def name(self) -> str:
        return self._connection.link.name

    @property
    def host(self) -> str | None:
        return self._connection.link.host

    @property
    def missing(self) -> list[str]:
        """The protections that its machine lacks, such as "cgroup"."""
        return list(self._connection.link.missing)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name if self._opened else '(not started)'}>"

    def forward(self, port: int, local_port: int = 0) -> Forward:
        """Listens on this machine's loopback, and carries each connection to `port` inside."""
        return Forward(self._connection, port, local_port, owner=self)

    @property
    def _connection(self) -> Connection:
        if self._opened is None:
            raise SandboxError("the sandbox has not started; await it, or use `async with`")
        return self._opened

    def _connect(self) -> Connection:
        """The only step here that waits."""
        name = self._options.get("name")
        if self._is_new:
            create = ["create", *_options.flags(self._options), *self._flags]
            if not self._stays:
                return Connection(_program.open_link([*create, "--hand-over"], _log))
            printed, notes = _program.call(create)
            name = printed.decode().strip()
            _log(notes)
        return Connection(_program.open_link(["hand-over", *self._place, "--", str(name)], _log))

    def _adopt(self, connection: Connection) -> None:
        self._opened, link = connection, connection.link
        weakref.finalize(self, connection.close)
        _log(link.notes)
        if link.missing:
            losses = " and ".join(f"{name} ({loss})" for name, loss in link.missing.items())
            words = f"{link.host or 'this machine'} runs without {losses}; see `dago doctor`"
            if self._is_strict:
                raise SandboxError(words)
            warnings.warn(words, ProtectionWarning, stacklevel=4)

    def _start(
        self,
        args: Args,
        *,
        input: str | bytes | None,
        cwd: StrPath | None,
        env: Mapping[str, str] | None,
        timeout: float | None,
        max_capture: int,
        merge_stderr: bool,
        stdin: bool = False,
    ) -> Command:
        words = ["sh", "-c", args] if isinstance(args, str) else [os.fsdecode(one) for one in args]
        if not words:
            raise ValueError("a command needs a program")
        if any("\0" in word for word in words):
            raise ValueError(NULL_BYTE)
        if not all(isinstance(text, str) for pair in (env or {}).items() for text in pair):
            raise TypeError("the names and values in env must be strings")
        start: dict[str, object] = {
            "command": words,
            "env": dict(env or {}),
            "cwd": None if cwd is None else os.fsdecode(cwd),
            "input": stdin or input is not None,
            "one_output": bool(merge_stderr),
        }
        if timeout is not None:
            start["timeout_ms"] = math.ceil(min(max(timeout, 0.001), 1e9) * 1000)
        data = None if input is None else as_bytes(input)
        command = Command(self._connection, start, max_capture)
        if data:
            command.write(data)
        if not stdin:
            command.close_input()
        return command

    def _start_read(self, path: StrPath, max_size: int) -> Command:
        return Command(self._connection, {"copy": _file("read", path)}, max_size)

    def _start_write(self, path: StrPath, data: str | bytes) -> Command:
        data = as_bytes(data)
        start = {"copy": _file("write", path), "input": True}
        command = Command(self._connection, start, MAX_CAPTURE)
        command.write(data)
        command.close_input()
        return command

    def _start_snapshot(self, image: str) -> Command:
        return Command(self._connection, {"snapshot": str(image)}, MAX_CAPTURE)

    def _copy_words(
        self, source: StrPath, to: StrPath, *, inward: bool, **more: object
    ) -> list[str]:
        here, inside = map(os.fsdecode, (source, to) if inward else (to, source))
        # So that no name is taken for a sandbox's, or for standard input.
        sides = [here if here.startswith("/") else f"./{here}", f"{self.name}:{inside}"]
        return ["cp", *self._place, *_options.flags(more), *(sides if inward else sides[::-1])]


def file_content(command: Command, path: StrPath) -> bytes:
    """Of a read or a write that is over, or has passed its cap."""
    if command.truncated:
        command.kill()
        raise OSError(errno.EFBIG, "File is larger than max_size", os.fspath(path))
    done = command.result()
    if done.reason != "exit":
        raise SandboxError(f"{os.fspath(path)}: {'; '.join(done.notes) or done.reason}")
    if done.exit_status:
        number = done.exit_status
        words = "Not a regular file" if number == errno.EINVAL else os.strerror(number)
        raise OSError(number, words, os.fspath(path))
    return done.stdout


def warn(notes: list[str]) -> None:
    """Of what a copy has left out."""
    for note in notes:
        warnings.warn(note, RuntimeWarning, stacklevel=3)


def _log(notes: list[str]) -> None:
    for note in notes:
        # That has its own warning.
        if not note.startswith("running without"):
            log.warning("%s", note)


def _file(direction: str, path: StrPath) -> dict[str, object]:
    name = os.fsencode(path)
    if b"\0" in name:
        raise ValueError(NULL_BYTE)
    return {"direction": direction, "path": list(name)}
