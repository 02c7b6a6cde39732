"""Run code that you don't trust in a rootless jail, on this machine or over SSH.

with Sandbox(memory="1G") as box:
    box.write_file("a.py", "print(6 * 7)")
    print(box.exec(["python3", "a.py"], timeout=10).stdout)
"""

from ._async import AsyncProcess, AsyncSandbox
from ._forward import Forward
from ._options import Options
from ._results import (
    Output,
    ProtectionWarning,
    Result,
    SandboxEndedError,
    SandboxError,
)
from ._sync import Process, Sandbox, run

__all__ = [
    "AsyncProcess",
    "AsyncSandbox",
    "Forward",
    "Options",
    "Output",
    "Process",
    "ProtectionWarning",
    "Result",
    "Sandbox",
    "SandboxEndedError",
    "SandboxError",
    "run",
]
