# shellcheck shell=sh
# Says where a running Codex keeps its SQLite databases, if that is of note: the type of the network
# file system that holds their write-ahead log, or `moved`; and then the folder. $1 is the
# `sqlite_home` of its configuration, or empty.

chosen=${1:-${CODEX_SQLITE_HOME-}}
cf_choose_sqlite_home
cd -P -- "${1:-${CODEX_SQLITE_HOME:-${CODEX_HOME:-$HOME/.codex}}}" || exit
set -- ./*.sqlite-wal
if [ -e "$1" ] && kind=$(cf_network_file_system .); then
  echo "$kind" && pwd
elif [ -z "$chosen" ] && [ -n "${CODEX_SQLITE_HOME-}" ]; then
  echo moved && pwd
fi
