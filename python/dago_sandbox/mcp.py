"""`dago-mcp`: one sandbox, as tools of the Model Context Protocol on standard input and output."""

import asyncio
import contextlib
import errno
import subprocess
import sys
import warnings
from collections.abc import Iterator

from mcp.server import MCPServer
from mcp.server.mcpserver import Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from . import _program
from ._async import AsyncSandbox
from ._results import SandboxError
from ._shell import bash, with_notes

USAGE = """\
Give a model one sandbox, as tools of the Model Context Protocol on standard input and output

Usage: dago-mcp [--strict] [OPTIONS]

The sandbox ends with this program. With --strict, a machine that lacks a protection is an error.
The options are those of `dago sandbox create`, but --idle is 24h by default:
"""
HOME = "/home/agent"
#: How many bytes of text one answer may have.
MAX_TEXT = 30_000
MAX_PICTURE = 5 << 20
MAX_FILE = 50 << 20
PICTURES = {
    b"\x89PNG\r\n\x1a\n": "png",
    b"\xff\xd8\xff": "jpeg",
    b"GIF87a": "gif",
    b"GIF89a": "gif",
}


@contextlib.contextmanager
def _told() -> Iterator[None]:
    """The SDK hides the words of other errors from the model."""
    try:
        yield
    except (OSError, ValueError, SandboxError) as error:
        raise ToolError(str(error)) from error


def _expanded(path: str) -> str:
    return HOME + path[1:] if path == "~" or path.startswith("~/") else path


def _picture_format(data: bytes) -> str | None:
    if (data[:4], data[8:12]) == (b"RIFF", b"WEBP"):
        return "webp"
    return next((name for mark, name in PICTURES.items() if data.startswith(mark)), None)


def _lines(data: bytes, first: int, count: int) -> str:
    if first < 1 or count < 1:
        raise ValueError("first_line and line_count start at 1")
    lines = data.splitlines(keepends=True)
    if first > max(len(lines), 1):
        raise ValueError(f"the file has only {len(lines)} lines")
    text = b"".join(lines[first - 1 : first - 1 + count])
    if len(text) > MAX_TEXT and b"\n" not in text[:MAX_TEXT]:
        note = f"\n[line {first} is cut at {MAX_TEXT} bytes; use run_command for the rest]"
        return text[:MAX_TEXT].decode(errors="replace") + note
    if len(text) > MAX_TEXT:
        text = text[: text.rindex(b"\n", 0, MAX_TEXT) + 1]
    following = first + len(text.splitlines())
    note = f"[cut: the file has {len(lines)} lines; go on with first_line={following}]"
    return text.decode(errors="replace") + (note if following <= len(lines) else "")


async def _rewrite(box: AsyncSandbox, path: str, old: bytes, new: bytes) -> None:
    """A file that no longer fits would be left cut short."""
    try:
        await box.write_file(path, new)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        try:
            await box.write_file(path, old)
        except OSError:
            raise ValueError(f"{error}; the file has lost its end") from error
        raise ValueError(f"{error}; the file is as it was") from error


def make_server(box: AsyncSandbox) -> MCPServer:
    """No tool takes a limit or a grant."""
    server = MCPServer(
        "dago",
        instructions="A Linux sandbox whose files and background processes last between calls. "
        f"The home is {HOME}. Only the user can change its limits and its network.",
    )
    changing = asyncio.Lock()

    @server.tool(structured_output=False)
    async def run_command(command: str, timeout: float = 120, cwd: str | None = None) -> str:
        """Run a bash command, and get its output and exit status. Each call has a new shell.

        After `timeout` seconds it is killed. To leave a server running, write `server >log 2>&1 &`.
        """
        head, tail, total, half = b"", b"", 0, MAX_TEXT // 2
        with _told():
            process = await box.start(
                bash(command),
                timeout=timeout or None,
                cwd=cwd and _expanded(cwd),
                merge_stderr=True,
            )
            async for _, data in process:
                room = half - len(head)
                head, tail, total = (
                    head + data[:room],
                    (tail + data[room:])[-half:],
                    total + len(data),
                )
            done = await process.wait()
        if cut := total - len(head) - len(tail):
            head += f"\n[{cut} bytes cut; write the output to a file to read all]\n".encode()
        output = (head + tail).decode(errors="replace")
        # The output of one that never started has the cause already.
        output = (
            output if done.report["never_started"] and output else with_notes(output, done)
        ).removesuffix("\n")
        return f"{output}\n[exit status {done.exit_status}]".removeprefix("\n")

    @server.tool(structured_output=False, annotations=ToolAnnotations(read_only_hint=True))
    async def read_file(path: str, first_line: int = 1, line_count: int = 2000) -> str | Image:
        """Read lines of a text file, or look at a PNG, JPEG, GIF or WebP picture."""
        with _told():
            data = await box.read_file(_expanded(path), max_size=MAX_FILE)
            if kind := _picture_format(data):
                if len(data) > MAX_PICTURE:
                    raise ValueError(f"{path} has over 5 MiB; make the picture smaller")
                return Image(data=data, format=kind)
            if b"\0" in data:
                raise ValueError(f"{path} is neither text nor a picture; use run_command")
            return _lines(data, first_line, line_count)

    @server.tool(structured_output=False)
    async def write_file(path: str, content: str) -> str:
        """Write a text file, in place of any that is there. Missing folders are made."""
        with _told():
            async with changing:
                await box.write_file(_expanded(path), content)
        return f"wrote {len(content.encode())} bytes to {path}"

    @server.tool(structured_output=False)
    async def edit_file(path: str, old: str, new: str, replace_all: bool = False) -> str:
        """Replace the text `old` in a file. It must occur exactly once, unless `replace_all`."""
        with _told():
            async with changing:
                data = await box.read_file(_expanded(path), max_size=MAX_FILE)
                if (
                    b"\r\n" in data
                    and "\r" not in old + new
                    and data.count(b"\n") == data.count(b"\r\n")
                ):
                    old, new = old.replace("\n", "\r\n"), new.replace("\n", "\r\n")
                count = data.count(old.encode()) if old else 0
                if count == 0:
                    raise ValueError(f"{path} does not have that text; read it again")
                if count > 1 and not replace_all:
                    raise ValueError(f"{path} has it {count} times; quote more, or set replace_all")
                await _rewrite(box, _expanded(path), data, data.replace(old.encode(), new.encode()))
        return f"replaced {count} in {path}"

    return server


async def _serve(flags: list[str]) -> None:
    box = AsyncSandbox(strict="--strict" in flags)
    box._flags = [flag for flag in flags if flag != "--strict"]
    async with box:
        await make_server(box).run_stdio_async()


def main() -> int:
    flags = sys.argv[1:]
    if {"-h", "--help"} & set(flags):
        theirs = subprocess.check_output([_program.dago(), "sandbox", "create", "-h"], text=True)
        lines = theirs.partition("\nOptions:")[2].splitlines()
        print(USAGE, *(line for line in lines if "--hand-over" not in line), sep="\n")
        return 0
    warnings.showwarning = lambda message, *_, **__: print(f"dago-mcp: {message}", file=sys.stderr)
    try:
        asyncio.run(_serve(flags))
    except SandboxError as error:
        print(f"dago-mcp: {error}", file=sys.stderr)
        return 125
    except KeyboardInterrupt:
        return 130
    return 0
