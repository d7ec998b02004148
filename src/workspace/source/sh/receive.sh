# shellcheck shell=sh disable=SC2046,SC2086,SC2154
# A host's half of a transfer. Each list that it prints ends with an empty line.
#
#   it prints the commits that it has, and reads a pack
#   it prints the LFS content that it lacks, and unless that list is empty, reads a tar archive
#
# `commits` are those that are checked out. `refs` has pairs of an object and a name to give it.

receive() {
  list_haves
  echo
  receive_pack
  missing=
  [ -z "$has_lfs" ] || missing=$(list_missing_lfs $commits)
  printf '%s\n' $missing ''
  [ -z "$missing" ] || receive_lfs
  pin $commits $(printf '%s\n' "$refs" | cut -d ' ' -f 1)
  # These names are a convenience, and an old one may be in the way.
  [ -z "$refs" ] || printf '%s\n' "$refs" | awk '{ print "update", $2, $1 }' | cache_git update-ref --stdin 2>/dev/null || :
  [ -z "$start_ref" ] || set_ref "$start_ref" "${commits%% *}"
}

# The sender may not know our tips, so a sample of their history follows them.
list_haves() {
  # shellcheck disable=SC2012
  recent=$(ls -t "$cache/holds" | sed -e '/^task-/d' -e 's|^|refs/holds/|' | head -n 8)
  cache_git for-each-ref --count=100 --format='%(objectname)' $recent refs/borrowed refs/fetched
  cache_git rev-list --first-parent -n 1024 --glob=refs/holds --glob=refs/borrowed --glob=refs/fetched -- |
    awk 'NR > step { print; step = NR * 1.3 } END { if (NR) print }'
}

receive_pack() {
  name=$(cache_git index-pack --stdin --fix-thin "$scratch/new.pack") || fail_to_write "$state"
  if [ -n "$shallow" ]; then
    { printf '%s\n' $shallow && cat "$cache/shallow" 2>/dev/null; } | sort -u >"$scratch/shallow"
    mv -f "$scratch/shallow" "$cache/shallow"
  fi
  # git finds a pack by its index, so that is moved last.
  for kind in pack idx; do mv -f "$scratch/new.$kind" "$cache/objects/pack/pack-${name#*	}.$kind"; done
}

# The archive's last entry is `end`, which shows that none is cut short.
receive_lfs() {
  mkdir "$scratch/lfs"
  { (cd "$scratch/lfs" && tar -xf -) && rm "$scratch/lfs/end"; } || fail_to_write "$state" 'the LFS content did not arrive'
  for content in $missing; do
    [ -f "$scratch/lfs/$content" ] || continue
    rest=${content#??}
    folder=$cache/lfs/objects/${content%"$rest"}/${rest%"${rest#??}"}
    mkdir -p "$folder"
    mv -f "$scratch/lfs/$content" "$folder/"
  done
}
