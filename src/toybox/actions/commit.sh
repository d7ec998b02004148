# shellcheck shell=sh
# Commits, with the message $1, what has changed in the folders that the other arguments name. It
# leaves out ignored files and all else that is staged, and prints nothing if nothing has changed.

set -e
message=$1
shift
for folder; do
  shift
  changes=$(git status --porcelain --untracked-files=all -- "$folder")
  [ -z "$changes" ] || set -- "$@" "$folder"
done
[ $# -gt 0 ] || exit 0
# The timer may remove a claim of the last run while git reads the folder.
git add --all -- "$@" || git add --all -- "$@"
name=$(git config user.name) || name=codex-fleet
email=$(git config user.email) || email=codex-fleet@users.noreply.invalid
git -c core.hooksPath=/dev/null -c user.name="$name" -c user.email="$email" commit -m "$message" -- "$@"
