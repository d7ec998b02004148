# shellcheck shell=sh
# Keeps Codex's SQLite databases off a network file system, where their write-ahead log is not safe.

# Prints the type of the file system that holds the folder $1, and fails unless that is a network's.
cf_network_file_system() {
  # Linux writes "on POINT type TYPE (OPTIONS)", and macOS "on POINT (TYPE, OPTIONS)". A slim
  # container has no `mount`.
  { df -P "$1" && { mount || awk '{ print $1, "on", $2, "type", $3 }' /proc/mounts; }; } 2>/dev/null | awk '
    NR == 2 { sub(/^.* [0-9-]*% */, ""); point = " on " $0 " " }
    NR > 2 && (at = index($0, point)) { kind = substr($0, at + length(point)) }
    END {
      sub(/^(type |\()/, "", kind); sub(/[ ,)].*/, "", kind); print kind
      exit kind !~ /^(nfs|cifs|smb|afs|lustre|gpfs|ceph|beegfs|9p|panfs|wekafs|fuse\.(sshfs|glusterfs|ceph|juicefs))/
    }'
}

# Sets CODEX_SQLITE_HOME to a private folder on local disk, if Codex's home is on a network and the
# variable is not set. A `sqlite_home` in config.toml overrides it. /tmp would not do, since Codex's
# sandbox lets the agent write there.
cf_choose_sqlite_home() {
  cf_home=${CODEX_HOME:-$HOME/.codex}
  [ -z "${CODEX_SQLITE_HOME-}" ] || return
  if [ -d "$cf_home" ]; then cf_network_file_system "$cf_home"; else cf_network_file_system "$HOME"; fi || return
  cf_local=/var/tmp/codex-fleet-$(id -u)-$(printf %s "$cf_home" | cksum | sed 's/ .*//')
  mkdir -m 700 "$cf_local"
  # Anyone can make this name first.
  # shellcheck disable=SC3067
  [ ! -L "$cf_local" ] && [ -d "$cf_local" ] && [ -O "$cf_local" ] && export CODEX_SQLITE_HOME="$cf_local"
} </dev/null >/dev/null 2>&1
