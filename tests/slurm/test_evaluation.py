"""Inspect on a cluster that has room for eight sandboxes. sandboxes.rs starts that."""

from collections import Counter

import inspect_ai
from dago_sandbox.inspect import DagoConfig
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox


@solver
def double():
    async def solve(state, generate):
        await sandbox().write_file("number", state.input)
        done = await sandbox().exec(["sh", "-c", "echo $DAGO_HOST $((2 * $(cat number)))"])
        state.store.set("answer", done.stdout.split())
        return state

    return solve


def test_more_are_asked_for_than_fit(tmp_path, caplog):
    task = inspect_ai.Task(
        dataset=[Sample(input=str(number)) for number in range(100)],
        solver=double(),
        sandbox=("dago", DagoConfig(slurm=True, memory="128M")),
    )
    [log] = inspect_ai.eval(
        task, model="mockllm/model", max_samples=24, log_dir=str(tmp_path), display="none"
    )
    assert log.status == "success", log.error
    answers = {int(one.input): one.store["answer"] for one in log.samples}
    assert {number: int(answers[number][1]) for number in answers} == {n: 2 * n for n in range(100)}
    assert Counter(node for node, _ in answers.values()).keys() == {"n1", "n2"}
    events = [event for one in log.samples for event in one.events if event.event == "logger"]
    said = [event.message.message for event in events] + caplog.messages
    assert any("is pending" in words for words in said)
