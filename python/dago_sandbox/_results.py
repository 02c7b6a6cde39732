"""What commands return, and the errors that have no usual name in Python."""

from __future__ import annotations

import subprocess
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Stream = Literal["stdout", "stderr"]


class SandboxError(RuntimeError):
    """DAGO has refused or failed. The message names the cause."""


class SandboxEndedError(SandboxError, ConnectionError):
    """The sandbox is gone, or the connection to it is."""


class ProtectionWarning(RuntimeWarning):
    """The sandbox's machine lacks one of DAGO's protections."""


class Output(NamedTuple):
    """A piece of a command's output, which may end in the middle of a line or a character."""

    stream: Stream
    data: bytes


@dataclass(frozen=True)
class Result:
    """How a command has ended."""

    args: list[str]
    stdout: bytes
    stderr: bytes
    #: As a shell gives it: 128+N for signal N, 127 for no such program, and 124 at a timeout.
    exit_status: int
    #: "exit" or "signal", or what ended it, such as "wall_time", "memory" or "killed".
    reason: str
    #: Whether the end of stdout or stderr was dropped, since it passed `max_capture`.
    truncated: bool
    #: DAGO's own words: why it was stopped, and what was denied.
    notes: list[str]
    #: The whole report, as `dago-run --report` writes it.
    report: dict[str, Any] = field(repr=False)

    @property
    def timed_out(self) -> bool:
        """A program that exits with 124 by itself has not."""
        return self.reason == "wall_time"

    def check(self) -> Result:
        """Raises what `subprocess.run(check=True)` would, or returns itself."""
        if self.timed_out:
            seconds = round(self.report["wall_seconds"], 2)
            raise subprocess.TimeoutExpired(self.args, seconds, self.stdout, self.stderr)
        if self.exit_status:
            raise subprocess.CalledProcessError(
                self.exit_status, self.args, self.stdout, self.stderr
            )
        return self
