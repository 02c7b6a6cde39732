# shellcheck shell=bash
printf '.TH PENNE 1\n.SH NAME\npenne \\- a pasta\n' | groff -man -Tascii | cksum
man -w >/dev/null
echo 'digraph { penne -> fusilli }' | dot -Tsvg | cksum
