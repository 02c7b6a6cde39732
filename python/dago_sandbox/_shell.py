"""Runs a model's command line, and words its end for that model."""

from ._results import Result


def bash(script: str) -> list[str]:
    """Models write for bash. An image that has none gets sh."""
    return ["sh", "-c", 'command -v bash >/dev/null && exec bash -c "$0"; exec sh -c "$0"', script]


def with_notes(output: str, done: Result) -> str:
    """Adds what DAGO has to say, such as that a limit was met."""
    if done.notes and output and not output.endswith("\n"):
        output += "\n"
    return output + "".join(f"[dago: {note}]\n" for note in done.notes)
