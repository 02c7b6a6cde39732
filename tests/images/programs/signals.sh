# shellcheck shell=bash
trap 'echo caught' USR1
kill -USR1 $$
sleep 600 &
kill -TERM $!
wait $! || echo "ended: $?"
sh -c 'kill -SEGV $$' || echo "crashed: $?"
timeout -s ALRM 0.01 sleep 600 || echo "timed out: $?"
script -qec 'test -t 0 && echo terminal' /dev/null
