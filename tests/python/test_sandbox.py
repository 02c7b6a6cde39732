import contextlib
import errno
import os
import random
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from dago_sandbox import ProtectionWarning, Sandbox, SandboxEndedError, SandboxError, run
from lab import HOST, sandboxes, until


@pytest.fixture
def box():
    with Sandbox(host=HOST) as box:
        yield box
    assert box.name not in sandboxes()


def sleepers(box):
    return int(box.exec(["pgrep", "-c", "sleep"]).stdout)


def test_a_command_is_a_list_or_a_line_with_its_input_folder_and_variables(box):
    done = box.exec("cat; pwd; echo $A >&2; exit 3", input="é\n", cwd="/tmp", env={"A": "b c"})
    assert (done.stdout, done.stderr) == ("é\n/tmp\n".encode(), b"b c\n")
    assert (done.exit_status, done.reason, done.truncated) == (3, "exit", False)
    assert box.exec(["echo", "$A;", "--x"]).stdout == b"$A; --x\n"
    assert box.exec("echo 1; echo 2 >&2; echo 3", merge_stderr=True).stdout == b"1\n2\n3\n"
    assert box.exec(["true"], input=bytes(5 << 20)).exit_status == 0
    assert box.exec(["nope"]).exit_status == 127
    assert run("echo $A", host=HOST, env={"A": "-1"}, memory=100 << 20).stdout == b"-1\n"


def test_a_timeout_kills_the_command_and_check_raises_what_subprocess_would(box):
    done = box.exec("echo early; setsid sleep 90 & sleep 90", timeout=1)
    assert (done.stdout, done.exit_status, done.timed_out) == (b"early\n", 124, True)
    assert sleepers(box) == 0
    with pytest.raises(subprocess.TimeoutExpired):
        done.check()
    with pytest.raises(subprocess.CalledProcessError) as raised:
        box.exec("echo why >&2; exit 124", timeout=60, check=True)
    assert (raised.value.returncode, raised.value.stderr) == (124, b"why\n")


def test_captured_output_is_cut_at_its_cap_and_streamed_output_never(box):
    done = box.exec("head -c 11M /dev/zero; echo whole >&2")
    assert (len(done.stdout), done.stderr, done.truncated) == (10 << 20, b"whole\n", True)
    assert not box.exec(["printf", "1234"], max_capture=4).truncated
    assert box.exec(["printf", "12345"], max_capture=4).truncated
    process = box.start("head -c 30M /dev/zero")
    assert sum(len(piece.data) for piece in process) == 30 << 20
    assert not process.wait().truncated


def test_a_background_command_is_talked_to_signalled_and_killed(box):
    with box.start("trap 'exit 7' TERM; while read a; do echo $a$a; done", stdin=True) as process:
        process.write("x\n")
        assert next(iter(process)) == ("stdout", b"xx\n")
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.05)
        process.send_signal(signal.SIGTERM)
        assert process.wait().exit_status == 7
    with box.start("echo up; sleep 90 & wait") as process:
        until(lambda: process.stdout == b"up\n")
        assert process.running
    assert (process.wait().reason, sleepers(box)) == ("killed", 0)


def test_a_loop_that_stops_early_or_starts_late_holds_nothing_up_or_back_in_silence(box):
    process = box.start("echo first; read _; head -c 9M /dev/zero", stdin=True)
    pieces = iter(process)
    next(pieces)
    process.write("\n")
    assert len(process.wait(60).stdout) == 9 << 20
    process = box.start("echo 12345", max_capture=2)
    process.wait()
    with pytest.warns(RuntimeWarning, match="dropped"):
        assert list(process) == [("stdout", b"12")]


def test_ctrl_c_at_any_moment_leaves_the_sandbox_usable(box):
    delays = random.Random(1)
    usual = signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(150):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, 3e-4))
            box.exec("cat >/dev/null", input=bytes(60_000))
            time.sleep(60)
        assert box.exec("echo whole").stdout == b"whole\n"
    signal.signal(signal.SIGALRM, usual)


def test_files_behave_as_with_open(box):
    data = random.Random(1).randbytes(3 << 20)
    box.write_file("new/folder/a\udcff", data)
    assert box.read_file("new/folder/a\udcff") == data
    box.exec("touch tool shut; chmod 755 tool; chmod 0 shut; ln -s tool link; mkfifo pipe")
    box.write_file("link", "echo é")
    assert box.exec("./tool").stdout == "é\n".encode()
    assert box.read_file("/proc/version").startswith(b"Linux")
    for path, kind in [
        ("shut", PermissionError),
        ("new", IsADirectoryError),
        ("tool/below", NotADirectoryError),
        ("pipe", OSError),
        ("/dev/zero", OSError),
    ]:
        with pytest.raises(kind, match=path):
            box.read_file(path)
        with pytest.raises(kind, match=path):
            box.write_file(path, data)
    with pytest.raises(FileNotFoundError):
        box.read_file("absent")
    with pytest.raises(OSError) as raised:
        box.read_file("tool", max_size=3)
    assert raised.value.errno == errno.EFBIG


