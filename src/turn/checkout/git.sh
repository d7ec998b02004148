# shellcheck shell=sh disable=SC2154
# What is done with git on a host. The lines before these set large, to the text of large.awk, and
# place, to a task's folder:
#
#   base       HEAD when the task began
#   from       the tree that its changes are measured from, while they are measured live
#   start      the tree that its last turn started with, and untracked, that tree's untracked files
#   patch      its changes when its last turn ended, and undo, their files as they were in from
#   objects    what the snapshots hold beyond the repository's own objects
#   unwatched  what is too large to snapshot
#   worktree   the path of its worktree, if it has one
#   commit     the commit that `job commit` made, the one it was made on, and the patch's checksum
#
# The agent has written to this checkout, and we run outside its sandbox. So nothing here runs a hook
# or a file monitor, or looks into a nested repository, whose settings could name a program.

git() { command git --no-optional-locks -c core.fsmonitor=false -c core.hooksPath=/dev/null "$@"; }

# The same, with the snapshots' objects and an index of its own.
private() { GIT_OBJECT_DIRECTORY=$place/objects GIT_INDEX_FILE=$scratch git -c core.splitIndex=false "$@"; }

fail() {
  echo "$1" >&2
  exit "${2:-1}"
}

# Goes to the top of the checkout, and sets index, objects and head. Exits 3 outside a repository.
enter() {
  found=$(git rev-parse --show-toplevel --git-path index --git-path objects -q --verify HEAD)
  { read -r top && read -r index && read -r objects || exit 3; read -r head; } <<END
$found
END
  case $index in /*) ;; *) index=$PWD/$index ;; esac
  case $objects in /*) ;; *) objects=$PWD/$objects ;; esac
  prefix=${PWD#"$top"}
  cd "$top" || exit
  scratch=$place/index.$$
}

make_place() {
  [ -d "$place/objects/info" ] || (umask 077 && mkdir -p "$place/objects/info") || exit
  printf '%s\n' "$objects" >"$place/objects/info/alternates" || exit
}

is_clean() {
  status=$(git status --porcelain --ignore-submodules=dirty --untracked-files=normal) && [ -z "$status" ]
}

# Sets tree to the checkout as it is, less ignored files and what is too large. The user's index is
# only read.
snapshot() {
  if [ -n "$head" ] && [ ! -s "$place/untracked" ] && is_clean; then
    tree=$head
    return
  fi
  trap 'rm -f "$scratch" "$scratch.new"' EXIT
  [ ! -f "$index" ] || cp -p "$index" "$scratch" || exit
  git -c core.quotePath=false ls-files --others --directory --exclude-standard >"$scratch.new" || exit
  [ ! -s "$scratch.new" ] || exclude_unwatched git ls-files -z --others --exclude-standard |
    xargs -0 du -sk -- /dev/null 2>/dev/null | awk "$large" "$scratch.new" - >>"$place/unwatched"
  # A file that has come to be ignored has not been deleted.
  # shellcheck disable=SC2016
  {
    exclude_unwatched private ls-files -z --modified --others --exclude-standard
    [ ! -s "$place/untracked" ] || git check-ignore -z --stdin <"$place/untracked" 2>/dev/null
  } | xargs -0 sh -c 'for path; do [ -f "$path" ] && [ ! -r "$path" ] || printf "%s\0" "$path"; done' sh |
    private update-index -z --add --remove --replace --stdin || exit
  tree=$(private write-tree) || exit
  rm -f "$scratch.new"
}

# Runs a git command on all of the checkout that is watched.
exclude_unwatched() {
  set -- "$@" -- .
  [ ! -f "$place/unwatched" ] || while IFS= read -r unwatched; do
    set -- "$@" ":(exclude,literal)$unwatched"
  done <"$place/unwatched"
  "$@"
}

compare() { exclude_unwatched private diff-tree -r "$@" "$from" "$tree"; }

patch() { compare -M --patch --binary --full-index; }

# Sets from to tree less the saved patch, so that what others have done since is not the task's. If
# they have changed the same lines, the task's files go back whole: better to hold their edits than
# to lose its own.
rewind() {
  trap 'rm -f "$scratch"' EXIT
  from=$tree
  [ -s "$place/patch" ] || return 0
  private read-tree "$tree" || exit
  private apply --cached --reverse --whitespace=nowarn "$place/patch" 2>/dev/null ||
    private update-index --replace --index-info <"$place/undo" || exit
  from=$(private write-tree) || exit
}

# Prints the top of a new worktree and this folder within it, or nothing if $1 says that none is
# wanted here. $2 is its base.
op_worktree() {
  (enter) 2>/dev/null || [ "$1" = always ] || exit 0
  enter
  [ "$1" != in-subfolder ] || [ -n "$prefix" ] || exit 0
  commit=$(git rev-parse -q --verify --end-of-options "$2^{commit}") ||
    fail "the repository has no commit $2"
  make_place
  (umask 077 && mkdir -p "$worktrees") && path=$(cd -P "$worktrees" && pwd)/${place##*/} || exit
  printf '%s\n' "$path" >"$place/worktree" || exit
  # Two that are added at once can trip over each other's half-written records.
  for pause in 0.1 0.3 1 ''; do
    [ -e "$path/.git" ] || git worktree add -q --detach "$path" "$commit" && break
    [ -n "$pause" ] && sleep "$pause" || exit 1
  done
  # The commit may have a link where the checkout has a folder.
  [ "$(cd -P "$path$prefix" 2>/dev/null && pwd)" = "$path$prefix" ] ||
    fail "commit $2 has no folder ${prefix#/}"
  printf '%s\0' "$path" "$path$prefix"
}

