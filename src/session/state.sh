# shellcheck shell=sh
# Functions for the folders below .codex, in which codex-toys keeps a workspace's state.

# Enters the path $2 below .codex, making it if $1 is `make`. A sandboxed turn can write there, so no
# link is followed.
enter() {
  { [ "$1" != make ] || mkdir -p .codex; } && cd ./.codex || return
  # shellcheck disable=SC2046
  for part in $(echo "$2" | tr / ' '); do
    [ ! -L "$part" ] && { [ "$1" != make ] || mkdir -p "$part"; } && cd "./$part" || return
  done
} 2>/dev/null

# Makes git ignore the current folder.
hide_from_git() {
  [ -e .gitignore ] || [ -L .gitignore ] || (set -C && echo '*' >.gitignore)
} 2>/dev/null