def test_trees_go_in_and_out_but_a_link_that_leads_out_does_not(box, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a:b").mkdir()
    for name in "kept", "left.o":
        (tmp_path / "a:b" / name).write_text(name)
    box.copy_in("a:b", "tree", exclude=["*.o"])
    box.exec("ln -s /etc/shadow tree/link", check=True)
    with pytest.warns(RuntimeWarning, match="link"):
        box.copy_out("tree", "-")
    assert [path.name for path in (tmp_path / "-").iterdir()] == ["kept"]
    with pytest.raises(FileNotFoundError, match="absent"):
        box.copy_in("absent")
    with pytest.raises(FileNotFoundError, match="absent"):
        box.copy_out("absent")


def test_a_snapshot_starts_another(box):
    box.write_file("note", "kept")
    box.snapshot("noted")
    assert run(["cat", "note"], host=HOST, image="noted").stdout == b"kept"


def test_a_forward_carries_pages_and_ends_with_the_sandbox(box):
    box.write_file("page", bytes(9 << 20))
    server = box.start("python3 -u -m http.server 8000")
    until(lambda: b"Serving" in server.stdout)
    forward = box.forward(8000)
    with urllib.request.urlopen(f"{forward.url}/page") as answer:
        assert answer.read() == bytes(9 << 20)
    with box.forward(9) as closed, pytest.raises(OSError, match=r"(?i)closed|reset|pipe"):
        urllib.request.urlopen(closed.url)
    box.close()
    until(lambda: socket.socket().connect_ex(forward.address) == errno.ECONNREFUSED)


def test_many_threads_share_one_connection_and_start_no_process(box, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)

    def work(number):
        box.write_file(f"f{number}", str(number) * 50_000)
        return box.exec(["cat", f"f{number}"]).stdout == box.read_file(f"f{number}")

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(work, range(200)))
    monkeypatch.undo()


def test_it_ends_with_its_program_unless_it_is_kept():
    program = f"""if True:
        import os, sys, time, dago_sandbox
        boxes = [dago_sandbox.Sandbox(name=name, host={HOST!r}, keep=name == "kept")
                 for name in ("kept", "own")]
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        print(flush=True)
        time.sleep(90)"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as maker:
        maker.stdout.readline()
        assert sorted(sandboxes()) == ["kept", "own"]
        maker.kill()
        until(lambda: sandboxes() == ["kept"])
    with Sandbox.attach("kept") as box:
        box.write_file("note", "here")
    box = Sandbox.attach("kept", host=HOST)
    assert (box.host, box.read_file("note")) == (HOST, b"here")
    waiting = box.start(["sleep", "90"])
    Sandbox.attach("kept").remove()
    until(lambda: not waiting.running)
    with pytest.raises(SandboxEndedError):
        until(lambda: box.exec("true") is None)


def test_one_that_is_dropped_ends_and_leaves_no_descriptor():
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    for _ in range(3):
        Sandbox(host=HOST).exec("true")
    until(lambda: sandboxes() == [] and len(os.listdir("/proc/self/fd")) <= before)  # noqa: PTH208


def test_a_mistake_is_named(box):
    with pytest.raises(ValueError, match="embedded null byte"):
        box.exec("echo \0")
    with pytest.raises(TypeError):
        box.exec("cat", input=5)
    with pytest.raises(TypeError, match="memroy"):
        Sandbox(memroy="1G")
    with pytest.raises(SandboxError, match="lots"):
        Sandbox(host=HOST, memory="lots")
    with pytest.raises(SandboxError, match="nobody"):
        Sandbox.attach("nobody", host=HOST)


def test_a_missing_protection_is_a_warning_or_under_strict_an_error(box):
    assert box.missing == box.exec("true").report["missing"]
    if not box.missing:
        Sandbox(host=HOST, strict=True).close()
        return
    with pytest.warns(ProtectionWarning, match=box.missing[0]) as warned:
        Sandbox(host=HOST).close()
    assert warned[0].filename == __file__
    with pytest.raises(SandboxError, match=box.missing[0]):
        Sandbox(host=HOST, strict=True, keep=True)
    assert sandboxes() == [box.name]
