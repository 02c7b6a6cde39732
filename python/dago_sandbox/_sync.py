"""Sandboxes for programs that use threads."""

from __future__ import annotations

import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from . import _program
from ._base import (
    MAX_CAPTURE,
    MAX_FILE,
    PATIENCE,
    Args,
    BaseProcess,
    BaseSandbox,
    file_content,
    warn,
)
from ._command import Command
from ._options import Options, StrPath
from ._results import Output, Result

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Process(BaseProcess):
    """A command that runs in the background. Leaving its `with` block kills it."""

    def __iter__(self) -> Iterator[Output]:
        """Its output as it comes. The command waits for a slow loop."""
        command = self._command
        self._begin_reading(threading.current_thread())
        try:
            while command.waiters.wait(command.has_news) and (piece := command.take()):
                yield piece
        finally:
            command.set_read(False)

    def write(self, data: str | bytes) -> None:
        """To its standard input. It waits while the command reads none."""
        self._command.write(data)
        self._command.waiters.wait(self._command.has_sent)

    def wait(self, timeout: float | None = None) -> Result:
        """After `timeout` seconds it raises `TimeoutExpired`, and the command runs on."""
        self._begin_waiting(threading.current_thread())
        if not self._command.waiters.wait(self._command.is_over, timeout):
            raise subprocess.TimeoutExpired(self._command.args, timeout or 0)
        return self._command.result()

    def __enter__(self) -> Process:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._command.set_read(False)
        self._command.waiters.wait(self._command.is_over, PATIENCE)


class Sandbox(BaseSandbox):
    """A jail whose files and processes last from one command to the next. Any thread may use it.

    It ends when it is closed or this program ends, unless `keep` is true. With `strict`, a machine
    that lacks a protection is an error and not a warning.
    """

    def __init__(
        self, *, keep: bool = False, strict: bool = False, **options: Unpack[Options]
    ) -> None:
        super().__init__(options, keep=keep, strict=strict)
        self._open()

    @classmethod
    def attach(
        cls,
        name: str,
        *,
        host: str | None = None,
        bootstrap: bool = False,
        home: StrPath | None = None,
        ssh_config: StrPath | None = None,
        strict: bool = False,
    ) -> Sandbox:
        """One that is there already. Closing leaves it there."""
        options = Options(
            name=name, host=host, bootstrap=bootstrap, home=home, ssh_config=ssh_config
        )
        self = cls.__new__(cls)
        BaseSandbox.__init__(self, options, keep=True, strict=strict, attach=True)
        self._open()
        return self

    def _open(self) -> None:
        connection = self._connect()
        try:
            self._adopt(connection)
        except BaseException:
            self.remove() if self._is_new else self.close()
            raise

    def exec(
        self,
        args: Args,
        *,
        input: str | bytes | None = None,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        check: bool = False,
        merge_stderr: bool = False,
        max_capture: int = MAX_CAPTURE,
    ) -> Result:
        """Runs a list of words, or a string through `sh`, to its end.

        After `timeout` seconds it is killed with its descendants. That, like any failure of the
        command, raises an error only with `check`.
        """
        command = self._start(
            args,
            input=input,
            cwd=cwd,
            env=env,
            timeout=timeout,
            max_capture=max_capture,
            merge_stderr=merge_stderr,
        )
        done = _finish(command, command.is_over).result()
        return done.check() if check else done

    def start(
        self,
        args: Args,
        *,
        input: str | bytes | None = None,
        stdin: bool = False,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        merge_stderr: bool = False,
        max_capture: int = MAX_CAPTURE,
    ) -> Process:
        """As `exec`, but it returns at once. With `stdin`, the process can be written to."""
        command = self._start(
            args,
            input=input,
            stdin=stdin,
            cwd=cwd,
            env=env,
            timeout=timeout,
            max_capture=max_capture,
            merge_stderr=merge_stderr,
        )
        return Process(command, self)

    def read_file(self, path: StrPath, *, max_size: int = MAX_FILE) -> bytes:
        """Raises what `open` would, and `OSError` with `EFBIG` past `max_size`."""
        command = self._start_read(path, max_size)
        return file_content(_finish(command, lambda: command.is_over() or command.truncated), path)

    def write_file(self, path: StrPath, data: str | bytes) -> None:
        """Makes the folders above it too. Text is written as UTF-8."""
        command = self._start_write(path, data)
        file_content(_finish(command, command.is_over), path)

    def copy_in(
        self,
        source: StrPath,
        to: StrPath = ".",
        *,
        exclude: Sequence[str] = (),
        gitignore: bool = False,
    ) -> None:
        """Copies a file or a tree into the sandbox, as `dago sandbox cp` does."""
        words = self._copy_words(source, to, inward=True, exclude=exclude, gitignore=gitignore)
        with _program.copying():
            warn(_program.call(words)[1])

    def copy_out(
        self,
        source: StrPath,
        to: StrPath = ".",
        *,
        allow_hooks: bool = False,
        allow_links: bool = False,
    ) -> None:
        """Copies a file or a tree out. Git's hooks, and links that lead out, stay behind."""
        words = self._copy_words(
            source, to, inward=False, allow_hooks=allow_hooks, allow_links=allow_links
        )
        with _program.copying():
            warn(_program.call(words)[1])

    def snapshot(self, image: str) -> None:
        """Stores its files on its machine, for `Sandbox(image=...)`."""
        command = self._start_snapshot(image)
        _finish(command, command.is_over).result().check()

    def remove(self) -> None:
        """Ends it, with all its processes and files."""
        connection = self._connection
        try:
            connection.say(0, type="remove")
            connection.waiters.wait(lambda: connection.end, PATIENCE)
        finally:
            connection.close()

    def close(self) -> None:
        """Ends it. One that is kept or was attached stays, and only our commands are killed."""
        self._connection.close() if self._stays else self.remove()

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _finish(command: Command, holds: Callable[[], bool]) -> Command:
    try:
        command.waiters.wait(holds)
    except BaseException:
        command.kill()
        raise
    return command


def run(
    args: Args,
    *,
    input: str | bytes | None = None,
    cwd: StrPath | None = None,
    timeout: float | None = None,
    check: bool = False,
    merge_stderr: bool = False,
    max_capture: int = MAX_CAPTURE,
    strict: bool = False,
    **options: Unpack[Options],
) -> Result:
    """Runs one command in a sandbox of its own."""
    with Sandbox(strict=strict, **options) as box:
        return box.exec(
            args,
            input=input,
            cwd=cwd,
            timeout=timeout,
            check=check,
            merge_stderr=merge_stderr,
            max_capture=max_capture,
        )
