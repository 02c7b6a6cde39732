# shellcheck shell=bash
echo "uses sysutils; begin writeln(uppercase('penne')) end." >a.pas
fpc a.pas >/dev/null 2>&1
./a
