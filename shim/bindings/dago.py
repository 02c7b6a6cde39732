"""The agent's commands, for Python. docs/languages.md describes them."""

from __future__ import annotations

import _socket
import gc
import io
import os
import sys

# Importing socket or typing would about double the time that Python takes to start.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import NoReturn, overload

__all__ = [
    "Error",
    "Verdict",
    "agent_send",
    "ask",
    "attach",
    "call",
    "getdata",
    "go",
    "mail_result",
    "query",
    "require",
    "result",
    "setdata",
    "unwind_agent",
    "var",
    "why_denied",
]

# Only a jail that observes the machine has this.
_ROOT = os.environ.get("DAGO_ROOT", "")
_SOCKET = ("127.0.0.54", 6154) if _ROOT else "/run/dago/socket"
_PIECE = 1 << 20
# The last field of these may hold any byte.
_RAW = ("result", "seal", "service", "agent_send")


class Error(Exception):
    """DAGO refused a request. The message says why."""


def ask(verb: str, *fields: str | bytes | float) -> bytes:
    """Send one request and return the body of its answer."""
    encoded = [_encode(field) for field in (verb, *fields)]
    if any(b"\0" in field for field in (encoded[:-1] if verb in _RAW else encoded)):
        raise Error(f"{verb}: a value holds a NUL byte; encode it, or keep it in a file")
    link = _socket.socket(_socket.AF_INET if _ROOT else _socket.AF_UNIX)
    try:
        link.settimeout(None)
        link.connect(_SOCKET)
        link.sendall(b"\0".join(encoded))
        link.shutdown(_socket.SHUT_WR)
        answer = b"".join(iter(lambda: link.recv(1 << 16), b""))
    except (ConnectionError, FileNotFoundError) as error:
        raise Error(f"{verb}: can't reach DAGO at {_SOCKET}: {error.strerror}") from None
    finally:
        link.close()
    if not answer.startswith(b"+"):
        raise Error(f"{verb}: {_decode(answer[1:]) or 'DAGO gave no answer'}")
    return answer[1:]


def setdata(name: str, value: str | bytes | float | Iterable[str | bytes | float]) -> None:
    """Keep a text, or an array of texts, for this visit and the next."""
    if isinstance(value, (str, bytes, int, float)):
        ask("setdata", name, value)
    elif isinstance(value, (dict, bytearray, memoryview)) or value is None:
        raise TypeError(f"state is a text or an array of texts, not {type(value).__name__}")
    else:
        ask("setarray", name, *value)


if TYPE_CHECKING:

    @overload
    def getdata(name: str, default: None = None) -> str | list[str] | None: ...
    @overload
    def getdata(name: str, default: str) -> str: ...
    @overload
    def getdata(name: str, default: list[str]) -> list[str]: ...


def getdata(name: str, default: str | list[str] | None = None) -> str | list[str] | None:
    """Return the text or the array, or `default` if the name is not set.

    A default also picks the shape: a text counts as one item, and an array as an item a line.
    """
    kind, *items = _decode(ask("getdata", name)).split("\0")
    if kind == "unset":
        return default
    if isinstance(default, list) or (kind == "array" and not isinstance(default, str)):
        return items
    return "\n".join(items)


def result(*words: object, end: str = "\n", seal: bool = False) -> None:
    """Append a line to agent.result, as print would write it. Bytes go in as they are.

    With `seal`, only the agent's owner can read it.
    """
    texts = (word if isinstance(word, bytes) else _encode(str(word)) for word in words)
    line = b" ".join(texts) + _encode(end)
    for start in range(0, len(line), _PIECE):
        piece = line[start : start + _PIECE]
        ask("result", ask("seal", piece) if seal else piece)


def go(host: str, *, wait: str | float | None = None) -> NoReturn:
    """Move to `host`, where agent.code starts again. Raise Error if the agent has to stay."""
    _leave("go", host, wait)


def mail_result(address: str | None = None) -> NoReturn:
    """End the journey and mail agent.result. Raise Error if that is refused."""
    _leave("mail_result", address)


class Verdict:
    """True if every requirement is met. `unmet` has what the host offers in place of the others."""

    def __init__(self, unmet: dict[str, str]) -> None:
        self.unmet = unmet

    def __bool__(self) -> bool:
        return not self.unmet

    def __repr__(self) -> str:
        return f"Verdict({self.unmet})"


