# shellcheck shell=bash
test "$(whoami)" = "$(getent passwd "$(id -u)" | cut -d: -f1)" && echo user
for group in $(id -G); do getent group "$group" >/dev/null || echo "no group $group"; done
getent passwd "$(stat -c %u /usr/bin/env)" >/dev/null && echo owner
getent group "$(stat -c %g /usr/bin/env)" >/dev/null && echo group
test -d "$(getent passwd "$(id -u)" | cut -d: -f6)" && echo home
getent hosts localhost "$(hostname)" >/dev/null && echo hosts
getent services https
getent protocols tcp
readlink -f /usr/bin/awk /usr/bin/cc
date -d @1600000000 '+%F %T %Z'
TZ=Asia/Kathmandu date -d @1600000000 '+%T %z'
locale charmap
locale -a
localedef -i de_DE -f ISO-8859-1 ./de_DE && LOCPATH=$PWD LC_ALL=de_DE date -d @0 -u +%A
echo é | iconv -t UTF-16BE | od -An -tx1
TERM=xterm tput colors
