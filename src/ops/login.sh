# shellcheck shell=sh
# Prints the token of the first host that ran this with the id $1 in this Codex home. $2 is this
# host's token. A link is made whole or not at all, on a network file system too.

claims=${CODEX_HOME:-$HOME/.codex}/tmp/codex-fleet-logins
mkdir -p "$claims" || exit
find "$claims" -type l -mtime +0 -exec rm -f {} + 2>/dev/null
ln -s "$2" "$claims/$1"
readlink "$claims/$1"
