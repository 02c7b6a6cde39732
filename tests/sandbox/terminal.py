"""Uses `dago sandbox exec NAME -it -- bash` as a person at a terminal would."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import sys
import termios

outer, inner = pty.openpty()
usual = termios.tcgetattr(inner)


def resize(rows, columns):
    fcntl.ioctl(outer, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def type_and_expect(keys, words):
    os.write(outer, keys.encode())
    seen = b""
    while words.encode() not in seen:
        assert select.select([outer], [], [], 100)[0], f"no {words!r} in {seen!r}"
        seen += os.read(outer, 4096)


def start(*words):
    return subprocess.Popen(
        ["setsid", "--ctty", "dago", "sandbox", "exec", sys.argv[1], *words],
        stdin=inner,
        stdout=inner,
        stderr=inner,
    )


resize(31, 97)
dago = start("-it", "--", "bash", "--norc")
type_and_expect("", "$ ")
type_and_expect("stty size\r", "31 97")
resize(40, 120)
type_and_expect("until stty size | grep 120; do sleep 0.1; done\r", "40 120")
type_and_expect("sh -c 'echo slee\\ping; exec sleep 100'\r", "sleeping")
type_and_expect("\x03", "$ ")
type_and_expect("echo status=$?\r", "status=130")
type_and_expect("sh -c 'echo slee\\ping; exec sleep 100'\r", "sleeping")
type_and_expect("\x1a", "Stopped")
type_and_expect("kill -9 %1; wait; echo go\\ne\r", "gone")
# A key arrives by itself, as an editor needs it.
type_and_expect("stty raw; echo r\\aw; head -c1 | od -An -tx1; stty sane\r", "raw\n")
type_and_expect("\x1b", " 1b")
os.write(outer, b"exit 5; exit 5\n")
assert dago.wait(100) == 5
assert termios.tcgetattr(inner) == usual

# With no terminal inside, Ctrl-C is a signal to the whole job, in which an ssh may be.
subprocess.run(["find", "sender", "-path", "*/connections/*", "-delete"], check=True)
dago = start("--", "sh", "-c", "trap 'echo caught; exit 6' INT; sh -c 'echo ready; exec sleep 99'")
type_and_expect("", "ready")
type_and_expect("\x03", "caught")
assert dago.wait(100) == 6
