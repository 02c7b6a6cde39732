# shellcheck shell=bash
ruby -rjson -rdigest -e 'puts JSON.generate(sum: Digest::SHA1.hexdigest("penne"), gems: Gem::Specification.count)'
lua5.4 -e 'print(string.format("%5.2f", math.pi))'
swipl -g 'use_module(library(lists)), sum_list([1, 2, 3], X), print(X), nl' -t halt
sbcl --noinform --non-interactive --eval '(print (expt 2 100))'
