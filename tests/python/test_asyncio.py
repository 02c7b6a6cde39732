import asyncio

import pytest
from dago_sandbox import AsyncSandbox
from lab import HOST, sandboxes, until


@pytest.fixture
async def box():
    async with AsyncSandbox(host=HOST) as box:
        yield box
    assert box.name not in sandboxes()


async def test_commands_run_side_by_side(box):
    await box.exec("mkfifo pipe")
    runs = [box.exec(line, timeout=60) for line in ("cat pipe", "echo hi >pipe")]
    assert (await asyncio.gather(*runs))[0].stdout == b"hi\n"
    echoes = await asyncio.gather(*(box.exec(["cat"], input=str(n)) for n in range(100)))
    assert [int(done.stdout) for done in echoes] == list(range(100))


async def loop_slowly(box, line):
    async for _ in await box.start(line):
        await asyncio.sleep(90)


@pytest.mark.parametrize("use", [AsyncSandbox.exec, loop_slowly])
async def test_a_cancelled_task_kills_its_command(box, use):
    task = asyncio.create_task(use(box, "echo; setsid sleep 90 & touch up; sleep 90"))
    await box.exec("until [ -e up ]; do :; done", timeout=60, check=True)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await box.exec("while pgrep sleep; do :; done", timeout=30, check=True)


async def test_a_start_that_is_cancelled_leaves_no_sandbox():
    task = asyncio.ensure_future(AsyncSandbox(host=HOST, name="brief", keep=True))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.get_running_loop().shutdown_default_executor()
    await asyncio.sleep(0.01)
    until(lambda: sandboxes() == [])


async def test_streams_files_trees_and_attaching(box, tmp_path):
    async with await box.start(["cat"], stdin=True) as process:
        await process.write(bytes(3 << 20))
        process.close_stdin()
        assert sum([len(piece.data) async for piece in process]) == 3 << 20
    async with AsyncSandbox.attach(box.name, host=HOST) as again:
        await again.write_file("tree/note", "text")
    await box.copy_out("tree", tmp_path)
    await box.copy_in(tmp_path / "tree", "second")
    assert await box.read_file("second/note") == b"text"
