"""The Python of the README and the manual, and the examples, as they are printed."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from lab import PROGRAMS, SOURCE


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (SOURCE / page).read_text(), re.DOTALL)


def check(python, code, folder):
    """A comment after `print` is a line of the output."""
    code = code.replace('"gpu1"', '"a"').replace('"gpu2"', '"b"')
    printed = subprocess.check_output([python, "-c", code], cwd=folder, text=True).splitlines()
    for line in re.findall(r"print\(.*\)  # (.*)", code):
        assert line in printed


def test_the_wheel_alone_runs_the_readme_in_a_new_environment(tmp_path):
    assert shutil.which("dago") is None
    subprocess.run(["/usr/bin/python3", "-m", "venv", tmp_path], check=True)
    (wheel,) = (PROGRAMS.parent / "wheel").iterdir()
    subprocess.run([tmp_path / "bin/pip", "install", "-q", "--no-index", wheel], check=True)
    assert b"seccomp" not in subprocess.check_output(["ldd", tmp_path / "bin/dago"])
    assert blocks("README.md", "python")
    for code in blocks("README.md", "python"):
        check(tmp_path / "bin/python", code, tmp_path)
    assert b"pip install" in subprocess.run([tmp_path / "bin/dago-mcp"], capture_output=True).stderr


def test_the_manual(tmp_path):
    (tmp_path / "project").mkdir()
    check(sys.executable, "\n".join(blocks("docs/python.md", "python")), tmp_path)
    check(sys.executable, "\n".join(blocks("docs/frameworks.md", "python")), tmp_path)


@pytest.mark.parametrize("name", ["evaluation", "coding-loop"])
def test_an_example(name, tmp_path):
    shutil.copytree(SOURCE / "examples", tmp_path / "examples")
    (block,) = blocks(f"examples/{name}/README.md", "console")
    lines = block.splitlines()
    script = "\n".join(line[2:] for line in lines if line.startswith("$ "))
    environment = {**os.environ, "PATH": f"{PROGRAMS}:{os.environ['PATH']}"}
    printed = subprocess.check_output(
        ["bash", "-ec", script], cwd=tmp_path, env=environment, text=True
    )
    assert printed.splitlines() == [line for line in lines if not line.startswith("$ ")]