# Takes the snapshot from before a turn. Prints the base commit and the worktree.
op_begin() {
  enter
  make_place
  [ -f "$place/base" ] || printf '%s\n' "$head" >"$place/base" || exit
  read -r base <"$place/base"
  worktree=
  [ ! -f "$place/worktree" ] || IFS= read -r worktree <"$place/worktree"
  printf '%s\0' "$base" "$worktree"
  snapshot
  echo "$tree" >"$place/start"
  [ "$tree" = "$head" ] || exclude_unwatched git ls-files -z --others --exclude-standard >>"$place/untracked"
  [ -s "$place/from" ] || { rewind && echo "$from" >"$place/from"; }
}

# Saves the patch. Prints whether this turn has changed anything, what is unwatched, and the task's
# changed files. $1 is `pause` before --verify, `verified` after it, and `end` where there is none.
op_changes() {
  enter
  read -r from <"$place/from" && read -r start <"$place/start" || exit 4
  snapshot
  [ "$1" != verified ] || { rewind && echo "$from" >"$place/from"; } || exit
  [ "$tree" = "$start" ] && echo same || echo changed
  [ ! -f "$place/unwatched" ] || cat "$place/unwatched"
  printf '\0'
  if [ "$from" = "$tree" ]; then
    : >"$place/patch"
  else
    compare --no-renames |
      sed 's/^:\([0-7]*\) [0-7]* \([0-9a-f]*\) [0-9a-f]* ./\1 \2/' >"$place/undo" &&
      patch >"$place/patch.$$" && mv "$place/patch.$$" "$place/patch" &&
      compare -M -z --raw --numstat || exit
  fi
  [ "$1" != pause ] && [ ! -f "$place/worktree" ] || return 0
  # Others work in a shared checkout too, so from now on only the patch is the task's.
  if [ -s "$place/patch" ]; then rm "$place/from"; else rm -rf "$place/from" "$place/objects"; fi
}

# Sets current to a file with the task's changes: as they are now if they are measured live.
current() {
  [ -d "$place" ] || fail "the host has no record of the task's changes" 4
  current=$place/patch
  [ -s "$place/from" ] || return 0
  read -r from <"$place/from"
  snapshot
  current=$place/patch.$$
  trap 'rm -f "$scratch" "$current"' EXIT
  patch >"$current" || exit
}

