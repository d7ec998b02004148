# shellcheck shell=sh disable=SC2154
# Makes a commit from the scratch folder's objects, and puts it on a branch.

# Prints these fields: whether $1 is a valid branch name, HEAD, the branch's commit, the current
# branch, the checkout that has the branch checked out, and any unfinished operation such as a merge.
describe_branch() {
  status=0
  git check-ref-format "refs/heads/$1" || status=$?
  case $status:$1 in
    1:* | *:HEAD | *:-*) printf 'invalid\0' && return ;;
    0:*) ;;
    *) exit "$status" ;;
  esac
  tip=$(optional git rev-parse -q --verify "refs/heads/$1")
  current=$(optional git symbolic-ref -q HEAD)
  user=
  [ -z "$tip" ] || user=$(git for-each-ref --format='%(worktreepath)' "refs/heads/$1")
  operation=
  unmerged=$(git ls-files --unmerged)
  [ -z "$unmerged" ] || operation='a conflict'
  for name in CHERRY_PICK_HEAD REVERT_HEAD; do
    picked=$(optional git rev-parse -q --verify $name)
    [ -z "$picked" ] || operation='a cherry-pick or revert'
  done
  [ ! -e "$git_dir/sequencer" ] || operation='a cherry-pick or revert'
  [ ! -e "$git_dir/BISECT_LOG" ] || operation='a bisection'
  [ ! -e "$git_dir/MERGE_HEAD" ] || operation='a merge'
  [ ! -e "$git_dir/rebase-merge" ] && [ ! -e "$git_dir/rebase-apply" ] || operation='a rebase'
  head=$(optional git rev-parse -q --verify HEAD)
  printf '%s\0' valid "$head" "$tip" "$current" "$user" "$operation"
}

# Prints the URL to which the checkout pushes, its branch, and the remote's branch that this tracks.
# For a worktree, $1 is the checkout that it was made from.
describe_origin() {
  branch=$(git -C "${1:-.}" symbolic-ref -q HEAD) || branch=
  branch=${branch#refs/heads/}
  tracked=$(optional git config "branch.$branch.merge")
  remote=$(git config "branch.$branch.pushRemote" || git config remote.pushDefault || echo origin)
  git config "remote.$remote.url" >/dev/null ||
    remote=$(git config "branch.$branch.remote" || git remote | head -n 1)
  url=$(git config "remote.$remote.pushurl" || optional git config "remote.$remote.url")
  printf '%s\0' "$url" "$branch" "${tracked#refs/heads/}"
}

# Commits the tree $1 with the message $2. The other arguments are its parents. `user_name` and
# `user_email` stand in for settings that are missing.
make_commit() {
  tree=$1
  printf '%s\n' "$2" >"$scratch/message"
  shift 2
  for parent; do
    set -- "$@" -p "$parent"
    shift
  done
  is_signed=$(optional git config --type=bool commit.gpgSign)
  [ "$is_signed" != true ] || set -- -S "$@"
  name=$(git config user.name) || name=${user_name-}
  email=$(git config user.email) || email=${user_email-}
  scratch_git ${name:+-c "user.name=$name"} ${email:+-c "user.email=$email"} \
    commit-tree "$@" -F "$scratch/message" "$tree"
}

# Prints `yes` if the commit $1 still exists, and is $2 or an ancestor of it.
check_ancestor() {
  found=$(optional git rev-parse -q --verify "$1^{commit}")
  [ -n "$found" ] || return 0
  beyond=$(git rev-list -n 1 "$1" "^$2" --)
  [ -n "$beyond" ] || printf yes
}

# Copies the commit $1 into the repository, which has the other arguments already.
copy_commit() {
  echo "$1" >"$scratch/list"
  shift
  for known; do echo "^$known"; done >>"$scratch/list"
  scratch_git pack-objects -q --revs --stdout <"$scratch/list" >"$scratch/pack"
  git unpack-objects -q <"$scratch/pack"
}

# Copies the commit $1 into the repository, and records it as the task's. $2 is the branch's previous
# commit, and the other arguments are the commits of others that $1 is based on.
publish_commit() {
  commit=$1 tip=$2
  shift 2
  copy_commit "$commit" ${tip:+"$tip"} "$@"
  [ ! -e "$task/commits" ] || cat "$task/commits" >"$scratch/commits"
  echo "$commit $*" >>"$scratch/commits"
  mv -f "$scratch/commits" "$task/commits"
}

# Without its pre-push hook, git-lfs lets a push send pointers and no content. It installs the hook
# whenever it runs, but our `git` hides the hooks folder from it. A hooks folder that the user has
# chosen may lie where the agent can write, so that one is left alone. No hook is replaced.
install_lfs_hooks() {
  command git config core.hooksPath || command git lfs update || :
} >/dev/null 2>&1

# Saves stdin as the list $1, for move_branch.
set_list() { cat >"$scratch/$1"; }

# Puts the entries in the list $1 into the user's index. git drops their flags, so those are set again.
edit_index() {
  [ -s "$scratch/$1" ] || return 0
  retry_while_locked "$scratch/$1" git -c core.ignoreCase=false update-index -z --index-info || return
  for flag in assume-unchanged skip-worktree; do
    [ ! -s "$scratch/$flag" ] || retry_while_locked "$scratch/$flag" git update-index -z --$flag --stdin || return
  done
}

# Updates the index, moves the branch $1 from $2 to $3, and checks the branch out if $4 is `switch`. A
# failure undoes the earlier steps. The index comes first, so that running the command again completes
# a run that was killed.
move_branch() {
  ref=refs/heads/$1
  is_moved=
  if edit_index new-entries && retry_while_locked /dev/null git update-ref -m 'codex-fleet job commit' "$ref" "$3" "$2"; then
    is_moved=yes
    if [ "$4" != switch ] || retry_while_locked /dev/null git symbolic-ref HEAD "$ref"; then return; fi
  fi
  undo_move "$@" || fail 'The branch or the index is half updated. Run the command again to complete it.'
  fail 'Nothing was changed.'
}

undo_move() {
  if [ -n "$is_moved" ]; then
    if [ -n "$2" ]; then git update-ref "$ref" "$2" "$3"; else git update-ref -d "$ref" "$3"; fi || return
  fi
  # The scratch index is list_index's copy of the user's. If they are equal, there is nothing to undo.
  cmp -s "$index" "$scratch/index" || edit_index old-entries
}

# Copies those of the blobs on stdin that the repository lacks into it.
publish_blobs() {
  to_lines >"$scratch/list"
  [ -s "$scratch/list" ] || return 0
  git cat-file --batch-check <"$scratch/list" >"$scratch/found"
  sed -n 's/ missing$//p' "$scratch/found" >"$scratch/list"
  [ -s "$scratch/list" ] || return 0
  scratch_git pack-objects -q --stdout <"$scratch/list" >"$scratch/pack"
  git unpack-objects -q <"$scratch/pack"
}
