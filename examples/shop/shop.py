#!/usr/bin/python3
"""The shop of the Agent Tcl paper: the granted commands `buy_catalog` and `buy`."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time

PRICES = {"book": 12, "lamp": 30, "piano": 4000}
SYNTAX = (
    "buy [-syntax] [-item itemname] [-account accountnumber] [-accounttype accounttype]"
    " [-address deliveryaddress] [-for recipient] [-language tcl|python]"
)


def dago(*words: str) -> str:
    done = subprocess.run(["dago", *words], stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        sys.exit(1)  # It has said why. DAGO answers false, and gives back any charge.
    return done.stdout.strip()


def reply(receipt: dict[str, int | str], recipient: str, in_tcl: bool) -> str:
    """An agent that sets the receipt's variables, and that only the buyer can open, on one host."""
    with tempfile.NamedTemporaryFile("w", suffix=".tcl" if in_tcl else ".py") as body:
        for name, value in receipt.items():
            print(f"set {name} {value}" if in_tcl else f"{name} = {value!r}", file=body, flush=True)
        owner = os.environ["DAGO_OWNER"]
        text = dago("wind", body.name, "--as-host", "--for", recipient, "--owner", owner)
    key = dago("host", "key")
    if in_tcl:
        return (
            f"unwind_agent -authmethod sshsig -authkey {{{key}}}"
            f" -cryptmethod age -cryptkey {recipient} -crypttext {{{text}}}"
        )
    return f"import dago\ndago.unwind_agent({text!r}, authkey={key!r})"


def age_recipient(text: str) -> str:
    """Anything else would be taken for a host to connect to, or would be code in the reply."""
    if not (text.startswith("age1") and text.isascii() and text.isalnum()):
        raise ValueError(text)
    return text


def buy(words: list[str]) -> str:
    if "-syntax" in words:
        return SYNTAX
    parser = argparse.ArgumentParser(prog="buy", usage=SYNTAX, add_help=False)
    parser.add_argument("-item", choices=PRICES, required=True)
    parser.add_argument("-accounttype", choices=["credits"])
    parser.add_argument("-account")  # The account is always that of the agent's owner.
    parser.add_argument("-address")
    parser.add_argument("-for", dest="to", type=age_recipient, default=os.environ["DAGO_RECIPIENT"])
    parser.add_argument("-language", choices=["tcl", "python"], default="tcl")
    order = parser.parse_args(words)

    cost, now = PRICES[order.item], int(time.time())
    dago("credits", "charge", str(cost))
    # DAGO_CALL stays the same if a crash repeats this call, so it names the order.
    track = os.environ["DAGO_CALL"]
    receipt: dict[str, int | str] = {"time": now, "cost": cost, "track": track, "eta": now + 172800}
    return reply(receipt, order.to, order.language == "tcl")


if sys.argv[1] == "buy":
    print(buy(sys.argv[2:]))
else:
    print("\n".join(f"{{{item} {cost}}}" for item, cost in PRICES.items()))