# Prints the size of the patch, its files, and the patch itself unless it is over $1 bytes.
op_diff() {
  enter
  current
  size=$(($(wc -c <"$current"))) || exit
  printf '%s\0' "$size"
  [ "$size" = 0 ] || git apply -z --numstat --whitespace=nowarn "$current" || exit
  printf '\0'
  [ "$size" -gt "$1" ] || cat "$current"
}

# Commits the task's changes and nothing else to the branch $1, with the message $2. If $3 is `switch`,
# the checkout is left on it. Prints the commit, or nothing if there are no changes.
op_commit() {
  git check-ref-format "refs/heads/$1" || fail "$1 cannot name a branch"
  enter
  current
  [ -s "$current" ] || return 0
  made='' parent=$head
  [ ! -f "$place/commit" ] || read -r made onto _ <"$place/commit"
  tip=$(git rev-parse -q --verify "refs/heads/$1")
  if [ -n "$tip" ] && [ "$(git symbolic-ref -q HEAD)" != "refs/heads/$1" ]; then
    if [ "$3" = switch ] || [ "$tip" != "$made" ]; then
      fail "the branch $1 exists already, and the task's checkout is not on it"
    fi
    parent=$tip
  fi
  # The patch holds the task's earlier commits too, so it goes on what they went on.
  [ -n "$made" ] && [ "$made" = "$parent" ] || onto=$parent
  trap 'rm -f "$scratch" "$place/patch.$$"' EXIT
  tree=$(
    export GIT_INDEX_FILE="$scratch"
    git read-tree "${onto:---empty}" && git apply --cached --3way --whitespace=nowarn "$current" >&2 &&
      git write-tree
  ) || fail "the task's changes rest on work that is not committed; commit that first"
  commit=$parent
  if [ "$tree" != "$(git rev-parse -q --verify "$parent^{tree}")" ]; then
    [ "$(git config --type=bool commit.gpgSign)" = true ] && sign=-S || sign=
    commit=$(git commit-tree ${sign:+"$sign"} ${parent:+-p "$parent"} -m "$2" "$tree") || exit
  fi
  git update-ref -m "codex-fleet job commit" "refs/heads/$1" "$commit" "$tip" || exit
  echo "$commit ${onto:---empty} $(cksum <"$current")" >"$place/commit"
  if [ "$3" = switch ]; then
    git symbolic-ref HEAD "refs/heads/$1" || exit
    git diff-tree -r -z --root --no-commit-id --name-only --no-renames ${head:+"$head"} "$commit" >"$scratch"
    [ ! -s "$scratch" ] ||
      git --literal-pathspecs reset -q --pathspec-from-file="$scratch" --pathspec-file-nul || exit
  fi
  echo "$commit"
}

# Removes the task's worktree and snapshots. Exits 5 if that would lose work, unless $1 is `force`.
op_remove() {
  if [ -f "$place/worktree" ] && IFS= read -r path <"$place/worktree" && cd "$path" 2>/dev/null; then
    if [ "$1" != force ]; then
      enter
      is_saved || fail "$path" 5
    fi
    # This fails if the repository is gone, and then only the folder is left.
    git worktree remove --force --force "$path" 2>/dev/null || rm -rf "$path" || exit
  fi
  rm -rf "$place"
}

# Lists the repositories within this one, submodules or not.
nested() {
  git ls-files --others --exclude-standard | grep -E '/"?$'
  git -c core.quotePath=false ls-files --stage | grep ^160000 | cut -f 2 | while IFS= read -r link; do
    [ ! -e "$link/.git" ] || echo "$link"
  done
}

is_saved() {
  base=$head
  [ ! -f "$place/base" ] || read -r base <"$place/base"
  [ "$head" = "$base" ] ||
    [ -n "$(git for-each-ref --count=1 --contains HEAD refs/heads refs/remotes refs/tags)" ] || return
  # Without from, the prompt was never sent.
  [ -s "$place/from" ] || return 0
  current
  # What we do not look into may hold anything.
  [ ! -s "$place/unwatched" ] && [ -z "$(nested)" ] || return
  is_clean && return
  [ -s "$current" ] || return 0
  [ -f "$place/commit" ] && read -r _ _ sum <"$place/commit" && [ "$sum" = "$(cksum <"$current")" ]
}
