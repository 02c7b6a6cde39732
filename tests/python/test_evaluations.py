"""Whole evaluations in Inspect."""

import signal
import subprocess

import pytest
from dago_sandbox.inspect import DagoConfig
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.solver import solver
from inspect_ai.util import sandbox
from lab import PROGRAMS, sandboxes, until


@solver
def shell():
    async def solve(state, generate):
        done = await sandbox().exec(["bash", "-c", state.input_text])
        state.output.completion = done.stdout + done.stderr
        return state

    return solve


def outputs(samples, config):
    task = Task(samples, solver=shell(), sandbox=("dago", config))
    (log,) = eval(task, model="mockllm/model", display="none")
    assert log.status == "success", log.error
    return [sample.output.completion for sample in read_eval_log(log.location).samples]


def test_samples_get_their_files_and_set_up_and_are_spread_over_the_hosts():
    made = {"files": {"in/name": "ada "}, "setup": "cat in/name >made"}
    samples = [Sample("cat made; hostname", **made) for _ in range(6)]
    found = outputs(samples, DagoConfig(hosts=["a", "b"]))
    assert set(found) == {"ada a\n", "ada b\n"}
    assert sandboxes("a") == sandboxes("b") == []


def test_a_file_sets_the_image_root_and_limits(tmp_path):
    subprocess.run([PROGRAMS / "dago", "image", "build", "minimal"], check=True)
    path = tmp_path / "dago.yaml"
    path.write_bytes(b"\xef\xbb\xbfimage: minimal\r\nroot: true\r\ndisk: 100M\r\nmemory: 64M\r\n")
    samples = [Sample("touch /new && echo $UID"), Sample("head -c 200M /dev/zero | tail")]
    root, hog = outputs(samples, str(path))
    assert root == "0\n" and "memory" in hog
    with pytest.raises(TypeError, match="memroy"):
        DagoConfig(memroy="1G")


def test_ctrl_c_leaves_no_sandbox(tmp_path):
    (tmp_path / "slow.py").write_text(
        "from inspect_ai import Task, task\nfrom inspect_ai.dataset import Sample\n@task\n"
        "def slow(): return Task([Sample('', setup='sleep 90') for _ in 'abc'], sandbox='dago')"
    )
    words = [PROGRAMS / "inspect", "eval", "slow.py", "--model=mockllm/model", "--display=none"]
    with subprocess.Popen(words, cwd=tmp_path) as evaluation:
        until(lambda: len(sandboxes()) == 3)
        evaluation.send_signal(signal.SIGINT)
        evaluation.wait(60)
    until(lambda: sandboxes() == [])
