"""Carries TCP connections from this machine's loopback into a sandbox."""

from __future__ import annotations

import contextlib
import socket
import struct
import threading

from ._command import MAX_PIECE, Command
from ._connection import Connection
from ._results import SandboxError


class Forward:
    """A listener at `address`. It lasts until it is closed, or the sandbox is."""

    def __init__(self, connection: Connection, port: int, local_port: int, owner: object) -> None:
        # The sandbox would end if it were dropped.
        self._owner: object = owner
        if not 0 < port < 1 << 16:
            raise ValueError(f"{port} is no port")
        self._connection, self._inner_port, self._is_closed = connection, int(port), False
        self._listener = socket.create_server(("127.0.0.1", local_port))
        self.address: tuple[str, int] = self._listener.getsockname()
        self.url = "http://{}:{}".format(*self.address)
        for work in self._accept, self._close_at_end:
            threading.Thread(target=work, daemon=True).start()

    def close(self) -> None:
        """Connections that are open go on."""
        with self._connection.lock, contextlib.suppress(OSError):
            self._is_closed, self._owner = True, None
            self._connection.waiters.notify()
            self._listener.shutdown(socket.SHUT_RDWR)

    def __enter__(self) -> Forward:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _close_at_end(self) -> None:
        self._connection.waiters.wait(lambda: self._is_closed or self._connection.end)
        self.close()

    def _accept(self) -> None:
        with self._listener, contextlib.suppress(OSError):
            while True:
                link, _ = self._listener.accept()
                threading.Thread(target=self._carry, args=[link], daemon=True).start()

    def _carry(self, link: socket.socket) -> None:
        with link, contextlib.suppress(SandboxError):
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            start = {"connect": self._inner_port, "input": True}
            command = Command(self._connection, start, 0, is_read=True)
            sending = threading.Thread(target=_send, args=[link, command], daemon=True)
            sending.start()
            if not _receive(link, command):
                command.set_read(False)
                command.kill()
                # A reset, so that half an answer does not pass for a whole one.
                link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RD)
            sending.join()


def _send(link: socket.socket, command: Command) -> None:
    try:
        while not command.is_over() and (piece := link.recv(MAX_PIECE)):
            command.write(piece)
            command.waiters.wait(command.has_sent)
        command.close_input()
    except OSError:
        command.kill()


def _receive(link: socket.socket, command: Command) -> bool:
    """Returns whether it has ended in good order."""
    try:
        while command.waiters.wait(command.has_news) and (piece := command.take()):
            if piece == ("stdout", b""):
                link.shutdown(socket.SHUT_WR)
            elif piece.stream == "stdout":
                link.sendall(piece.data)
        return command.result().exit_status == 0
    except (OSError, SandboxError):
        return False
