"""The keywords of a sandbox, which are the flags of `dago sandbox create`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

StrPath = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """A size is bytes or text such as "1G". A time is seconds or text such as "5m"."""

    name: str | None
    host: str | None
    bootstrap: bool
    #: `True`, or a partition.
    slurm: bool | str | None
    slurm_option: str | Sequence[str]
    home: StrPath | None
    ssh_config: StrPath | None
    tier: str | None
    idle: float | str | None
    #: `--in`, which is a reserved word here.
    inputs: StrPath | Sequence[StrPath]
    exclude: str | Sequence[str]
    gitignore: bool
    memory: int | str | None
    cpu: float | None
    cpu_time: float | str | None
    wall_time: float | str | None
    pids: int | None
    storage: int | str | None
    disk: int | str | None
    max_output: int | str | None
    open_files: int | None
    stack: int | str | None
    env: Mapping[str, str] | Sequence[str]
    allow_port: int | str | Sequence[int | str]
    allow_network: str | Sequence[str]
    allow_service: str | Sequence[str]
    secret: Mapping[str, str] | str | Sequence[str]
    share: StrPath | Sequence[StrPath]
    keep_groups: bool
    image: str | None
    root: bool
    observe: bool
    workdir: str | None
    seccomp: StrPath | None


TIMES = ("idle", "cpu_time", "wall_time")
#: Those that say where a sandbox is.
PLACE = ("host", "bootstrap", "home", "ssh_config")


def check(options: Mapping[str, Any]) -> None:
    for keyword in options:
        if keyword not in Options.__annotations__:
            known = ", ".join(Options.__annotations__)
            raise TypeError(f"a sandbox has no option {keyword!r}; it has {known}")


def flags(options: Mapping[str, Any]) -> list[str]:
    """Each value is joined to its flag, so that none is taken for a flag itself."""
    words = []
    for keyword, given in options.items():
        flag = "--in" if keyword == "inputs" else "--" + keyword.replace("_", "-")
        if given is None or isinstance(given, bool):
            words += [flag] if given else []
        elif isinstance(given, Mapping):
            if not all(isinstance(value, str) for value in given.values()):
                raise TypeError(f"the values in {keyword} must be strings")
            words += [f"{flag}={name}={value}" for name, value in given.items()]
        elif isinstance(given, int | float) and keyword in TIMES:
            words.append(f"{flag}={round(given * 1000)}ms")
        elif isinstance(given, str | int | float | os.PathLike):
            words.append(f"{flag}={_text(given)}")
        else:
            words += [f"{flag}={_text(value)}" for value in given]
    return words


def _text(value: object) -> str:
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
