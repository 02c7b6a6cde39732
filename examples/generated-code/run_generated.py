#!/usr/bin/env python3
"""run_generated.py OUT [FILE...]: run the Python code on standard input in a jail.

The code finds each FILE in its working directory, and the files that it makes land in OUT.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def run(code: str, inputs: list[str], out: str) -> dict[str, object]:
    """Return the run's report, with its output added."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = ["dago-run", "--memory=256M", "--wall-time=30s", "--max-output=1M"]
        command += [f"--report={report}", f"--out={out}", *(f"--in={path}" for path in inputs)]
        ran = subprocess.run(
            [*command, "--", "python3", "-"],
            input=code,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if not report.exists():
            raise RuntimeError(ran.stderr)
        return {**json.loads(report.read_text()), "stdout": ran.stdout, "stderr": ran.stderr}


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    print(json.dumps(run(sys.stdin.read(), sys.argv[2:], sys.argv[1]), indent=2))
