# shellcheck shell=sh disable=SC2154
# Makes a task's worktree. `worktrees` is the folder that holds this workspace's worktrees.

list_refspecs() { optional git config -z --get-regexp '^remote\..*\.fetch$'; }

# Fetches from the remote $1, with the refspec $2 if there is one.
fetch_base() {
  retry_while_locked /dev/null git fetch -q --no-tags --no-recurse-submodules --no-write-fetch-head -- "$@"
}

resolve_commit() { optional git rev-parse -q --verify --end-of-options "$1^{commit}"; }

# Makes a worktree of the commit $1, with git's option $2, and prints its path. The path is recorded
# first, so that `job prune` finds whatever a failure leaves.
add_worktree() {
  make_task_folder
  (umask 077 && mkdir -p "$worktrees")
  path=$(cd -P "$worktrees" && pwd)
  path=$path/${task##*/}
  printf '%s\n' "$path" "$top" >"$task/worktree"
  # Of two concurrent `git worktree add`, one can fail on the other's half-written entry.
  [ -e "$path/.git" ] || retry_while_locked /dev/null git worktree add -q --detach ${2:+"$2"} "$path" "$1" || return
  printf %s "$path"
}

# Succeeds if $1 is a folder whose path has no link. A commit may have a link where the checkout has a
# folder.
is_real_folder() { [ "$(cd -P "$1" 2>/dev/null && pwd)" = "$1" ]; }

# These two follow add_worktree before its reply has come, so they read its path from the task.
fill_worktree() {
  IFS= read -r path <"$task/worktree"
  [ ! -e "$path/.git" ] || fill_submodules "$top" "$path"
}

check_folder() {
  IFS= read -r path <"$task/worktree"
  if is_real_folder "$path$1"; then printf yes; fi
}

# Fills the submodules of the worktree $2, from those of the checkout $1 where possible, so that no
# network is needed. The user may have no access to a submodule that the checkout has not filled, so a
# failure only leaves that one empty. The repository's settings are not changed.
fill_submodules() (
  [ -f "$2/.gitmodules" ] || return 0
  cd "$2" || exit
  entries=$(optional git config --file .gitmodules --get-regexp '^submodule\..*\.path$')
  printf '%s\n' "$entries" | while IFS= read -r entry; do
    path=${entry#*.path }
    url_key=${entry%%.path *}.url
    case /$path/ in */../* | //*) continue ;; esac
    is_real_folder "$2/$path" || continue
    staged=$(git --literal-pathspecs ls-files --stage -- "$path")
    case $staged in 160000*) ;; *) continue ;; esac
    source=$(find_trusted_git_dir "$1/$path")
    if [ -n "$source" ]; then
      origin=$(optional git --git-dir="$source" config remote.origin.url)
      is_filled=yes
      update_submodule "$path" -c protocol.file.allow=always -c "$url_key=$source" 2>/dev/null || is_filled=
      if [ -e "$path/.git" ] && [ -n "$origin" ]; then git -C "$path" config remote.origin.url "$origin"; fi
      [ -n "$is_filled" ] || update_submodule "$path"
    else
      update_submodule "$path" || continue
    fi
    [ -e "$path/.git" ] || continue
    # This ref tells `job prune` that the starting commit is kept elsewhere.
    git -C "$path" update-ref refs/remotes/codex-fleet/start HEAD
    fill_submodules "$1/$path" "$2/$path"
  done
)

# The arguments after the submodule's path are git's options.
update_submodule() {
  submodule=$1
  shift
  git -c submodule.active=. "$@" submodule -q update --force -- ":(literal)$submodule" </dev/null >&2
}

# Lists the ignored files. The arguments are options and pathspecs for `git ls-files`.
list_ignored_files() { git ls-files -z --others --ignored --exclude-standard "$@"; }

list_included() {
  [ -f .worktreeinclude ] || return 0
  git ls-files -z --others --ignored --exclude-from=.worktreeinclude >"$scratch/list"
  optional git check-ignore -z --stdin <"$scratch/list"
}

# Copies the files on stdin into the worktree $1, and lists them in `copied`. It replaces nothing,
# follows no link, and takes nothing from Codex's own home, which holds its login.
copy_into_worktree() {
  codex_home=$(cd -P "${CODEX_HOME:-$HOME/.codex}" 2>/dev/null && pwd) || codex_home=/nonexistent
  # shellcheck disable=SC2016
  xargs -0 sh -c 'worktree=$1 codex_home=$2
    shift 2
    for path; do
      case $PWD/$path in "$codex_home"/*) continue ;; esac
      [ ! -e "$worktree/$path" ] && [ ! -L "$worktree/$path" ] || continue
      folder=$path
      while [ "$folder" != "${folder%/*}" ]; do
        folder=${folder%/*}
        [ ! -L "$worktree/$folder" ] && [ ! -f "$worktree/$folder" ] || continue 2
      done
      target=$worktree/$path
      { [ -d "${target%/*}" ] || mkdir -p "${target%/*}"; } && cp -pP "./$path" "$target" || exit 255
      printf "%s\0" "$path"
    done' sh "$1" "$codex_home" >"$scratch/list"
  to_lines <"$scratch/list" >>"$task/copied"
}

# Prints the paths on stdin that the worktree $1 does not have.
list_absent() {
  to_lines | while IFS= read -r path; do [ -e "$1/$path" ] || printf '%s\0' "$path"; done
}
