# shellcheck shell=sh disable=SC2154
# Installs or removes the built-in toybox. The caller sets `program` to its path, and calls one op_ function.

sha256_of() {
  sum=$({ sha256sum || shasum -a 256 || openssl dgst -sha256 -r; } <"$1" 2>/dev/null)
  echo "${sum%% *}"
}

# Prints the platform, and then the SHA-256 of the program if it is installed.
op_inspect() {
  uname -sm
  [ ! -x "$program" ] || sha256_of "$program"
}

# Installs the program on stdin. Exits 1 unless its SHA-256 is $1, 3 unless it runs, and 4 unless its
# protocol is $2. The new file is renamed into place, so a running turn keeps the old one.
op_install() {
  mkdir -p "${program%/*}" && new=$(mktemp "$program.XXXXXX") || exit
  trap 'rm -f "$new"' EXIT
  cat >"$new" && chmod 755 "$new" || exit
  [ "$(sha256_of "$new")" = "$1" ] || { echo "the copy's SHA-256 is not $1" >&2 && exit 1; }
  about=$("$new" toybox about </dev/null) || exit 3
  echo "$about"
  [ "${about%% *}" = "$2" ] || exit 4
  mv -f "$new" "$program"
}

# Prints the numbers of live turns and of pending intents, and removes the program if both are 0. A
# program that cannot run counts as having none.
op_remove() {
  [ -e "$program" ] || exit 0
  live="0 0"
  ! "$program" toybox about >/dev/null 2>&1 || live=$("$program" toybox live) || exit
  echo "$live"
  case $live in *[1-9]*) ;; *) rm -f "$program" ;; esac
}
