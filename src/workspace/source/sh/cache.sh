# shellcheck shell=sh disable=SC2154
# Opens `$cache`, a bare repository in `$state/repos`, for the hold named `$hold`.
#
#   holds/NAME          a file for each job, task or stored spec that needs the cache
#   refs/holds/NAME/    the objects that it needs
#   refs/fetched/       where each base of `--repo` was at its last complete fetch
#   refs/borrowed/      the tips that came from the host's own checkout
#   lfs/objects/        the content of LFS files
#
# A pack or an LFS file is moved into place whole, and a ref is written only after all that it needs.

unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE GIT_OBJECT_DIRECTORY GIT_COMMON_DIR

cache_git() { git --git-dir="$cache" "$@"; }

# Prints facts for Rust, each as a name and a value.
report() { printf '%s\0' "$@"; }

# $1 is the object format. The other arguments are those of is_same_repository.
open_cache() {
  [ -d "$state/repos" ] || (umask 077 && mkdir -p "$state/repos")
  scratch=$(mktemp -d "$state/repos/.scratch.XXXXXX") || fail_to_write "$state"
  trap 'rm -rf "$scratch"' EXIT
  # `job prune` removes the empty `holds` folder, and then the cache. It may have died in between.
  for pause in 0.1 0.5 2; do
    [ -d "$cache" ] || create_cache "$@"
    if touch "$cache/holds/$hold" 2>/dev/null; then return; fi
    sleep "$pause"
  done
  mkdir -p "$cache/holds"
  touch "$cache/holds/$hold"
}

create_cache() {
  new=$scratch/${cache##*/}
  format=$1
  shift
  if ! { is_same_repository "$@" && borrow_objects; } 2>/dev/null; then
    rm -rf "$new"
    GIT_DEFAULT_HASH=$format git init -q --bare --template= "$new"
  fi
  git --git-dir="$new" config lfs.storage "$cache/lfs"
  git --git-dir="$new" config include.path worktrees.config
  mkdir -p "$new/holds" "$new/lfs/objects"
  # The rename fails if another command has made the cache first.
  mv "$new" "$state/repos/" 2>/dev/null || [ -d "$cache" ] || fail_to_write "$state" "cannot make $cache"
}

# Succeeds if the current folder is in a complete clone that has a remote whose URL ends in $1, or
# that has one of the commits in the other arguments.
is_same_repository() {
  [ $# -gt 0 ] && [ "$(git rev-parse --is-shallow-repository)" = false ] || return
  ! git config --get-regexp '^remote\..*\.promisor$' >/dev/null || return
  ending=$1
  shift
  git config --get-regexp '^remote\..*\.url$' | sed -e 's|/*$||' -e 's|\.git$||' -e 's|$| |' | grep -qF -e "/$ending " -e ":$ending " ||
    [ -n "$(git rev-list --no-walk --ignore-missing "$@" --)" ]
}

# A local clone links the checkout's object files, so the cache does not depend on the checkout.
borrow_objects() {
  git clone -q --bare --no-tags --dissociate --template= --origin origin "$(git rev-parse --git-common-dir)" "$new" &&
    git --git-dir="$new" config --remove-section remote.origin &&
    {
      git --git-dir="$new" for-each-ref --format='delete %(refname)'
      git for-each-ref --count=20 --sort=-committerdate --format='update refs/borrowed/%(objectname) %(objectname)' refs/heads refs/remotes | sort -u
    } | git --git-dir="$new" update-ref --stdin
}

# Keeps these objects for as long as the hold lasts.
pin() {
  for object; do echo "update refs/holds/$hold/$object $object"; done | sort -u >"$scratch/pins"
  retry_while_locked "$scratch/pins" cache_git update-ref --stdin
}

set_ref() { retry_while_locked /dev/null cache_git update-ref "$1" "$2"; }

# Prints the ids of the LFS content that these commits name and that the cache lacks.
list_missing_lfs() {
  for commit; do
    cache_git grep -q filter=lfs "$commit" -- '*.gitattributes' || continue
    cache_git ls-tree -r -l "$commit" | awk '$4 > 120 && $4 < 400 { print $3 }' | cache_git cat-file --batch | tr -d '\0' |
      sed -n 's|^oid sha256:\(\([0-9a-f]\{2\}\)\([0-9a-f]\{2\}\)[0-9a-f]\{60\}\)$|\2/\3/\1|p'
  done | sort -u | while read -r content; do [ -f "$cache/lfs/objects/$content" ] || echo "${content##*/}"; done
}

# Reports the latest tag of the commit $1, from which builds take their version.
report_latest_tag() {
  tag=$(git describe --tags --abbrev=0 --candidates=1 "$1" 2>/dev/null) || return 0
  if object=$(git rev-parse -q --verify "refs/tags/$tag"); then report ref "$object refs/tags/$tag"; fi
}
