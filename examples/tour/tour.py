#!/usr/bin/env python3
"""Visits the hosts of `route`, skips those that it can't reach, and lists where it has been."""

import os
import sys

import dago

here = os.environ["DAGO_HOST"]
print("hello from", here)
seen = [*dago.getdata("seen", []), here]
dago.setdata("seen", seen)

route = dago.getdata("route", "").split()
while route:
    host = route.pop(0)
    dago.setdata("route", " ".join(route))
    try:
        dago.go(host)
    except dago.Error as why:
        print(why, file=sys.stderr)
        dago.result("skipped", host)
dago.result("visited", *seen)
