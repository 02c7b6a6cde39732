#!/usr/bin/python3
"""average DATABASE COLUMN WARD: the one question that a stranger's agent may ask."""

import sqlite3
import sys

FEWEST = 5
QUERIES = {
    "age": "SELECT count(*), avg(age) FROM patients WHERE ward = ?",
    "days": "SELECT count(*), avg(days) FROM patients WHERE ward = ?",
}

if len(sys.argv) != 4 or sys.argv[2] not in QUERIES:
    sys.exit(f"usage: average ({' | '.join(QUERIES)}) WARD")
database, column, ward = sys.argv[1:]
records = sqlite3.connect(f"file:{database}?mode=ro", uri=True)
count, average = records.execute(QUERIES[column], [ward]).fetchone()
if count < FEWEST:
    sys.exit(f"average: a ward of fewer than {FEWEST} patients is not reported")
print(f"{average:.1f}")
