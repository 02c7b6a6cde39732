"""Sandboxes for asyncio. Each method is as in `_sync`. A cancelled task kills its command."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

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
from ._connection import Connection
from ._options import Options, StrPath
from ._results import Output, Result

if TYPE_CHECKING:
    from typing_extensions import Unpack


class AsyncProcess(BaseProcess):
    """A command that runs in the background. Leaving its `async with` block kills it."""

    async def __aiter__(self) -> AsyncIterator[Output]:
        command, task = self._command, asyncio.current_task()
        self._begin_reading(task)
        try:
            while piece := (await _finish(command, command.has_news)).take():
                yield piece
        finally:
            command.set_read(False)
            # In the loop's body. Python 3.10 tells only once the task has ended.
            if task and getattr(task, "cancelling", task.cancelled)():
                command.kill()

    async def write(self, data: str | bytes) -> None:
        self._command.write(data)
        await self._command.waiters.wait_async(self._command.has_sent)

    async def wait(self) -> Result:
        """If this is cancelled, the command runs on."""
        self._begin_waiting(asyncio.current_task())
        await self._command.waiters.wait_async(self._command.is_over)
        return self._command.result()

    async def __aenter__(self) -> AsyncProcess:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.kill()
        self._command.set_read(False)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(
                self._command.waiters.wait_async(self._command.is_over), PATIENCE
            )


class AsyncSandbox(BaseSandbox):
    """As `Sandbox`. It starts with `async with AsyncSandbox()`, or `await AsyncSandbox()`."""

    _is_starting = False

    def __init__(
        self, *, keep: bool = False, strict: bool = False, **options: Unpack[Options]
    ) -> None:
        super().__init__(options, keep=keep, strict=strict)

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
    ) -> AsyncSandbox:
        options = Options(
            name=name, host=host, bootstrap=bootstrap, home=home, ssh_config=ssh_config
        )
        self = cls.__new__(cls)
        BaseSandbox.__init__(self, options, keep=True, strict=strict, attach=True)
        return self

    def __await__(self) -> Generator[Any, None, AsyncSandbox]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncSandbox:
        if self._opened is not None:
            return self
        if self._is_starting:
            raise RuntimeError("the sandbox was awaited before; make a new one")
        self._is_starting = True
        connecting = self._start_connecting()
        try:
            connection = await asyncio.shield(connecting)
        except asyncio.CancelledError:
            connecting.add_done_callback(self._discard)
            raise
        try:
            self._adopt(connection)
        except BaseException:
            await (self.remove() if self._is_new else self.close())
            raise
        return self

    def _start_connecting(self) -> asyncio.Future[Connection]:
        """A Slurm job may be pending for hours, which the loop's few threads are not there for."""
        if not self._options.get("slurm"):
            return asyncio.get_running_loop().run_in_executor(None, self._connect)
        done: concurrent.futures.Future[Connection] = concurrent.futures.Future()

        def connect() -> None:
            try:
                done.set_result(self._connect())
            except BaseException as error:
                done.set_exception(error)

        threading.Thread(target=connect, daemon=True).start()
        return asyncio.wrap_future(done)

    def _discard(self, connecting: asyncio.Future[Connection]) -> None:
        if not connecting.cancelled() and connecting.exception() is None:
            if self._is_new:
                connecting.result().say(0, type="remove")
            connecting.result().close()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def exec(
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
        command = self._start(
            args,
            input=input,
            cwd=cwd,
            env=env,
            timeout=timeout,
            max_capture=max_capture,
            merge_stderr=merge_stderr,
        )
        done = (await _finish(command, command.is_over)).result()
        return done.check() if check else done

    async def start(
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
    ) -> AsyncProcess:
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
        return AsyncProcess(command, self)

    async def read_file(self, path: StrPath, *, max_size: int = MAX_FILE) -> bytes:
        command = self._start_read(path, max_size)
        await _finish(command, lambda: command.is_over() or command.truncated)
        return file_content(command, path)

    async def write_file(self, path: StrPath, data: str | bytes) -> None:
        command = self._start_write(path, data)
        file_content(await _finish(command, command.is_over), path)

    async def copy_in(
        self,
        source: StrPath,
        to: StrPath = ".",
        *,
        exclude: Sequence[str] = (),
        gitignore: bool = False,
    ) -> None:
        words = self._copy_words(source, to, inward=True, exclude=exclude, gitignore=gitignore)
        warn(await _call(words))

    async def copy_out(
        self,
        source: StrPath,
        to: StrPath = ".",
        *,
        allow_hooks: bool = False,
        allow_links: bool = False,
    ) -> None:
        words = self._copy_words(
            source, to, inward=False, allow_hooks=allow_hooks, allow_links=allow_links
        )
        warn(await _call(words))

    async def snapshot(self, image: str) -> None:
        command = self._start_snapshot(image)
        (await _finish(command, command.is_over)).result().check()

    async def remove(self) -> None:
        connection = self._connection
        try:
            connection.say(0, type="remove")
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(
                    connection.waiters.wait_async(lambda: connection.end), PATIENCE
                )
        finally:
            connection.close()

    async def close(self) -> None:
        if self._stays:
            self._connection.close()
        else:
            await self.remove()


async def _finish(command: Command, holds: Callable[[], bool]) -> Command:
    try:
        await command.waiters.wait_async(holds)
    except BaseException:
        command.kill()
        raise
    return command


async def _call(words: list[str]) -> list[str]:
    null, pipe = asyncio.subprocess.DEVNULL, asyncio.subprocess.PIPE
    dago = await asyncio.create_subprocess_exec(
        _program.dago(), "sandbox", *words, stdin=null, stdout=null, stderr=pipe
    )
    try:
        _, said = await dago.communicate()
    except BaseException:
        with contextlib.suppress(ProcessLookupError):
            dago.terminate()
        raise
    with _program.copying():
        return _program.checked(dago.returncode, said)
