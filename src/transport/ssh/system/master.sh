# shellcheck shell=sh
# Becomes the `ssh` in the arguments after $1, and ends it when codex-fleet ends, however that
# happens. Its stdout arrives as the read end of a pipe that codex-fleet holds open and never writes.
folder=$1
shift
exec 3<&1 >/dev/null
{
  read -r _ <&3
  rm -rf "$folder"
  kill 0
} 2>/dev/null &
exec "$@" 3<&-
