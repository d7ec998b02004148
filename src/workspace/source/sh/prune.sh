# shellcheck shell=sh disable=SC2154
# Removes the caches that nothing holds, and from the others, what no hold needs.

# The arguments are the holds that have ended.
prune_caches() {
  [ -d "$state/repos" ] || return 0
  cd "$state/repos" || exit
  # A command that was killed leaves these.
  find . -path './*/*' -prune -o -name '.scratch.*' -mtime +0 -prune -exec rm -rf {} +
  for cache in "$PWD"/*; do
    [ -d "$cache/holds" ] || continue
    for hold; do rm -f "$cache/holds/$hold"; done
    # A job's hold expires, since its controller may never come back.
    find "$cache/holds" '(' -name 'job-*' -mtime +30 -o -name 'new-*' -mtime +0 ')' -exec rm -f {} + || continue
    if [ -n "$(ls "$cache/holds")" ]; then
      trim_cache
    elif [ -n "$(find_unpushed_commit)" ]; then
      report kept "$cache"
    elif rmdir "$cache/holds" 2>/dev/null; then
      removed=$(mktemp -d "$PWD/.scratch.XXXXXX" 2>/dev/null) && mv "$cache" "$removed/" || removed=$cache
      rm -rf "$removed"
    fi
  done
}

find_unpushed_commit() {
  cache_git rev-list -n 1 --ignore-missing --branches refs/stash --not --remotes --glob=refs/holds --glob=refs/fetched --
}

# A transfer may be relying on what a cache had a moment ago, so only an idle one is trimmed. A cache of
# snapshots borrows from a checkout and has no refs, so it is never trimmed.
trim_cache() {
  [ ! -e "$cache/objects/info/alternates" ] && [ -z "$(find "$cache/holds" -type f -mmin -60)" ] || return 0
  cache_git for-each-ref --format='%(refname)' refs/holds | while IFS= read -r ref; do
    hold=${ref#refs/holds/}
    [ -e "$cache/holds/${hold%%/*}" ] || echo "delete $ref"
  done | cache_git update-ref --stdin
  command git --git-dir="$cache" -c core.hooksPath=/dev/null gc --auto --quiet </dev/null >/dev/null 2>&1 || :
}
