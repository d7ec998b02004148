# shellcheck shell=sh
# Run by Codex itself. Prints the folder of the tools that ship with Codex, such as rg, if it has one.
#
# Codex puts a link to its real program on PATH as apply_patch, unless its configuration replaces PATH.
# This runs outside the sandbox, so `command -p` keeps it from running a file that an agent wrote.

program=$(command -p readlink "$(command -v apply_patch || echo "/proc/$PPID/exe")") &&
  cd "${program%/*}/../codex-path" && pwd
