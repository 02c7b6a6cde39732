"""`dago-mcp`, through the official client."""

import base64
import contextlib
import os
import subprocess

from lab import HOST, PROGRAMS, sandboxes, until
from mcp import ClientSession, StdioServerParameters, stdio_client

SERVER = str(PROGRAMS / "dago-mcp")


@contextlib.asynccontextmanager
async def connected(*flags):
    flags = [*flags, *(["--host", HOST] if HOST else [])]
    server = StdioServerParameters(command=SERVER, args=flags, env=dict(os.environ))
    async with stdio_client(server) as streams, ClientSession(*streams) as session:
        await session.initialize()
        yield session
    until(lambda: sandboxes() == [])


async def said(session, tool, is_error=False, **arguments):
    answer = await session.call_tool(tool, arguments)
    assert answer.is_error == is_error, answer
    return answer.content[0].text


async def test_it_lists_its_tools_runs_a_command_meets_a_timeout_and_goes_on():
    async with connected("--memory", "64M") as session:
        tools = {tool.name: tool for tool in (await session.list_tools()).tools}
        assert sorted(tools) == ["edit_file", "read_file", "run_command", "write_file"]
        assert list(tools["run_command"].input_schema["properties"]) == [
            "command",
            "timeout",
            "cwd",
        ]
        assert "timeout" in await said(session, "run_command", command="sleep 90", timeout=1)
        hog = "head -c 200M /dev/zero | tail"
        assert "memory" in await said(session, "run_command", command=hog, memory="1G")
        assert await said(session, "run_command", command="echo {a,b}") == "a b\n[exit status 0]"
        long = await said(session, "run_command", command="seq 3000000")
        assert long.startswith("1\n2\n") and long.endswith("3000000\n[exit status 0]")
        assert "bytes cut" in long and len(long) < 31_000


async def test_files_are_written_edited_read_in_parts_and_shown():
    async with connected() as session:
        await said(session, "write_file", path="~/d/f", content="a\r\nb\r\nb\r\n")
        assert "2 times" in await said(session, "edit_file", True, path="d/f", old="b", new="c")
        await said(session, "edit_file", path="d/f", old="a\nb", new="x\ny")
        assert await said(session, "read_file", path="d/f") == "x\r\ny\r\nb\r\n"
        part = await said(session, "read_file", path="d/f", first_line=2, line_count=1)
        assert part.startswith("y\r\n[cut") and "first_line=3" in part
        assert "No such file" in await said(session, "read_file", True, path="absent")
        await said(session, "run_command", command=r"printf '\x89PNG\r\n\x1a\nrest' >plot")
        picture = (await session.call_tool("read_file", {"path": "plot"})).content[0]
        assert picture.mime_type == "image/png"
        assert base64.b64decode(picture.data) == b"\x89PNG\r\n\x1a\nrest"


async def test_an_edit_that_does_not_fit_leaves_the_file_as_it_was():
    async with connected("--storage", "2M") as session:
        fill = "mkdir p; seq 100000 >p/f; head -c 1400000 /dev/zero >fill"
        await said(session, "run_command", command=fill)
        answer = await said(session, "edit_file", True, path="p/f", old="\n5\n", new="x" * 200_000)
        assert "No space left" in answer and "as it was" in answer
        same = await said(session, "run_command", command="seq 100000 | cmp - f", cwd="~/p")
        assert same == "[exit status 0]"
        assert (await said(session, "run_command", command="true", cwd="no")).count(
            "not there"
        ) == 1


def test_its_help_has_the_options_and_a_wrong_one_is_named():
    assert "--memory" in subprocess.check_output([SERVER, "--help"], text=True)
    done = subprocess.run([SERVER, "--memroy=1G"], capture_output=True, text=True)
    assert done.returncode == 125 and "--memroy" in done.stderr
