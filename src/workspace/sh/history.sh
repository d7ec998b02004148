# shellcheck shell=sh disable=SC2154
# Prints the facts that tell commits made in this checkout from commits that were merged or fetched.

# Lists the commits in $1..$2, each with its parents.
list_new_commits() { git rev-list --parents "$2" ${1:+"^$1"} --; }

# Lists the commits in $1..$2 that were not fetched, are on no other ref, and were on no branch at the
# start.
list_unshared_commits() {
  branch=$(optional git symbolic-ref -q HEAD)
  git for-each-ref --format='^%(objectname) %(refname)' refs/heads refs/remotes refs/tags >"$scratch/refs"
  {
    awk -v branch="$branch" '$2 != branch { print $1 }' "$scratch/refs"
    [ -z "$start" ] || cat "$start/tips"
    [ ! -f "$git_dir/FETCH_HEAD" ] || sed 's/^\([0-9a-f]*\).*/^\1/' "$git_dir/FETCH_HEAD"
  } >"$scratch/list"
  git rev-list --ignore-missing "$2" ${1:+"^$1"} --stdin -- <"$scratch/list"
}

# Prints HEAD's reflog entry from the start, and then the reflog as it is now.
print_reflogs() {
  [ -z "$start" ] || cat "$start/reflog"
  printf '\0'
  print_reflog 10000
}
