# shellcheck shell=bash
printf '.TH PENNE 1\n.SH NAME\npenne \\- a pasta\n' | groff -man -Tascii | cksum
printf '.TH PENNE 1\n.SH NAME\npenne \\- a pasta\n' | man -l - | cksum
echo 'digraph { penne -> fusilli }' | dot -Tsvg | cksum
