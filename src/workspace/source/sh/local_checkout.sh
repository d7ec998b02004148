# shellcheck shell=sh disable=SC2030,SC2031,SC2154
# Records a checkout on this machine as commits in `$cache`, which borrows the checkout's objects.
# The checkout is only read. A snapshot is a commit of the working files. Its parent is a commit of
# the index, and the parent of that is HEAD.

# Takes the snapshot of the current checkout. $1 is the folder that the user named, and $2 is the limit
# on untracked files, in MiB.
record_checkout() {
  untracked_limit=$2
  if [ -n "$1" ] && git check-ignore -q -- ".$1/"; then fail "git ignores that folder"; fi
  format=$(git rev-parse --show-object-format)
  open_cache "$format"
  # In a long history, the search for the latest tag takes about as long as the snapshot.
  describe_origin >"$scratch/origin" &
  take_snapshot "$scratch/result"
  wait $!
  read -r snapshot <"$scratch/result"
  mv -f "$cache/holds/$hold" "$cache/holds/new-$snapshot"
  report snapshot "$snapshot"
  cat "$scratch/origin"
}

is_partial_clone() { git config --get-regexp '^remote\..*\.promisor$' >/dev/null; }

# Writes the snapshot's id to the file $1.
take_snapshot() (
  result=$1
  enter
  scratch=$(mktemp -d "$scratch/checkout.XXXXXX")
  ln -s "$cache/objects" "$scratch/objects"
  alternates=$cache/objects/info/alternates
  grep -qxF "$objects" "$alternates" 2>/dev/null || printf '%s\n' "$objects" >>"$alternates"
  describe_storage

  copy_index
  # An index with conflicts cannot be a tree. The files still have their markers.
  staged=$(scratch_git write-tree --missing-ok 2>/dev/null) || staged=$(tree_or_empty "${head:+$head^{tree\}}")
  update_tracked
  pick_status '??' >"$scratch/untracked"
  sed '\|/$|d' "$scratch/untracked" >"$scratch/files"
  if [ -s "$scratch/files" ]; then
    check_untracked_size
    to_fields <"$scratch/files" | scratch_git update-index -z --add --remove --replace --stdin
  fi
  list_nested >"$scratch/nested"
  to_lines <"$scratch/nested" | while IFS= read -r path; do
    [ -f "$path/.git" ] || [ -e "$path/.git/HEAD" ] || continue
    (cd "./$path" && take_snapshot "$scratch/inner") </dev/null
    read -r inner <"$scratch/inner"
    report nested "$inner"
    scratch_git update-index --add --replace --cacheinfo "160000,$inner,${path%/}"
  done
  files=$(scratch_git write-tree --missing-ok)

  # With a fixed author and date, the same state always gives the same commit.
  date=1000000000
  [ -z "$head" ] || date=$(git rev-list --no-walk --timestamp "$head" --)
  date="@${date%% *} +0000"
  export GIT_AUTHOR_NAME=codex-fleet GIT_AUTHOR_EMAIL=codex-fleet GIT_AUTHOR_DATE="$date"
  export GIT_COMMITTER_NAME=codex-fleet GIT_COMMITTER_EMAIL=codex-fleet GIT_COMMITTER_DATE="$date"
  staged=$(scratch_git commit-tree --no-gpg-sign -m 'codex-fleet index' ${head:+-p "$head"} "$staged")
  scratch_git commit-tree --no-gpg-sign -m 'codex-fleet snapshot' -p "$staged" "$files" >"$result"
)

check_untracked_size() {
  largest=$(print_sizes "$scratch/files" | awk -v limit="$untracked_limit" '
    { total += $1; if ($1 + 0 > most) { most = $1 + 0; name = $0 } }
    END { if (total > limit * 1048576) { sub(/^[0-9]* \.\//, "", name); sub(/\/\/$/, "", name); print name } }')
  [ -z "$largest" ] || fail "its untracked files are over $untracked_limit MiB; the largest is $top/$largest"
}

# Reports where the history ends, and where the content of LFS files is.
describe_storage() {
  if [ -n "$head" ] && is_partial_clone; then
    # Its old files are not here, so the history that is sent begins at the last pushed commit.
    edge=$(git rev-list --boundary HEAD --not --remotes -- | sed -n 's/^-//p')
    [ -n "$edge" ] || edge=$head
    for commit in $edge; do report shallow "$commit"; done
    # shellcheck disable=SC2086
    git rev-list --objects --missing=print --no-walk $edge -- | sed -n 's/^?//p' | git pack-objects -q --window=0 --stdout >/dev/null
  elif [ -s "$common_dir/shallow" ]; then
    while read -r commit; do report shallow "$commit"; done <"$common_dir/shallow"
  fi
  storage=$(optional git config lfs.storage)
  case $storage in /*) ;; *) storage=$common_dir/${storage:-lfs} ;; esac
  [ ! -d "$storage/objects" ] || report lfs "$storage/objects"
}

# Reports the branch, the remote, and the commits by which a host recognizes its own clone.
describe_origin() {
  branch=$(optional git symbolic-ref -q HEAD)
  branch=${branch#refs/heads/}
  tracked=$(optional git config "branch.$branch.remote")
  [ "$tracked" != . ] || tracked=
  upstream=
  [ -z "$tracked" ] || upstream=$(optional git config "branch.$branch.merge")
  upstream=${upstream#refs/heads/}
  report branch "${upstream:-$branch}"
  remote=$(git config "branch.$branch.pushRemote" || git config remote.pushDefault || echo "$tracked")
  [ -n "$remote" ] || remote=$(git remote | awk 'NR == 1 || $0 == "origin" { name = $0 } END { print name }')
  url=$(git config "remote.$remote.pushurl" || optional git config "remote.$remote.url")
  case $url in .*) url=$(cd "$url" 2>/dev/null && pwd) || url= ;; esac
  report url "$url"

  git rev-list --first-parent -n 256 --ignore-missing HEAD -- | awk 'NR == 1 || NR == 16 { print } END { print }' |
    while read -r commit; do report landmark "$commit"; done
  if is_partial_clone; then return; fi
  report_latest_tag HEAD
  remotes=refs/remotes/${tracked:-$remote}
  default=$(git symbolic-ref -q "$remotes/HEAD" 2>/dev/null) || default=
  git for-each-ref --format='%(objectname) %(refname)' "${default:-$remotes/main}" "${default:-$remotes/master}" ${upstream:+"$remotes/$upstream"} |
    while read -r commit name; do report ref "$commit refs/remotes/origin/${name#"$remotes"/}"; done
}
