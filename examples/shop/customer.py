#!/usr/bin/python3
"""Goes from its master's host to the shop, buys, and sends the receipt home as a new agent."""

import os
import sys

import dago

if os.environ["DAGO_HOP"] == "0":
    dago.setdata("master", dago.var.get("location"))
    dago.setdata("recipient", dago.var.get("recipient"))
    dago.go(dago.getdata("shop", ""))

verdict = dago.require(buy="command", buy_catalog="command", credits=1, cryptmethods="age")
if not verdict:
    dago.result("the shop falls short:", verdict.unmet)
    sys.exit(1)

dago.result("for sale:", *(dago.buy_catalog() or "").splitlines())
item, recipient = dago.getdata("item", ""), dago.getdata("recipient", "")
reply = dago.buy("-item", item, "-for", recipient, "-language", "python")
if not reply:
    dago.result("no sale")
    sys.exit(1)

reply += 'dago.result(f"paid {cost} at {time}; order {track} is due at {eta}")'
dago.result("receipt:", dago.agent_send(dago.getdata("master", ""), reply))
