"""Runs `dago`, which reads the options, reaches other machines and checks what is copied out."""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import os
import re
import shutil
import socket
import subprocess
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ._results import SandboxError

PENDING = re.compile(
    rb"^dago: (?:Slurm job \S+ is pending: .*|.* waits for its Slurm job)\n", re.MULTILINE
)
#: How `dago sandbox cp` ends a sentence about a path.
CAUSES = {
    "is not there": errno.ENOENT,
    "is a folder": errno.EISDIR,
    "lies below a file": errno.ENOTDIR,
    "no permission": errno.EACCES,
    "read-only file system": errno.EROFS,
    "is full": errno.ENOSPC,
}


@functools.cache
def dago() -> str:
    """The one that was installed with this package, or else the one on the PATH."""
    packages = Path(__file__).resolve().parent.parent
    # Where pip puts programs: with a prefix, a virtual environment or --user, and with --target.
    folders = [packages.parent.parent.parent / "bin"] if packages.name.endswith("-packages") else []
    folders += [packages / "bin", Path(sysconfig.get_path("scripts"))]
    found = shutil.which("dago", path=os.pathsep.join(map(str, folders))) or shutil.which("dago")
    if found is None:
        raise FileNotFoundError("the program dago is missing; install the wheel dago-sandbox anew")
    return found


def messages(said: bytes) -> list[str]:
    lines = said.decode(errors="replace").splitlines()
    return [line.removeprefix("dago: ") for line in lines if line]


def checked(status: int | None, said: bytes) -> list[str]:
    """Returns the warnings of a `dago` that has succeeded."""
    if status:
        raise SandboxError("\n".join(messages(said)) or f"dago has ended with status {status}")
    return messages(said)


def call(words: list[str]) -> tuple[bytes, list[str]]:
    """Returns the output and the warnings of `dago sandbox WORDS`."""
    done = subprocess.run(
        [dago(), "sandbox", *words], stdin=subprocess.DEVNULL, capture_output=True
    )
    return done.stdout, checked(done.returncode, done.stderr)


@dataclass
class Link:
    """Two descriptors that speak the sandbox protocol."""

    name: str
    host: str | None
    missing: dict[str, str]
    notes: list[str]
    input: int
    output: int
    #: For a sandbox on another machine, `holder` keeps SSH's session open until this is closed.
    control: socket.socket
    holder: subprocess.Popen[bytes]

    def close(self) -> None:
        os.close(self.input)
        os.close(self.output)
        self.control.close()


def open_link(words: list[str], log: Callable[[list[str]], None] | None = None) -> Link:
    """Runs a `dago sandbox` that hands its connection over. `log` hears why that has to wait."""
    ours, theirs = socket.socketpair()
    with theirs:
        # In a session of its own, so that Ctrl-C is for this program to handle.
        holder = subprocess.Popen(
            [dago(), "sandbox", *words],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=theirs.fileno(),
            start_new_session=True,
        )
    said = b""
    streams: list[int] = []
    try:
        while not streams:
            piece, streams, _, _ = socket.recv_fds(ours, 1 << 16, 2)
            said += piece
            if log and (pending := PENDING.findall(said)):
                log(messages(b"".join(pending)))
                said = PENDING.sub(b"", said)
            for stream in streams:
                os.set_inheritable(stream, False)
            if not piece:
                checked(holder.wait() or 1, said)
        while not said.endswith(b"\n") and (piece := ours.recv(1 << 16)):
            said += piece
        notes, _, line = said.rpartition(b"\0")
        facts = json.loads(line)
        name, host, missing = facts["name"], facts["host"], facts["missing"]
        return Link(name, host, missing, messages(notes), streams[0], streams[1], ours, holder)
    except BaseException:
        for stream in streams:
            os.close(stream)
        ours.close()
        holder.kill()
        holder.wait()
        raise


@contextlib.contextmanager
def copying() -> Iterator[None]:
    """Gives the failure of a copy the class that `shutil` would."""
    try:
        yield
    except SandboxError as error:
        last = str(error).rpartition("\n")[2].partition("; ")[0]
        for words, number in CAUSES.items():
            if last.endswith(words):
                raise OSError(number, str(error)) from None
        raise
