# shellcheck shell=sh disable=SC2154
# Reaches a remote from this machine, through the private repository `$task/mirror`. Its commits and
# trees are fetched, and git fetches a file's content only when a merge needs it.

# We run in the background, where a question on the terminal would stop ssh for good.
export SSH_ASKPASS="${SSH_ASKPASS:-false}" SSH_ASKPASS_REQUIRE=force

make_mirror_folder() {
  make_task_folder
  printf %s "$task"
}

# Makes the repository for the URL $1, with the object format $2. What counts is the history at the
# place that a push reaches, so it also fetches from there. The remote has no refspec, or a push would
# point a ref at a commit that only the scratch folder has.
make_mirror() {
  git init -q --template= --object-format="$2" "$task/mirror"
  cd "$task/mirror" || exit
  git config remote.origin.url "$1"
  push_url=$(git remote get-url --push origin)
  [ "$push_url" = "$(git remote get-url origin)" ] || git config remote.origin.url "$push_url"
}

# Lists the remote's HEAD, and those of the named branches that it has.
list_branches() {
  for name in main master "$@"; do set -- "$@" "refs/heads/$name"; done
  git ls-remote --symref origin HEAD "$@"
}

# Fetches the named branches, and prints their commits.
fetch_branches() {
  for name; do echo "+refs/heads/$name:refs/remotes/origin/$name"; done >"$scratch/list"
  git fetch -q --no-tags --no-recurse-submodules --no-write-fetch-head --filter=blob:none --stdin origin <"$scratch/list"
  for name; do git rev-parse --verify "refs/remotes/origin/$name"; done
}

# Prints the commits on stdin that $1 contains. Looking one up would ask the remote for it.
find_ancestors() {
  to_lines >"$scratch/list"
  git rev-list "$1" -- >"$scratch/found"
  optional grep -Fxf "$scratch/list" "$scratch/found"
}

list_unmerged() {
  git rev-list --format='%(trailers:key=Codex-Fleet-Copy-Of,valueonly)' "$1" "^$2" --
}

# Stores the commit whose text is $1, and prints its id.
store_commit() { printf %s "$1" | scratch_git hash-object -t commit -w --stdin; }

# Sends the content of the LFS pointers in the arguments after $1. Only the commit $1, which is the
# remote's own, may name another LFS server.
upload_lfs() {
  settings=$(optional git rev-parse -q --verify "$1:.lfsconfig")
  [ -z "$settings" ] || scratch_git cat-file blob "$settings" >.lfsconfig
  shift
  for pointer; do scratch_git cat-file blob "$pointer"; done >"$scratch/found"
  sed -n 's/^oid sha256:\([0-9a-f]\{64\}\)$/\1/p' "$scratch/found" |
    xargs git -c core.hooksPath=/dev/null lfs push --object-id origin >/dev/null
}

# Moves the remote's branch $2 forward to the commit $1. The user's own pre-push hook does run.
push_branch() {
  GIT_OBJECT_DIRECTORY=$scratch/objects command git -c advice.pushUpdateRejected=false \
    push -q --no-follow-tags --recurse-submodules=no origin "$1:refs/heads/$2" >&2
}
