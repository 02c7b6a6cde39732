"""Runs a model's command line, and words its end for that model."""

from ._results import Result

#: Models write for bash, and call `python`, which Debian has only as `python3`.
IN_BASH = 'command -v python >/dev/null || python() { python3 "$@"; }; eval "set --; $1"'
IN_ANY = 'command -v bash >/dev/null && exec bash -c "$0" bash "$1"; exec sh -c "$0" sh "$1"'


def bash(script: str) -> list[str]:
    """An image that has no bash gets sh."""
    return ["sh", "-c", IN_ANY, IN_BASH, script]


def with_notes(output: str, done: Result) -> str:
    """Adds what DAGO has to say, such as that a limit was met."""
    if done.notes and output and not output.endswith("\n"):
        output += "\n"
    return output + "".join(f"[dago: {note}]\n" for note in done.notes)
