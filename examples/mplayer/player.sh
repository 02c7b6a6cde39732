#!/bin/bash
# Plays two chunks. The second is 55 ms out of step.
read_command
open
for drift in 3 55; do
  more
  env read # The granted command, and not the shell's own.
  audio
  decode "$drift"
  video
done
video || echo "a step out of order is refused"
close
