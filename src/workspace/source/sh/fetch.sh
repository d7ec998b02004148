# shellcheck shell=sh disable=SC2154
# Fetches a repository into the cache, with its submodules and LFS content. Nothing here may ask a
# question. git's progress goes to stderr, where Rust watches it to notice a fetch that hangs.

# Fetches $2 from the URL $1, and reports what it got and what it could not get. It moves the ref $3
# there if nothing is missing, or if $4 is not empty.
fetch_repository() {
  export GIT_DIR="$cache" GIT_ASKPASS='' SSH_ASKPASS_REQUIRE=never GCM_INTERACTIVE=never GIT_LFS_FORCE_PROGRESS=1
  [ -n "${GIT_SSH-}" ] || export GIT_SSH_COMMAND="${GIT_SSH_COMMAND:-$(git config core.sshCommand || echo ssh)} -o BatchMode=yes"
  cd "$cache" || exit
  start=$(fetch_commit "$1" "$2")
  report commit "$start"
  complete_commit "$1" "$start"
  report_latest_tag "$start"
  if [ -s "$cache/shallow" ]; then
    while read -r commit; do report shallow "$commit"; done <"$cache/shallow"
  fi
  report lfs "$cache/lfs/objects"
  if [ -n "$4" ] || [ ! -e "$scratch/incomplete" ]; then set_ref "$3" "$start"; fi
}

report_missing() {
  report missing "$1"
  : >"$scratch/incomplete"
}

# A login from the user's URL is in the environment, so that no command line or message has it.
remote_git() {
  # shellcheck disable=SC2016
  [ -z "${login_server-}" ] || set -- -c "credential.$login_server.helper=" \
    -c "credential.$login_server.helper="'!printf "username=%s\npassword=%s\n" "$login_user" "$login_password"; :' "$@"
  git -c fetch.unpackLimit=1 "$@" </dev/null >&2
}

# Fetches the branch, tag or commit $2 from the URL $1, and prints its commit. $3 is an option for git.
fetch_commit() {
  incoming=refs/holds/$hold/incoming${scratch##*.}
  fetch() { remote_git fetch --progress --no-recurse-submodules --no-write-fetch-head --update-shallow "$@"; }
  # The exit status says little: a fetch also fails if another one is writing the same tag, and then the
  # commit has still come. It is repeated if it has met the half-written entry of another task's worktree.
  for pause in 0.1 0.5 2; do
    fetch ${3:+"$3"} -- "$1" "+$2:$incoming" 2>&1 | tee "$scratch/fetch.log" >&2
    grep -q '^fatal: bad object worktrees/' "$scratch/fetch.log" || break
    sleep "$pause"
  done
  if ! found=$(git rev-parse -q --verify "$incoming^{commit}"); then
    # A short id cannot be asked for, and some servers give only what a branch names.
    case $2 in *[!0-9a-f]*) return 1 ;; esac
    fetch --no-tags -- "$1" "+refs/heads/*:$incoming-branches/*" || return
    found=$(git rev-parse -q --verify "$2^{commit}") || fail "no branch has the commit $2"
  fi
  pin "$found" || return
  git update-ref -d "$incoming" && echo "$found"
}

# Fetches the LFS content and the submodules of the commit $2, which came from the URL $1.
complete_commit() (
  if [ -n "$(list_missing_lfs "$2")" ]; then
    server=$(git config --blob "$2:.lfsconfig" lfs.url 2>/dev/null) || server=
    # With GIT_DIR set, git-lfs takes our storage for that of a remote on this machine.
    (unset GIT_DIR && remote_git -c safe.bareRepository=all -c "remote.source.url=$1" ${server:+-c "lfs.url=$server"} lfs fetch source "$2") ||
      report_missing "the content of LFS files in ${within:-the repository}"
  fi
  git cat-file -e "$2:.gitmodules" 2>/dev/null || return 0
  # As in git, only a repository on this machine may name another one that is on this machine.
  case $(git ls-remote --get-url -- "$1") in /* | file://*) ;; *) export GIT_PROTOCOL_FROM_USER=0 ;; esac
  entries=$(optional git config --blob "$2:.gitmodules" --get-regexp '^submodule\..*\.path$')
  outer=${within:+$within/}
  printf '%s\n' "$entries" | while IFS= read -r entry; do
    within=$outer${entry#*.path }
    key=${entry%%.path *}
    inner=$(git --literal-pathspecs ls-tree "$2" -- "${entry#*.path }" 2>/dev/null | awk '$1 == 160000 { print $3 }')
    if [ -z "$inner" ] || [ "$(git config --blob "$2:.gitmodules" "$key.update")" = none ]; then continue; fi
    url=$(resolve_url "$1" "$(git config --blob "$2:.gitmodules" "$key.url")")
    if unreachable=$(git rev-list -n 1 "$inner" --not --all -- 2>/dev/null) && [ -z "$unreachable" ]; then
      pin "$inner"
    elif ! (fetch_commit "$url" "$inner" --no-tags >/dev/null); then
      report_missing "the submodule $within"
      continue
    fi
    report nested "$inner"
    complete_commit "$url" "$inner"
  done
)

# Prints the URL $2, which may be relative to the URL $1.
resolve_url() {
  case $2 in ./* | ../*) ;; *) printf %s "$2" && return ;; esac
  parent=${1%/} rest=$2 separator=/
  while :; do
    case $rest in
      ./*) ;;
      ../*) case $parent in */*) parent=${parent%/*} ;; *) parent=${parent%:*} separator=: ;; esac ;;
      *) break ;;
    esac
    rest=${rest#*/}
  done
  printf %s "$parent$separator$rest"
}
