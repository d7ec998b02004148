# shellcheck shell=sh disable=SC2154
# Puts the built-in toybox on a host, or takes it off. The line before these sets program to its path.

hash_of() {
  sum=$({ sha256sum || shasum -a 256 || openssl dgst -sha256 -r; } <"$1" 2>/dev/null)
  echo "${sum%% *}"
}

op_look() {
  uname -sm
  [ ! -x "$program" ] || hash_of "$program"
}

# Takes the program from stdin, if its hash is $1, it runs, and its protocol is $2. A turn that is
# running keeps the old file, since the new one is renamed into its place.
op_put() {
  mkdir -p "${program%/*}" && new=$(mktemp "$program.XXXXXX") || exit
  trap 'rm -f "$new"' EXIT
  cat >"$new" && chmod 755 "$new" || exit
  [ "$(hash_of "$new")" = "$1" ] || { echo "the copy's SHA-256 is not $1" >&2 && exit 1; }
  about=$("$new" toybox about </dev/null) || exit 3
  echo "$about"
  [ "${about%% *}" = "$2" ] || exit 4
  mv -f "$new" "$program"
}

# Prints how many turns are alive and how many wait, and removes the program if there are none. One
# that cannot run has none.
op_remove() {
  [ -e "$program" ] || exit 0
  live="0 0"
  ! "$program" toybox about >/dev/null 2>&1 || live=$("$program" toybox live) || exit
  echo "$live"
  case $live in *[1-9]*) ;; *) rm -f "$program" ;; esac
}
