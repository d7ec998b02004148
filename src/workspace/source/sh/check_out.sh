# shellcheck shell=sh disable=SC2034,SC2154
# Makes a task's worktree from the cache. `origin` is the repository's URL, if it has one.

# Gives the task $1 a worktree of the commit or snapshot $2, and reports its path. $3 is the folder in
# which the task works, and $4 is the folder that the user sent.
check_out() {
  task=$state/tasks/$1
  shift
  export GIT_ASKPASS=''
  commit=$(cache_git rev-parse -q --verify "$1^{commit}" 2>/dev/null) || fail "the host's cache no longer has the code"
  open_cache ''
  pin "$commit"
  configure_cache
  read_start "$commit"
  worktree=$(export GIT_DIR="$cache" && top=$cache && add_worktree "${head:-$commit}" --no-checkout)
  fill_checkout "$worktree" "$commit"
  report worktree "$worktree"
  # git records no empty folder.
  [ -e "$worktree$3" ] || [ -L "$worktree$3" ] || mkdir -p "$worktree$3"
  is_real_folder "$worktree$2" || fail "the code has no folder ${2#/}"
}

# `git lfs` is an alias for our stand-in only where git-lfs is not installed.
configure_cache() {
  printf %s "$lfs_stand_in" >"$scratch/stand-in.sh"
  cat >"$scratch/worktrees.config" <<'END'
[alias]
lfs = "!sh \"$(git config lfs.storage)/stand-in.sh\""
[filter "lfs"]
process = "sh \"$(git config lfs.storage)/stand-in.sh\" filter-process"
required = true
[submodule]
active = .
END
  if [ -n "$origin" ] && [ "$(cache_git config remote.origin.url)" != "$origin" ]; then
    retry_while_locked /dev/null cache_git config remote.origin.fetch '+refs/heads/*:refs/remotes/origin/*'
    retry_while_locked /dev/null cache_git config remote.origin.url "$origin"
  fi
  mv -f "$scratch/stand-in.sh" "$cache/lfs/"
  mv -f "$scratch/worktrees.config" "$cache/"
}

# Sets `head` and `staged` to the commits that HEAD and the index have in a checkout of $1.
read_start() {
  head=$1 staged=
  if [ "$(cache_git rev-list --no-walk --format='%ae %s' "$1" -- | tail -n 1)" = 'codex-fleet codex-fleet snapshot' ]; then
    staged=$1^
    head=$(optional cache_git rev-parse -q --verify "$1^^")
  fi
}

# Gives the empty checkout $1 the files, the index and the HEAD of $2, and then fills its submodules.
fill_checkout() (
  cd "$1" || exit
  read_start "$2"
  # An LFS file whose content the cache lacks stays a pointer, and no server is asked for it.
  git -c lfs.url="file://$cache" -c lfs.skipdownloaderrors=true -c submodule.recurse=false read-tree --reset -u "$2" >&2 ||
    fail_to_write "$PWD"
  links=
  if [ -f .gitmodules ] || [ -n "$staged" ]; then
    git ls-files -z --stage >"$scratch/list"
    links=$(to_lines <"$scratch/list" | sed -n 's/^160000 \([0-9a-f]*\) 0	/\1 /p')
  fi
  [ -z "$staged" ] || git read-tree --reset "$staged"
  if [ -f .gitattributes ] && grep -q filter=lfs .gitattributes; then
    # git runs the filter on each file that is as new as the index, which a read-only sandbox cannot do.
    sleep 1
    optional git update-index -q --refresh --force-write-index
  fi
  git_dir=$(git rev-parse --absolute-git-dir)
  if [ -z "$head" ]; then
    git symbolic-ref HEAD "refs/heads/task-${task##*/}"
    rm -f "$git_dir/logs/HEAD"
  elif [ -n "${is_nested-}" ]; then
    git update-ref --no-deref HEAD "$head"
    # This ref tells `job prune` that the starting commit is kept elsewhere.
    git update-ref refs/remotes/codex-fleet/start HEAD
  fi
  is_nested=yes
  [ -z "$links" ] || printf '%s\n' "$links" | while IFS= read -r link; do
    inner=${link%% *} path=${link#* }
    if ! is_real_folder "$1/$path" || ! cache_git cat-file -e "$inner" 2>/dev/null; then continue; fi
    pin "$inner"
    start_submodule "$git_dir/modules/$path" "$1/$path"
    fill_checkout "$1/$path" "$inner" </dev/null
  done
)

# Makes the repository $1, which borrows the cache's objects, for the folder $2.
start_submodule() {
  mkdir -p "${1%/*}"
  GIT_DEFAULT_HASH=$(cache_git rev-parse --show-object-format) git init -q --template= --separate-git-dir="$1" "$2"
  printf '%s\n' "$cache/objects" >"$1/objects/info/alternates"
  [ ! -s "$cache/shallow" ] || cp "$cache/shallow" "$1/shallow"
  git --git-dir="$1" config lfs.storage "$cache/lfs"
  git --git-dir="$1" config include.path "$cache/worktrees.config"
}
