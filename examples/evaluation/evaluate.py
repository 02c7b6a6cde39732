"""A task whose samples each get a DAGO sandbox, and a scripted model to try it with."""

from inspect_ai import Task, eval, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessage, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash

FILES = {"stock.csv": "fruit,kilos\napples,3\npears,4\n"}
KILOS = "How many kilos does stock.csv list in all?"
WEATHER = "What is the weather? The server on port 8080 knows."
SCRIPT = {
    KILOS: "tail -n +2 stock.csv | { while IFS=, read -r _ n; do ((s += n)); done; echo $s; }",
    WEATHER: "cat 2>/dev/null </dev/tcp/localhost/8080 || echo no network",
}


@task
def questions() -> Task:
    return Task(
        [
            Sample(KILOS, id="kilos", target="7", files=FILES),
            Sample(WEATHER, id="weather", target="sunny"),
        ],
        solver=[use_tools(bash(timeout=30)), generate()],
        scorer=includes(),
        sandbox="dago",
    )


def scripted(messages: list[ChatMessage], *_: object) -> ModelOutput:
    """Runs the question's command, and then answers with what that has printed."""
    last = messages[-1]
    if last.role == "tool":
        output = ModelOutput.from_content("script", last.text.strip())
    else:
        output = ModelOutput.for_tool_call("script", "bash", {"command": SCRIPT[last.text]})
    # Or Inspect would fetch a tokenizer to count with.
    output.usage = ModelUsage()
    return output


if __name__ == "__main__":
    model = get_model("mockllm/model", custom_outputs=scripted)
    for sample in eval(questions(), model=model, display="none")[0].samples or []:
        verdict = "correct" if (sample.scores or {})["includes"].value == "C" else "incorrect"
        print(f"{sample.id}: {sample.output.completion} is {verdict}")
