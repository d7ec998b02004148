# shellcheck shell=sh disable=SC2154
# The facts from which we tell the commits that were made in a checkout from those that were merged.

# Lists the commits that lead to $2 and not to $1, each with its parents.
list_new_commits() { git rev-list --parents "$2" ${1:+"^$1"} --; }

# Lists those of them that no other branch has or had at the start, and that were not fetched.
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
