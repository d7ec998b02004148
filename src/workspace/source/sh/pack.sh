# shellcheck shell=sh disable=SC2154,SC2086
# Makes the pack for a host, on this machine.

# Packs the objects in the arguments, without those that the commits in `haves` reach, and prints the
# file's path. `--shallow` leaves out the files of each of those commits, and not only of our ancestors.
make_pack() {
  [ -d "$cache" ] || fail "this machine no longer has the snapshot"
  pack=$(mktemp "$state/repos/.scratch.XXXXXX")
  {
    for commit in $shallow; do echo "--shallow $commit"; done
    printf '%s\n' "$@"
    printf '%s\n' $haves | cache_git cat-file --batch-check='^%(objectname)' | sed '/ missing$/d'
  } | cache_git pack-objects -q --revs --thin --shallow --delta-base-offset --stdout >"$pack" || {
    rm -f "$pack"
    fail_to_write "$state"
  }
  printf %s "$pack"
}
