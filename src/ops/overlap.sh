# shellcheck shell=sh disable=SC2154
# Lists what is being changed in the workspace's checkout and in our worktrees. $1 is how many commits
# to look back. The caller sets `worktrees` and defines `git`, `enter` and `fail`.
#
# For each checkout it prints NUL-terminated fields: those of the printf below, then git's status, then
# the files of each unpushed commit. An empty field ends each of the two lists.
#
# Exits 3 if there is no checkout.

export LC_ALL=C TZ=UTC0
depth=$1
changed=$(mktemp) || exit 1
trap 'rm -f "$changed"' EXIT

# A file's inode and the instant of its last change are the same on every host that shares it.
if stat -c %i . >/dev/null 2>&1; then flag=-c stamp='%i %z %n'; else flag=-f stamp='%i %Fc %N'; fi

# Prints one checkout. $1 is `workspace` or `worktree`. Commits reachable from the other arguments do
# not count as unpushed.
describe() {
  kind=$1
  shift
  git status --porcelain -z --no-renames --untracked-files=all --ignore-submodules=dirty >"$changed" || return
  commits='' history=''
  if [ -n "$head" ]; then
    commits=$(git rev-list -n "$depth" --ignore-missing "$head" --not --remotes "$@" --) || return
    [ "$kind" = workspace ] || [ -n "$commits" ] || [ -s "$changed" ] || return 0
    history=$(git rev-list -n "$depth" "$head" -- | cut -b 1-16)
    # Finding the root commit walks the whole history, so a worktree reuses its repository's result.
    repository=$(cd -P "$objects" && pwd)
    if [ "$repository" != "$root_repository" ]; then
      root=$(git rev-list --first-parent --max-parents=0 "$head" --) || return
      root_repository=$repository
    fi
  fi
  printf '%s\0' "$kind" "$top" "$prefix" "$(stat $flag %i .git)" "${head:+$root}" \
    "$(git remote get-url origin 2>/dev/null | sed 's|^\([^/]*//\)[^/]*@|\1|')" \
    "$(git for-each-ref --count=1 --format=yes refs/remotes)" "$history" \
    "$(tr '\n\0' '?\n' <"$changed" | sed 's|^...|./|' | tr '\n' '\0' | xargs -0 stat $flag "$stamp" . 2>/dev/null)"
  cat "$changed"
  printf '\0'
  [ -z "$commits" ] ||
    echo "$commits" | git diff-tree --stdin --always -r -z --name-status --no-renames || return
  printf '\0'
}

status=3 root_repository='' start=''
if refusal=$( (enter) 2>&1); then
  enter
  describe workspace || exit 1
  status=0 start=$head
elif [ $? != 3 ]; then
  fail "$refusal"
fi
for folder in "$worktrees"/*; do
  # Skip a worktree that is pruned meanwhile, or whose repository is gone.
  # shellcheck disable=SC2015
  [ -e "$folder/.git" ] && cd -P "$folder" && (enter) || continue
  enter
  describe worktree main-worktree/HEAD ${start:+"$start"} || [ ! -e "$folder/.git" ] || exit 1
  status=0
done
[ "$status" = 0 ] || echo "$refusal" >&2
exit "$status"
