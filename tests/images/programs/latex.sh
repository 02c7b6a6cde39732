# shellcheck shell=bash
printf '%s\n' '\documentclass{article}\begin{document}Penne, \(x^2\).\end{document}' >a.tex
pdflatex -interaction=batchmode -halt-on-error a.tex >/dev/null
grep -o 'Output written on a.pdf (1 page' a.log
head -c 5 a.pdf
