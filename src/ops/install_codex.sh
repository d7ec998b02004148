# shellcheck shell=sh disable=SC2154
# Switches between the versions of Codex that `install --codex` has copied, or removes them. The caller
# sets `versions` to their folder, in which the link `current` names the one in use.

# Whether a program from the folder $1 is running on this machine.
is_running() {
  real=$(cd -P "$1" 2>/dev/null && pwd) || return
  # shellcheck disable=SC2010,SC2009
  if [ -d /proc/self ]; then ls -l /proc/[0-9]*/exe 2>/dev/null | grep -qF " $real/"; else ps -Ao comm= | grep -qF "$real/"; fi
}

# Prints three lines, of which any may be empty: the current version, the path of the host's own
# codex, and what that says of its version.
op_inspect_codex() {
  printf '%s\n' "$(readlink "$versions/current")"
  real=$(cd -P "$versions" 2>/dev/null && pwd)
  IFS=:
  set -f
  for folder in $PATH; do
    case $folder in "$versions"/* | "${real:-$versions}"/*) continue ;; esac
    [ -x "$folder/codex" ] || continue
    echo "$folder/codex"
    "$folder/codex" --version </dev/null 2>/dev/null
    break
  done
  return 0
}

# Lets the host's own codex be used. The versions stay, since a turn may be running one.
op_use_own_codex() { rm -f "$versions/current"; }

# Makes the version $1 current, or exits 3 if it does not run.
op_switch_codex() {
  cd -P "$versions" || exit
  old=$(readlink current)
  if ! "./$1/bin/codex" --version </dev/null >/dev/null; then
    [ "$old" = "$1" ] || rm -rf "./$1"
    exit 3
  fi
  if [ "$old" != "$1" ]; then
    [ -z "$old" ] || touch -c "./$old"
    new=$(mktemp -d .link.XXXXXX) && ln -s "$1" "$new/current" && mv -f "$new/current" ./ && rmdir "$new" || exit
  fi
  # A machine that shares this home may still run a version that was replaced lately.
  for version in [0-9]*; do
    [ "$version" = "$1" ] || [ -z "$(find "$version" -prune -mtime +1)" ] || is_running "$version" || rm -rf "$version"
  done
  return 0
}

# The link goes first, so that no turn starts a Codex that is half removed.
remove_codex() { rm -f "$versions/current" && rm -rf "$versions"; }
