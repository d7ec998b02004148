# shellcheck shell=sh disable=SC2154
# Reaches a remote from this machine, through the private repository `$task/mirror`. Its commits and
# trees are fetched, and git fetches a file's content only when a merge needs it.

# We run in the background, where a question on the terminal would stop ssh for good.
export SSH_ASKPASS="${SSH_ASKPASS:-false}" SSH_ASKPASS_REQUIRE=force

make_mirror_folder() {
  make_task_folder
  printf %s "$task"
}

# Gives later steps the settings with which the checkout $1 reaches its remote and signs its commits.
# They go into the environment, since they may hold a token.
adopt_settings() {
  general=$(list_settings /)
  own=$(list_settings "$1")
  count=${GIT_CONFIG_COUNT:-0}
  separator=$(printf '\001')
  # A second copy of a setting such as http.extraHeader would be added to the first.
  while IFS= read -r setting; do
    case $setting in '' | .) continue ;; *"$separator"*) ;; *) setting=$setting${separator}true ;; esac
    value=$(printf %s "${setting#*"$separator"}" | tr '\001' '\n')
    export "GIT_CONFIG_KEY_$count=${setting%%"$separator"*}" "GIT_CONFIG_VALUE_$count=$value"
    count=$((count + 1))
  done <<END
${own#"${general%.}"}
END
  export GIT_CONFIG_COUNT="$count"
}

# The last line is a dot, so that a command substitution keeps the end of the line before it.
list_settings() {
  git -C "$1" config -z --get-regexp \
    '^((user|gpg|credential|http|url)\.|(commit\.gpgsign|core\.sshcommand|lfs\.(push)?url)$)' 2>/dev/null | to_lines
  echo .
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

print_signing() { optional git config --type=bool commit.gpgSign; }

# Prints a signed copy of the commit $1. The user is its committer, whom a server matches with the key.
sign_commit() {
  show() { scratch_git -c log.showSignature=false log -1 --date=raw --format="format:$2" "$1" --; }
  show "$1" %B >"$scratch/message"
  GIT_AUTHOR_NAME=$(show "$1" %an) GIT_AUTHOR_EMAIL=$(show "$1" %ae) GIT_AUTHOR_DATE=@$(show "$1" %ad)
  export GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_AUTHOR_DATE
  scratch_git commit-tree -S -p "$1^" -F "$scratch/message" "$1^{tree}"
}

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
