"""The agent's commands, for Python. docs/languages.md describes them."""

from __future__ import annotations

import _socket
import gc
import io

# Importing socket or typing would about double the time that Python takes to start.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import NoReturn, overload

__all__ = ["Error", "ask", "getdata", "go", "mail_result", "result", "setdata"]

_SOCKET = "/run/dago/socket"
_PIECE = 1 << 20


class Error(Exception):
    """DAGO refused a request. The message says why."""


def ask(verb: str, *fields: str | bytes | float) -> bytes:
    """Send one request and return the body of its answer."""
    encoded = [_encode(field) for field in (verb, *fields)]
    if verb != "result" and any(b"\0" in field for field in encoded):
        raise Error(f"{verb}: a value holds a NUL byte; encode it, or keep it in a file")
    link = _socket.socket(_socket.AF_UNIX)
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


def result(*words: object, end: str = "\n") -> None:
    """Append a line to agent.result, as print would write it. Bytes go in as they are."""
    texts = (word if isinstance(word, bytes) else _encode(str(word)) for word in words)
    line = b" ".join(texts) + _encode(end)
    for start in range(0, len(line), _PIECE):
        ask("result", line[start : start + _PIECE])


def go(host: str, *, wait: str | float | None = None) -> NoReturn:
    """Move to `host`, where agent.code starts again. Raise Error if the agent has to stay."""
    _leave("go", host, wait)


def mail_result(address: str | None = None) -> NoReturn:
    """End the journey and mail agent.result. Raise Error if that is refused."""
    _leave("mail_result", address)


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
