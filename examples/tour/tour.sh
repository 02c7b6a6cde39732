#!/bin/bash
# Visits the hosts of `route`, skips those that it can't reach, and lists where it has been.
# shellcheck disable=SC2154 # agent.data sets route and seen.

echo "hello from $DAGO_HOST"
seen+=("$DAGO_HOST")
setdata --array seen "${seen[@]}"

while read -r next route <<<"$route" && [[ $next ]]; do
  setdata route "$route"
  go "$next" || result "skipped $next"
done
result visited "${seen[@]}"
