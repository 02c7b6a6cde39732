"""Inspect's sandbox type "dago". Each sample gets a sandbox of its own."""

from __future__ import annotations

import contextlib
import errno
import posixpath
import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal, overload

import yaml  # type: ignore[import-untyped,unused-ignore]
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel, model_validator

from . import _options
from ._async import AsyncSandbox
from ._results import SandboxError
from ._shell import with_notes


class DagoConfig(BaseModel, frozen=True, extra="allow"):
    """`hosts`, `strict`, and any other keyword of `Sandbox`, such as `image` or `memory`."""

    hosts: tuple[str, ...] = ()
    strict: bool = False

    @model_validator(mode="after")
    def _check(self) -> DagoConfig:
        options = self.model_extra or {}
        _options.check(options)
        if "name" in options or (self.hosts and "host" in options):
            raise ValueError("each sample gets a name of its own, and one of `hosts`")
        return self


def _read(file: Path) -> DagoConfig:
    """`inputs` and `ssh_config` start at the file's folder."""
    is_dockers = "dockerfile" in file.name.lower()
    keys = {} if is_dockers else yaml.safe_load(file.read_bytes()) or {}
    if is_dockers or not isinstance(keys, dict) or "services" in keys:
        raise ValueError(
            f"{file} is no dago.yaml, and DAGO reads neither Dockerfiles nor compose files; store "
            "the image with `dago image pull` or `import`, and name it as `image` in a dago.yaml"
        )

    def beside(paths: object) -> object:
        if isinstance(paths, list):
            return [beside(path) for path in paths]
        # A path that ends in `/.` has a meaning of its own, which `Path` would drop.
        return posixpath.join(file.parent, paths) if isinstance(paths, str) else paths

    keys.update({key: beside(keys[key]) for key in ("inputs", "ssh_config") if key in keys})
    return DagoConfig.model_validate(keys)


def _load(config: SandboxEnvironmentConfigType | None) -> DagoConfig:
    if isinstance(config, str):
        return _read(Path(config))
    if config is None or isinstance(config, DagoConfig):
        return config or DagoConfig()
    raise TypeError("the sandbox type dago takes a DagoConfig, or the path of a dago.yaml")


@sandboxenv(name="dago")
class DagoSandboxEnvironment(SandboxEnvironment):
    #: How many samples each host has now, and has had.
    _running: ClassVar[Counter[str | None]] = Counter()
    _started: ClassVar[Counter[str | None]] = Counter()

    def __init__(self, box: AsyncSandbox, config: DagoConfig, host: str | None) -> None:
        super().__init__()
        self.box, self._host = box, host
        is_root = (config.model_extra or {}).get("root")
        self._users = ("root", "0") if is_root else ("agent", "1000")

    @classmethod
    def config_files(cls) -> list[str]:
        return ["dago.yaml"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return DagoConfig.model_validate(config)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        _load(config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        """Takes the host that has the fewest samples, or the next if that one refuses."""
        settings = _load(config)
        options = dict(settings.model_extra or {})
        hosts: list[str | None] = list(settings.hosts) or [options.pop("host", None)]
        refusals = []
        for host in sorted(hosts, key=lambda host: (cls._running[host], cls._started[host])):
            cls._running[host] += 1
            cls._started[host] += 1
            try:
                box = await AsyncSandbox(host=host, strict=settings.strict, **options)
            except BaseException as error:
                cls._running[host] -= 1
                if not isinstance(error, SandboxError):
                    raise
                refusals.append(f"{host}: {error}" if host else str(error))
            else:
                return {"default": cls(box, settings, host)}
        raise SandboxError("\n".join(refusals))

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        """Also if it is cancelled, and at the latest with this process, the sandbox ends."""
        for environment in environments.values():
            ours = environment.as_type(cls)
            cls._running[ours._host] -= 1
            await ours.box.close()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        most = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        with self._as(user):
            if cwd and not cwd.startswith("/"):
                # It would start at the home, and an image may have another working folder.
                start = await self.box.exec("pwd")
                cwd = posixpath.join(start.stdout.decode().rstrip("\n"), cwd)
            done = await self.box.exec(
                cmd, input=input, cwd=cwd, env=env, timeout=timeout, max_capture=most
            )
        stdout, stderr = (data.decode(errors="replace") for data in (done.stdout, done.stderr))
        if done.timed_out:
            raise SandboxTimeoutError("; ".join(done.notes), stdout + stderr, reason="command")
        if done.truncated:
            raise OutputLimitExceededError(
                SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, stdout + stderr
            )
        if (
            done.report["never_started"]
            and done.exit_status == 126
            and "permission" in stderr.lower()
        ):
            raise PermissionError(errno.EACCES, stderr.strip())
        if done.exit_status and not (done.report["never_started"] and stderr):
            stderr = with_notes(stderr, done)
        return ExecResult(done.exit_status == 0, done.exit_status, stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        try:
            with self._as(user):
                await self.box.write_file(file, contents)
        except OSError as error:
            if error.errno != errno.EROFS:
                raise
            fix = "use a path in the home or /tmp, or set root=True with an image"
            raise OSError(
                errno.EROFS, f"{file} is on a read-only file system; {fix}", file
            ) from None

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...
    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...
    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        try:
            with self._as(user):
                data = await self.box.read_file(
                    file, max_size=SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
                )
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
            raise OutputLimitExceededError(
                SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None
            ) from None
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        with self._as(user):
            words = [
                "dago",
                "sandbox",
                "exec",
                *self.box._place,
                "-it",
                self.box.name,
                "--",
                "bash",
            ]
            return SandboxConnection(
                type="dago", command=shlex.join(words), container=self.box.name
            )

    @contextlib.contextmanager
    def _as(self, user: str | None) -> Iterator[None]:
        if user is not None and user not in self._users:
            hint = "; set root=True, with an image, for that to be root" if user == "root" else ""
            raise SandboxUserUnsupportedError(
                f"a DAGO sandbox has one user, {self._users[0]}, and can't act as {user}{hint}"
            )
        try:
            yield
        except SandboxError as error:
            raise SandboxUnavailableError(str(error)) from error
