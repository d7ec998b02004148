# shellcheck shell=sh disable=SC2154
# Reads what release 0.1.0 stored for a task.

# Prints the trees before and after the saved patch. Both hold only the files that it changes.
read_legacy_patch() {
  [ -s "$task/patch" ] || return 0
  rm -f "$scratch/index"
  scratch_git -c core.ignoreCase=false update-index --index-info <"$task/undo"
  scratch_git write-tree --missing-ok
  scratch_git apply --cached --whitespace=nowarn "$task/patch"
  scratch_git write-tree --missing-ok
}

read_legacy_untracked() { [ ! -e "$task/untracked" ] || cat "$task/untracked"; }
