"""What main.rs has set up."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

HOST = os.environ.get("TEST_HOST")
SOURCE = Path(__file__).parents[2]
PROGRAMS = Path(sys.executable).parent


def sandboxes(host=HOST):
    words = [PROGRAMS / "dago", "sandbox", "ls", "--json", *(["--host", host] if host else [])]
    return [one["name"] for one in json.loads(subprocess.check_output(words))]


def until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
