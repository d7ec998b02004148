# shellcheck shell=sh disable=SC2154
# Installs or removes the built-in toybox. The caller sets `program` to its path, defines
# `drop_spares` and the functions of install_codex.sh, and calls one op_ function.

sha256_of() {
  sum=$({ sha256sum || shasum -a 256 || openssl dgst -sha256 -r; } <"$1" 2>/dev/null)
  echo "${sum%% *}"
}

# Drops the spares, which are of the old program. Prints the platform, and then the SHA-256 of the
# program if it is installed.
op_inspect() {
  drop_spares
  uname -sm
  [ ! -x "$program" ] || sha256_of "$program"
}

# Checks the copy in the folder `new` before it is renamed into place. Exits 1 unless its SHA-256 is $1,
# 3 unless it runs, and 4 unless its protocol is $2. There is none if only the mode had to be set.
op_check() {
  copy=$new/${program##*/}
  [ -e "$copy" ] || return 0
  [ "$(sha256_of "$copy")" = "$1" ] || { echo "the copy's SHA-256 is not $1" >&2 && exit 1; }
  about=$("$copy" toybox about) || exit 3
  echo "$about"
  [ "${about%% *}" = "$2" ] || exit 4
}

# Prints the numbers of live turns, pending intents and schedules. If all are 0, removes the Codex of
# `install --codex`, and the program too if $1 is `all`, and prints a line with a word for each. A
# program that cannot run counts as having no turns.
op_remove() {
  [ -e "$versions" ] || { [ "$1" = all ] && [ -e "$program" ]; } || exit 0
  live="0 0"
  ! "$program" toybox about >/dev/null 2>&1 || live=$("$program" toybox live) || exit
  echo "$live"
  case $live in *[1-9]*) exit ;; esac
  if drop_spares; then
    # A spare notices within a second, and then its Codex exits.
    for pause in 0.5 0.5 0.5 0.5 1 2 5; do ! is_running "$versions" || sleep $pause; done
  fi
  if [ -e "$versions" ]; then
    ! is_running "$versions" || { echo "the Codex in $versions is still running" >&2 && exit 1; }
    remove_codex && echo codex || exit
  fi
  [ "$1" != all ] || [ ! -e "$program" ] || { rm -f "$program" && echo toybox; }
}
