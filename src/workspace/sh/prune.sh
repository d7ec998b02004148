# shellcheck shell=sh disable=SC2154
# Finds a task's work that is kept nowhere else, and removes the task.

# A cache of `--from` or `--repo` goes away with its last task, so its own branches keep nothing.
is_cache() { [ -d "$1/holds" ] && [ -f "$1/worktrees.config" ]; }

list_keeping_refs() { is_cache "$common_dir" || echo --branches; }

# Prints each commit in the arguments that a branch or a tag contains.
list_held_commits() {
  branches=$(list_keeping_refs)
  for commit; do
    unheld=$(git rev-list -n 1 --ignore-missing "$commit" --not ${branches:+"$branches"} --remotes --tags --)
    found=$(optional git rev-parse -q --verify "$commit^{commit}")
    [ -n "$unheld" ] || [ -z "$found" ] || echo "$commit"
  done
}

# Prints one commit that no branch or tag contains, and that is reachable from HEAD or from an earlier
# detached HEAD of this worktree. $1 is the commit that the worktree was made from.
find_unheld_commit() {
  print_reflog 10000 >"$scratch/reflog"
  sed -n 's/^[^ ]* [^ ]* checkout: moving from \([0-9a-f]\{40,\}\) to .*/\1/p' "$scratch/reflog" >"$scratch/list"
  branches=$(list_keeping_refs)
  git rev-list -n 1 --ignore-missing HEAD --stdin --not ${branches:+"$branches"} --remotes --tags ${1:+"$1"} -- <"$scratch/list"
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
    if is_cache "$source"; then
      remove_from_cache 2>/dev/null || :
    else
      [ -z "$source" ] || git -C "$source" worktree remove --force --force "$path" 2>/dev/null || :
    fi
  fi
  remove_folder "$task"
  rm -f "$state"/repos/*/holds/"task-${task##*/}"
}

# Removes the worktree's entry, the branch that it is on, and the branches of `job commit`. git keeps a
# branch that another worktree is on.
remove_from_cache() (
  export GIT_DIR="$source"
  current=$(git for-each-ref --format='%(worktreepath) %(refname)' refs/heads | grep -F "$path refs/heads/")
  git worktree remove --force --force "$path"
  {
    echo "${current##* }"
    [ ! -e "$task/commits" ] || while read -r commit _; do
      git for-each-ref --points-at "$commit" --format='%(refname)' refs/heads
    done <"$task/commits"
  } | while read -r ref; do [ -z "$ref" ] || git branch -q -D -- "${ref#refs/heads/}"; done
)
