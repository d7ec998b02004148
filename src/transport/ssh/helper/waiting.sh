# shellcheck shell=sh
# The functions of a waiting shell. Its ticket is an empty file, which only one shell can remove. Each
# function takes the ticket's path, and answers with that file's name, a + or a -, and a NUL.

cf_answer() {
  printf '%s%s\0' "${1##*/}" "$2"
  [ "$2" = + ] || exit
}

cf_issue() {
  if [ ! -d "${1%/*}" ]; then (umask 077 && mkdir -p "${1%/*}"); fi
  if true >"$1"; then cf_answer "$1" +; else cf_answer "$1" -; fi
} </dev/null 2>/dev/null

# Removes the tickets that lost links have left.
cf_prune() { find "${1%/*}" -type f -mtime +2 -exec rm -f {} +; } </dev/null >/dev/null 2>&1

# Exits unless this shell gets the ticket, or if a file that gave it its environment has changed.
cf_claim() {
  cf_verdict=+
  for cf_file in .bashrc .bash_profile .profile .zshenv .zprofile .zshrc .cshrc .tcshrc \
    .config/fish/config.fish .ssh/environment .pam_environment /etc/environment /etc/bash.bashrc; do
    case $cf_file in /*) ;; *) cf_file=$HOME/$cf_file ;; esac
    # shellcheck disable=SC3013
    [ ! -e "$cf_file" ] || [ "$1" -nt "$cf_file" ] || cf_verdict=-
  done
  rm "$1" || cf_verdict=-
  cf_answer "$1" "$cf_verdict"
} </dev/null 2>/dev/null

# Exits unless this shell gets the ticket that another was told to claim at most $2 seconds ago. If the
# host has crashed since then, the ticket may have come back.
cf_claim_instead() {
  cf_uptime=$2
  [ ! -r /proc/uptime ] || read -r cf_uptime _ </proc/uptime
  if [ "${cf_uptime%.*}" -ge "$2" ] && rm "$1"; then cf_answer "$1" +; else cf_answer "$1" -; fi
} </dev/null 2>/dev/null
