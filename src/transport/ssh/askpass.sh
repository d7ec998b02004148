#!/bin/sh
# SSH_ASKPASS for an `ssh` that we start. It passes the question to codex-fleet through one named
# pipe beside it, and prints the answer that comes through the other.

# A notice, such as "Confirm user presence", needs no answer.
if [ "${SSH_ASKPASS_PROMPT-}" = none ]; then
  printf '%s\n' "$1" >&2
  exit
fi
printf '%s\0' "$1" >"${0%/*}/question"
IFS= read -r answer <"${0%/*}/answer" && printf '%s\n' "$answer"
