# shellcheck shell=sh
# Usage: master.sh FOLDER SSH...
# Runs `ssh`. When codex-fleet ends, even by SIGKILL, it removes FOLDER and kills that `ssh`. Stdout
# is the read end of a pipe that codex-fleet holds open and never writes, so `read` returns only then.
folder=$1
shift
exec 3<&1 >/dev/null
{
  read -r _ <&3
  rm -rf "$folder"
  kill 0
} 2>/dev/null &
exec "$@" 3<&-
