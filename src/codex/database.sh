# shellcheck shell=sh
# If a running Codex keeps a write-ahead log, prints the type of its file system and then its folder.
# $1 is the `sqlite_home` of its configuration, or empty.

cd -P -- "${1:-${CODEX_SQLITE_HOME:-${CODEX_HOME:-$HOME/.codex}}}" || exit
set -- ./*.sqlite-wal
[ -e "$1" ] || exit 0
point=$(df -P . | sed -n '$s/^.* [0-9-]*% *//p')
# Linux writes "on POINT type TYPE (OPTIONS)", and macOS "on POINT (TYPE, OPTIONS)". A slim
# container has no `mount`.
{ mount 2>/dev/null || awk '{ print $1, "on", $2, "type", $3, "(" $4 ")" }' /proc/mounts; } |
  grep -F " on $point " | sed -n -e '$s/.* type \([^ ]*\) (.*/\1/p' -e '$s/.* (\([^,)]*\).*/\1/p'
pwd
