"""Takes bubblewrap's command line, then ssh's words. Prints each table as a line of JSON."""

import json
import random
import subprocess
import sys
import time
import warnings

from dago_sandbox import ProtectionWarning, Sandbox, run


def in_turns(title, warm_ups, runs, contenders):
    figures = {name: [] for name in contenders}
    for _ in range(warm_ups + runs):
        for name in random.sample(list(contenders), len(contenders)):
            start = time.perf_counter()
            contenders[name]()
            figures[name].append((time.perf_counter() - start) * 1e3)
    print(
        json.dumps([f"{title}, in ms", [[name, all[warm_ups:]] for name, all in figures.items()]])
    )


def process(words):
    return lambda: subprocess.run(words, check=True, stdin=subprocess.DEVNULL)


def evaluate(kind):
    """Each sample has a file, and runs one Python program on it."""
    from inspect_ai import Task, eval
    from inspect_ai.dataset import Sample
    from inspect_ai.solver import solver
    from inspect_ai.util import sandbox

    @solver
    def execute():
        async def solve(state, _):
            assert (await sandbox().exec(["python3", "a.py"])).stdout == "42\n"
            return state

        return solve

    samples = [Sample("go", files={"a.py": "print(6 * 7)"}) for _ in range(200)]
    task = Task(samples, solver=[execute()], sandbox=kind)
    assert eval(task, model="mockllm/model", display="none")[0].status == "success"


warnings.simplefilter("ignore", ProtectionWarning)
for host, name, peer in [(None, "subprocess.run", ["true"]), ("a", "ssh", sys.argv[2:])]:
    with Sandbox(host=host) as box:
        ours = {"box.exec": lambda box=box: box.exec(["true"], check=True)}
        in_turns(f"`true` on {host or 'this machine'}", 20, 500, {**ours, name: process(peer)})
anew = {"Sandbox": lambda: run(["true"], check=True), "bubblewrap": process(sys.argv[1].split())}
in_turns("A new sandbox, one command, closed", 20, 300, anew)
kinds = {kind: lambda kind=kind: evaluate(kind) for kind in ("dago", "local")}
in_turns("An Inspect evaluation of 200 samples", 1, 3, kinds)
