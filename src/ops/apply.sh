# shellcheck shell=sh
# Merges the patch on stdin into the working tree. It goes through a copy of the index that holds the
# user's uncommitted edits too, so that those are one side of the merge, and the real index stays as
# it is. git refuses a patch that leaves the checkout, enters .git or passes through a link.
#
# Exits 2 with the conflicted files on stdout, 3 outside a repository, and 1 if nothing was changed.

top=$(git rev-parse --show-toplevel) && cd "$top" || exit 3
scratch=$(mktemp -d) || exit 1
trap 'rm -rf "$scratch"' EXIT
index=$(git rev-parse --git-path index)
[ ! -f "$index" ] || cp -p "$index" "$scratch/index" || exit 1
export GIT_INDEX_FILE="$scratch/index"
git -c core.splitIndex=false add --update || exit 1
git -c core.splitIndex=false apply --3way --whitespace=nowarn && exit 0
conflicts=$(git -c core.quotePath=false diff --name-only --diff-filter=U)
[ -n "$conflicts" ] || exit 1
printf '%s\n' "$conflicts"
exit 2
