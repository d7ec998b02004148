# shellcheck shell=sh
# Tries the folders that a turn writes to, and leaves nothing in them. $1 is the state folder, and $2
# the folder of installed programs. It prints `free KIB FOLDER` for each disk, `state WHY` or
# `programs WHY` for what fails, and `missing NAME` for a tool that copying files needs.

# Sets `folder` to $1, or to the nearest folder above it that exists.
nearest() {
  folder=$1
  until [ -e "${folder:-/}" ] || [ -L "$folder" ]; do folder=$(dirname "$folder"); done
}

# Writes a program into the nearest folder to $1, and runs the command $2 with its path.
try() {
  nearest "$1"
  file=$folder/.codex-fleet-probe.$$
  { printf '#!/bin/sh\n' >"$file" && chmod 700 "$file" && "$2" "$file"; } 2>&1
  status=$?
  rm -f "$file" 2>/dev/null
  return "$status"
}

for place in "$1" . "${CODEX_HOME:-$HOME/.codex}"; do
  nearest "$place"
  df -Pk "$folder" | sed -n '$s/^.* \([0-9]\{1,\}\)  *[0-9-]*% */free \1 /p'
done
# The reason is what follows the last colon of the error.
why=$(try "$1" :) || echo "state ${why##*: }"
why=$(try "$2" env) || echo "programs ${why##*: }"
for tool in tar stat head; do command -v "$tool" >/dev/null || echo "missing $tool"; done
