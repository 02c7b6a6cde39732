"""loop.py REPOSITORY: mend its tests in a sandbox, and print the diff."""

import sys

from dago_sandbox import Sandbox

ROUNDS = 3


def propose(failure: str) -> tuple[str, str, str]:
    """Stands in for a model. Returns a file, a text in it, and what to put in its place."""
    if "test_a_discount_is_a_share" not in failure:
        sys.exit(f"the scripted model has no idea about this:\n{failure}")
    return "prices.py", "cents - percent", "cents * (100 - percent) // 100"


def mend(repository: str) -> bytes:
    with Sandbox(memory="512M") as box:
        box.copy_in(repository, "origin")
        box.exec(["git", "clone", "origin", "work"], check=True)
        box.exec(["make", "install"], cwd="work", timeout=300, check=True)
        for _ in range(ROUNDS):
            tested = box.exec(["make", "test"], cwd="work", timeout=60, merge_stderr=True)
            if tested.exit_status == 0:
                return box.exec(["git", "diff"], cwd="work", check=True).stdout
            name, old, new = propose(tested.stdout.decode(errors="replace"))
            text = box.read_file(f"work/{name}").decode()
            box.write_file(f"work/{name}", text.replace(old, new))
    sys.exit(f"the tests still fail after {ROUNDS} rounds")


if __name__ == "__main__":
    sys.stdout.buffer.write(mend(sys.argv[1]))
