# shellcheck shell=sh disable=SC2154
# Stages a task's changes for the checkout on this machine. Only switch_submodule changes the user's
# files.

forget_applied() { to_lines | while IFS= read -r job; do rm -rf "$state/applied/$job" "$state/remotes/$job"; done; }

# Stores the file $1 as it is, without any filter, and prints its id.
store_unfiltered() { scratch_git hash-object -w --no-filters -- "$1"; }

# Writes the entries on stdin below the folder $1, with the line ends and filters of this checkout.
stage_files() {
  fill_index ''
  streaming_git -c core.sparseCheckout=false checkout-index --all --prefix="$1/" 2>"$scratch/warnings" ||
    fail_to_write "$PWD" "$(head -n 5 "$scratch/warnings")"
}

# Writes the blob $1 to the file $2, and changes its mode by $3.
stage_unfiltered() {
  mkdir -p "${2%/*}"
  streaming_git cat-file blob "$1" >"$2" || fail_to_write "$PWD"
  chmod "$3" "$2"
}

# Checks out the commit $2 in the submodule $1, and prints what it was on before.
switch_submodule() {
  [ -e "$1/.git" ] || fail "the submodule is not filled here"
  cd "./$1" || exit
  previous=$(optional git symbolic-ref -q --short HEAD)
  [ -n "$previous" ] || previous=$(git rev-parse HEAD)
  git cat-file -e "$2^{commit}" 2>/dev/null || git fetch -q --no-recurse-submodules
  git -c advice.detachedHead=false checkout -q --no-overwrite-ignore "$2" --
  printf %s "$previous"
}