def require(**least: str | float) -> Verdict:
    """Ask whether the host has at least these, as in `require(cputime=50, buy="command")`."""
    answer = ask("require", *(field for pair in least.items() for field in pair))
    return Verdict({name: has for name, _, has in _triples(answer)})


def query() -> dict[str, tuple[str, str]]:
    """Return the value and the status of each variable and command."""
    return {name: (value, status) for name, value, status in _triples(ask("query"))}


def attach(name: str) -> str:
    """Make one of the host's shares appear, and return its place."""
    return _decode(ask("attach", name))


def why_denied() -> str:
    """Return the last denial by one of the host's mechanisms, or an empty string."""
    return _decode(ask("why_denied"))


def _triples(answer: bytes) -> Iterable[tuple[str, str, str]]:
    fields = _decode(answer).split("\0")
    return zip(fields[0::3], fields[1::3], fields[2::3])


class _Variables:
    def get(self, name: str) -> str:
        """Return the value of one of the host's variables."""
        return _decode(ask("getvar", name))

    def set(self, name: str, value: str | float, *, expected: str | float | None = None) -> bool:
        """Set it. Return False, and change nothing, if its value is not the `expected` one."""
        return ask("setvar", name, value, *([] if expected is None else [expected])) == b"set"


var = _Variables()


def call(name: str, *arguments: str | bytes | float, stdin: str | bytes = b"") -> str | None:
    """Run a granted command and return its output, or None for a transaction that failed."""
    answer = ask("service", name, len(arguments), *arguments, stdin)
    status, errors, output = map(_decode, answer.split(b"\0", 2))
    if status != "0" and output != "false\n":
        raise Error(f"{name} failed with status {status}: {errors.strip()}")
    sys.stderr.write(errors)
    return output if status == "0" else None


def __getattr__(name: str) -> Callable[..., str | None]:
    """Each granted command is a function too."""
    if not os.access(f"{_ROOT}/run/dago/bin/{name}", os.F_OK):
        raise AttributeError(f"dago has no {name}, and no command of that name is granted")
    return lambda *arguments, stdin=b"": call(name, *arguments, stdin=stdin)


def unwind_agent(
    crypttext: str, *, authkey: str, authmethod: str = "", cryptkey: str = "", cryptmethod: str = ""
) -> None:
    """Open a wound agent and run it: a Python script in the caller's globals, else as a program."""
    answer = ask("unwind", "python", authmethod, authkey, cryptmethod, cryptkey, crypttext)
    kind, script = answer.split(b"\0", 1)
    if kind == b"script":
        exec(compile(script, "<unwound agent>", "exec"), sys._getframe(1).f_globals)
        return
    import subprocess

    sys.stdout.flush()
    command = [f"{_ROOT}/dago/bin/unwind_agent", "--authkey", authkey]
    status = subprocess.run(command, input=_encode(crypttext), check=False).returncode
    if status:
        raise Error(f"unwind_agent: the agent inside failed with status {status}")


def agent_send(
    to: str, code: str | bytes, *, method: str = "", wait: str | float = "", children: int = 0
) -> str:
    """Start a child on the host `to`, and return its ID.

    `code` is a script, in Python unless it has a #! line, or the bytes of an archive.
    """
    return _decode(ask("agent_send", to, method, wait, children, "child.py", code))


def _leave(verb: str, *fields: str | float | None) -> NoReturn:
    # The process ends without running its exit code, so nothing may stay in a buffer.
    for file in gc.get_objects():
        if issubclass(type(file), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
            try:
                file.flush()
            except (ValueError, BrokenPipeError):
                continue  # It is closed, at this end or the other.
    ask(verb, *(field for field in fields if field is not None))
    raise Error(f"{verb}: DAGO agreed, but the agent is still here")


def _encode(field: object) -> bytes:
    if isinstance(field, bytes):
        return field
    if not isinstance(field, (str, int, float)):
        raise TypeError(f"expected a text, bytes or a number, not {type(field).__name__}")
    return str(field).encode("utf-8", "surrogateescape")


def _decode(field: bytes) -> str:
    return field.decode("utf-8", "surrogateescape")
