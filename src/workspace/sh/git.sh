# shellcheck shell=sh disable=SC2034,SC2154
# Finds the checkout, and defines the `git` that every other script uses.
#
# An agent may have written to the checkout, and we run outside its sandbox. So no script runs a hook
# or a file monitor, or uses a nested repository's settings that the agent could have written.

git() {
  command git --no-optional-locks -c core.fsmonitor=false -c core.hooksPath=/dev/null \
    -c gc.auto=0 -c maintenance.auto=false "$@"
}

# Runs a command whose exit status 1 means "not found", and treats that status as success.
optional() { "$@" || [ $? = 1 ]; }

fail() {
  printf '%s\n' "$1" >&2
  exit 1
}

# Prints the nearest folder that has a `.git`, whether or not git will open it. Codex's sandbox can
# leave an empty `.git` behind, which does not count.
find_checkout() {
  folder=$PWD
  until [ -f "$folder/.git" ] || [ -e "$folder/.git/HEAD" ] || [ -e "$folder/.git/objects" ] ||
    { [ -d "$folder/.git" ] && [ ! -x "$folder/.git" ]; }; do
    [ -n "$folder" ] || return
    folder=${folder%/*}
    case :${GIT_CEILING_DIRECTORIES-}: in *":${folder:-/}:"*) return 1 ;; esac
  done
  printf %s "${folder:-/}"
}

# Goes to the top of the checkout, and sets top, prefix, git_dir, common_dir, index, objects and head.
# Exits 3 outside a repository, and 1 if git refuses the one that is there.
enter() {
  if ! found=$(optional git rev-parse --show-toplevel --absolute-git-dir --git-common-dir \
    --git-path index --git-path objects -q --verify HEAD) || [ -z "$found" ]; then
    find_checkout >/dev/null && exit 1
    exit 3
  fi
  { for name in top git_dir common_dir index objects head; do IFS= read -r "${name?}" || :; done; } <<END
$found
END
  # git prints these relative to the current folder, which an agent may delete, so make them absolute.
  common_dir=$(CDPATH='' cd -P "$common_dir" && pwd) || exit 1
  case $index in /*) ;; *) index=$git_dir/index ;; esac
  case $objects in /*) ;; *) objects=$common_dir/objects ;; esac
  prefix=${PWD#"$top"}
  cd "$top" || exit 1
}
