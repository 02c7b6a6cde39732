# shellcheck shell=bash
php -m
php -r 'echo simplexml_load_string("<a><b>penne</b></a>")->b, ctype_digit("12"), "\n";'
