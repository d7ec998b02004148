# shellcheck shell=sh disable=SC2154
# Finds a task's work that is kept nowhere else, and removes the task.

# Prints each commit in the arguments that a branch or a tag contains.
list_held_commits() {
  for commit; do
    unheld=$(git rev-list -n 1 --ignore-missing "$commit" --not --branches --remotes --tags --)
    found=$(optional git rev-parse -q --verify "$commit^{commit}")
    [ -n "$unheld" ] || [ -z "$found" ] || echo "$commit"
  done
}

# Prints one commit that no branch or tag contains, and that is reachable from HEAD or from an earlier
# detached HEAD of this worktree. $1 is the commit that the worktree was made from.
find_unheld_commit() {
  print_reflog 10000 >"$scratch/reflog"
  sed -n 's/^[^ ]* [^ ]* checkout: moving from \([0-9a-f]\{40,\}\) to .*/\1/p' "$scratch/reflog" >"$scratch/list"
  git rev-list -n 1 --ignore-missing HEAD --stdin --not --branches --remotes --tags ${1:+"$1"} -- <"$scratch/list"
}

list_uncommitted() { git status --porcelain -z --untracked-files=normal --ignore-submodules=dirty; }

# Says for each object on stdin whether the repository itself has it.
check_objects() { to_lines | git cat-file --batch-check='%(objectname)'; }

# Some tools make their folders read-only.
remove_folder() { rm -rf "$1" 2>/dev/null || { chmod -R u+rwX "$1" && rm -rf "$1"; }; }

# The worktree is renamed first, so that an interrupted removal leaves no partial worktree in place.
remove_task() {
  cd /
  if [ -f "$task/worktree" ] && { IFS= read -r path && { IFS= read -r source || :; }; } <"$task/worktree"; then
    if [ -d "$path" ]; then
      # A worktree of release 0.1.0 has no source on record.
      if [ -z "$source" ] && source=$(cd "$path" && enter 2>/dev/null && echo "$common_dir"); then
        printf '%s\n' "$source" >>"$task/worktree" || :
      fi
      remove_folder "$path.removed"
      mv "$path" "$path.removed"
    fi
    remove_folder "$path.removed"
    # This fails if the repository is gone, or has forgotten the worktree. Any other failure leaves an
    # entry that git itself clears later.
    [ -z "$source" ] || git -C "$source" worktree remove --force --force "$path" 2>/dev/null || :
  fi
  remove_folder "$task"
}
