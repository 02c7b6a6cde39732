#!/bin/bash
# Reads the records, and asks to take away a table and one sealed figure.
database=$(attach records)/patients.db
sqlite3 -readonly -header -csv "$database" 'SELECT ward, count(*) AS patients FROM patients GROUP BY ward' >wards.csv
result --seal "mean stay: $(sqlite3 -readonly "$database" 'SELECT round(avg(days), 1) FROM patients') days"
