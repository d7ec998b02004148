# shellcheck shell=sh disable=SC2154
# Gathers the facts of a snapshot in the scratch folder. `start` is the folder of the snapshot that
# it is compared with. `caches` holds the names of dependency and cache folders, one a line, and
# `has_cache_name` says whether a path has one of them.
#
#   stamp       its time is when the snapshot began
#   untracked   the untracked files that are not ignored; own and others split them by who made them
#   ignored     the ignored files, and the folders that are ignored whole
#   noted       the ignored paths whose moves are followed; inodes has the identity of each
#   status      what `git status` printed, sorted; warnings has its stderr
#   tips        the branches' commits, and reflog, HEAD's latest entry

# Runs find on $1 without the cache folders. The other arguments are its tests and actions.
find_uncached() {
  root=$1
  shift
  set -- ')' -prune -o "$@"
  while IFS= read -r name; do
    case $name in
      */*) set -- -o -path "*/$name" "$@" ;;
      *) set -- -o -name "$name" "$@" ;;
    esac
  done <<END
$caches
END
  find "./${root%/}" '(' -name .git "$@"
}

# Sets `newer` and `stamp` to find's test for a file written since the start. BusyBox lacks -cnewer.
choose_newer() {
  newer=-newer
  if find /dev/null -cnewer /dev/null >/dev/null 2>&1; then newer=-cnewer; fi
  stamp=$start/stamp
  [ -n "$start" ] || stamp=$task/base
  [ -e "$stamp" ] || fail "the snapshot from before the turn is gone"
}

# Prints the untracked folders that have over $1 entries. It stops counting there.
list_oversized_folders() {
  git ls-files -z --others --directory --no-empty-directory --exclude-standard >"$scratch/outermost"
  : >"$scratch/oversized"
  [ -s "$scratch/outermost" ] || return 0
  to_lines <"$scratch/outermost" | sed -n '\|/$|p' | head -n 100 | while IFS= read -r folder; do
    entries=$(find_uncached "$folder" -print 2>/dev/null | head -n $(($1 + 1)) | wc -l)
    [ $((entries)) -le "$1" ] || printf '%s\n' "$folder"
  done >"$scratch/oversized"
  to_fields <"$scratch/oversized"
}

scan_without_oversized() {
  while IFS= read -r folder; do set -- "$@" ":(exclude,literal)$folder"; done <"$scratch/oversized"
  scan "$@"
}

# Brings the scratch index up to date with the tracked files, and lists the other files except those
# that the pathspecs in the arguments exclude. Prints HEAD, and the tree if no untracked file could
# be added to it.
scan() {
  : >"$scratch/stamp"
  head=$(optional git rev-parse -q --verify HEAD)
  copy_index
  update_tracked "$@"
  pick_status '??' >"$scratch/untracked"
  pick_status '!!' >"$scratch/ignored"
  ignores_case=$(optional git config --type=bool core.ignoreCase)
  [ "$ignores_case" != true ] || add_case_changes "$@"
  printf '%s\0' "$head"
  [ -s "$scratch/untracked" ] || scratch_git write-tree --missing-ok
}

# This looks at every file, and is most of a snapshot's cost in a large checkout.
read_status() {
  scratch_git status --porcelain -z --no-renames --untracked-files=all --ignored=matching \
    --ignore-submodules=dirty -- . "$@" >"$scratch/list" 2>"$scratch/warnings" || fail "$(cat "$scratch/warnings")"
  : >"$scratch/status"
  [ -s "$scratch/list" ] || return 0
  to_lines <"$scratch/list" >"$scratch/status"
  sort -o "$scratch/status" "$scratch/status"
}

# Prints the paths whose two letters of status match the pattern $1.
pick_status() { [ ! -s "$scratch/status" ] || sed -n "s/^$1 //p" "$scratch/status"; }

# Brings the scratch index up to date with the tracked files, and leaves the status of the others.
update_tracked() {
  read_status "$@"
  [ -s "$scratch/status" ] || return 0
  # A file behind a folder that has become a link can only be removed by force. With U or D first,
  # the D is that of a conflict.
  pick_status '[^UD]D' >"$scratch/changed"
  update_changed --force-remove
  sed -n -e '/^[^UD]D /d' -e 's/^.[^ ?!] //p' "$scratch/status" >"$scratch/changed"
  update_changed --add --remove --replace
  # An entry that has gone or changed its kind can change how the files around it are listed.
  if grep -q '^.[^ M?!]' "$scratch/status"; then read_status "$@"; fi
}

# The arguments are options of `git update-index`.
update_changed() {
  [ -s "$scratch/changed" ] || return 0
  to_fields <"$scratch/changed" >"$scratch/list"
  scratch_git update-index -z "$@" --stdin <"$scratch/list"
}

# git only warns of a folder that it cannot read, and lists nothing in it.
list_unreadable() {
  [ -s "$scratch/warnings" ] || return 0
  sed -n -e '/: No such file or directory$/d' \
    -e "s/^warning: could not open directory '\(.*\)': .*/\1/p" "$scratch/warnings" | to_fields
}

# With core.ignoreCase, git does not list a file whose name differs from a tracked one only in case.
add_case_changes() {
  scratch_git -c core.ignoreCase=false ls-files -z --others --exclude-standard -- . "$@" >"$scratch/list"
  to_lines <"$scratch/list" | sort | comm -23 - "$scratch/untracked" >"$scratch/recased"
  while IFS= read -r path; do
    scratch_git ls-files -z -- ":(icase,literal)$path" >"$scratch/list"
    tracked=$(to_lines <"$scratch/list" | head -n 1)
    [ -n "$tracked" ] || continue
    printf '%s\n' "$path" >>"$scratch/untracked"
    # shellcheck disable=SC3013
    if [ "$tracked" -ef "$path" ]; then scratch_git update-index --force-remove -- "$tracked"; fi
  done <"$scratch/recased"
  sort -o "$scratch/untracked" "$scratch/untracked"
}

# Compares the ignored paths with those at the start. $1 is comm's option: -23 lists the new paths,
# and -13 those that are gone.
compare_ignored() {
  before=/dev/null
  [ -z "$start" ] || before=$start/ignored
  print_difference "$1" "$scratch/ignored" "$before"
}

# Prints what comm, with the option $1, finds in the lists $2 and $3.
print_difference() {
  [ -s "$2" ] || [ -s "$3" ] || [ ! -e "$3" ] || return 0
  comm "$@" >"$scratch/list"
  [ ! -s "$scratch/list" ] || to_fields <"$scratch/list"
}

# Lists the submodules, and the untracked folders that are repositories.
list_nested() {
  if grep -q '^. 160000 ' "$scratch/entries"; then list_submodules scratch_git; fi
  [ ! -s "$scratch/untracked" ] || sed -n '\|/$|p' "$scratch/untracked" | to_fields
}

# Lists the submodules. The arguments are the git command to run.
list_submodules() {
  "$@" ls-files -z --stage >"$scratch/list"
  to_lines <"$scratch/list" | sed -n 's|^160000 [^	]*	\(.*\)|\1/|p' | to_fields
}

# Prints the size and the name of each file in the list $1, or `?` for one that cannot be read.
print_sizes() {
  [ -s "$1" ] || return 0
  # shellcheck disable=SC2016
  sed 's|^|./|' "$1" | to_fields | xargs -0 sh -c '
    if stat -c %s . >/dev/null 2>&1; then flag=-c format="%s %n//"; else flag=-f format="%z %N//"; fi
    for path; do [ -L "$path" ] || [ -r "$path" ] || printf "? %s//\n" "$path"; done
    stat $flag "$format" "$@" 2>/dev/null ||
      for path; do stat $flag "$format" "$path" 2>/dev/null || printf "? %s//\n" "$path"; done' sh
}

# For the snapshot before a turn: prints the sizes of the task's own untracked files, which are on
# stdin. All other untracked files are recorded as others'.
size_own_at_start() {
  to_lines | sort >"$scratch/list"
  comm -12 "$scratch/untracked" "$scratch/list" >"$scratch/own"
  comm -23 "$scratch/untracked" "$scratch/list" >"$scratch/others"
  print_sizes "$scratch/own"
}

# Prints the sizes of at most $1 of the others' files. It takes one file from each top folder in
# rotation, so that one large folder cannot use up the limit.
size_others() {
  [ -s "$scratch/others" ] || return 0
  awk -F / '{ print ++count[$1], $0 }' "$scratch/others" | sort -n | head -n "$1" | cut -d ' ' -f 2- >"$scratch/list"
  print_sizes "$scratch/list"
}

# Prints `INODE-SIZE-MTIME PATH` for each path in the lines on stdin, unless it was modified after the
# file $1. A rename keeps all three; the inode alone can pass from a deleted file to a new one.
print_inodes() {
  if stat -c %s . >/dev/null 2>&1; then flag=-c format='%i-%s-%Y %n'; else flag=-f format='%i-%z-%m %N'; fi
  sed -e 's|/$||' -e 's|^|./|' | to_fields | {
    # shellcheck disable=SC2016
    xargs -0 sh -c 'stamp=$1 flag=$2 format=$3
      shift 3
      [ $# = 0 ] || find "$@" -prune ! -newer "$stamp" -exec stat "$flag" "$format" {} +' sh "$1" "$flag" "$format" 2>/dev/null || :
  }
}

# Records the identities of the ignored paths. Prints the user's ignored files that were copied into
# this worktree and that its commit does not ignore; their identities are recorded too.
record_inodes() {
  : >"$scratch/noted"
  [ ! -s "$task/copied" ] || sort -u "$task/copied" | comm -12 - "$scratch/untracked" >"$scratch/noted"
  [ ! -s "$scratch/noted" ] || to_fields <"$scratch/noted"
  [ ! -s "$scratch/ignored" ] || head -n 20000 "$scratch/ignored" >>"$scratch/noted"
  [ ! -s "$scratch/noted" ] || print_inodes "$scratch/stamp" <"$scratch/noted" | sort >"$scratch/inodes"
}

# Prints the recorded identities that their paths have lost since the start.
list_displaced() {
  [ -n "$start" ] && [ -s "$start/noted" ] || return 0
  print_inodes "$start/stamp" <"$start/noted" | sort | comm -13 - "$start/inodes"
}

# Prints the identities of the paths on stdin that have not been modified since the start.
identify_unmodified() { to_lines | print_inodes "$start/stamp"; }

record_history() {
  git for-each-ref --format='^%(objectname)' refs/heads >"$scratch/tips"
  print_reflog 1 >"$scratch/reflog"
}

# Waits until a file that is written counts as newer than the stamp. BusyBox's find and some file
# systems go by whole seconds.
wait_past_stamp() {
  for pause in 0.01 0.1 0.2 0.3 0.4 0.5 0.6; do
    touch "$scratch/probe"
    [ -z "$(find "$scratch/probe" -newer "$scratch/stamp")" ] || break
    sleep $pause
  done
}

print_reflog() {
  git -c log.showSignature=false log --ignore-missing -g -n "$1" --date=unix --format='%H %gd %gs' HEAD --
}

# After a turn: prints the sizes of the task's own files, which are all untracked files that were not
# others' at the start.
size_own_at_end() {
  if [ -n "$start" ]; then cp "$start/others" "$scratch/others"; else : >"$scratch/others"; fi
  comm -23 "$scratch/untracked" "$scratch/others" >"$scratch/own"
  print_sizes "$scratch/own"
}

# Lists the others' files that are no longer untracked: deleted, ignored, or added to the index.
list_vanished() { print_difference -13 "$scratch/untracked" "$scratch/others"; }

# Prints the sizes of the others' files that have been written or deleted since the start.
size_touched() {
  [ -s "$scratch/others" ] || return 0
  choose_newer
  # shellcheck disable=SC2016
  sed -e '\|/$|d' -e 's|^|./|' "$scratch/others" | to_fields | xargs -0 sh -c '
    test=$1 stamp=$2
    shift 2
    [ $# = 0 ] || find "$@" -prune "$test" "$stamp" -print0 2>/dev/null ||
      for path; do [ -e "$path" ] || [ -L "$path" ] || printf "%s\0" "$path"; done' sh "$newer" "$stamp" >"$scratch/list"
  to_lines <"$scratch/list" | cut -b 3- >"$scratch/touched"
  print_sizes "$scratch/touched"
}

# Adds the files on stdin to the scratch index, and prints its tree.
add_files() {
  scratch_git -c core.ignoreCase=false update-index -z --add --remove --replace --stdin
  scratch_git write-tree --missing-ok >"$scratch/added.tree"
  cat "$scratch/added.tree"
}

# Compares the tree $1 with the one that add_files has printed.
diff_with_added() {
  read -r added <"$scratch/added.tree"
  [ "$added" = "$1" ] || diff_trees "$1" "$added"
}

# Succeeds if the path $1 lies in a cache, known by its name or by a marker file such as CACHEDIR.TAG.
is_in_cache() {
  has_cache_name "$1" && return
  folder=${1%/}
  until [ -e "$folder/CACHEDIR.TAG" ] || [ -e "$folder/pyvenv.cfg" ] || [ -d "$folder/conda-meta" ]; do
    [ "$folder" != "${folder%/*}" ] || return
    folder=${folder%/*}
  done
}

# Prints each path on stdin that is, or contains, a file outside any cache. An unreadable folder is
# printed too, since it may contain anything.
list_holding_files() {
  to_lines | while IFS= read -r path; do
    is_in_cache "$path" && continue
    case $path in
      */) [ -d "$path" ] && [ -n "$(find_uncached "$path" ! -type d -print 2>&1 | head -n 1)" ] ;;
      *) [ -e "$path" ] || [ -L "$path" ] || [ "$path" != "$(printf %s "$path" | tr -d '\001')" ] ;;
    esac && printf '%s\n' "$path"
    :
  done | to_fields
}

# Prints the files that have been written since the start, at or below the paths on stdin and the
# paths that were already ignored then. It searches $1 folders, about $2 files in each, and $2 single
# files. find prints every file once and a written file twice, so that `head` limits the search and
# `uniq -d` picks the written files.
list_written() {
  choose_newer
  to_lines >"$scratch/candidates"
  [ -z "$start" ] || comm -12 "$scratch/ignored" "$start/ignored" >>"$scratch/candidates"
  [ -s "$scratch/candidates" ] || return 0
  sed -n '\|/$|p' "$scratch/candidates" >"$scratch/list"
  left=$1
  while [ "$left" -gt 0 ] && IFS= read -r path; do
    is_in_cache "$path" && continue
    left=$((left - 1))
    find_uncached "$path" ! -type d -print0 "$newer" "$stamp" -print0 2>/dev/null | to_lines | head -n "$2" | uniq -d | to_fields
  done <"$scratch/list"
  sed -e '\|/$|d' -e 's|^|./|' "$scratch/candidates" | head -n "$2" >"$scratch/list"
  # shellcheck disable=SC2016
  [ ! -s "$scratch/list" ] || to_fields <"$scratch/list" |
    xargs -0 sh -c 'test=$1 stamp=$2; shift 2; find "$@" -prune "$test" "$stamp" -print0 2>/dev/null; :' sh "$newer" "$stamp"
}

# Prints the uncommitted files of the nested repository $1. If $2 is `written`, it does so only if a
# file there has been written since the start. If $3 is `commits`, unpushed commits count too.
list_nested_work() {
  if [ "$2" = written ]; then
    choose_newer
    [ -n "$(find "./${1%/}" -name .git -prune -o "$newer" "$stamp" -print 2>&1 | head -n 1)" ] || return 0
  fi
  list_work_within "${1%/}" "$3"
}

# Prints the git folder of the submodule $1 if it lies inside the outer repository's git folder, where
# a sandboxed agent cannot write. We run git in no other nested repository, since its settings could
# name a program to run.
find_trusted_git_dir() {
  [ -f "$1/.git" ] || return 0
  found=$(git -C "$1" rev-parse --absolute-git-dir 2>/dev/null) || return 0
  case $found in "$common_dir"/modules/* | "$common_dir"/worktrees/*/modules/*) printf %s "$found" ;; esac
}

# Recurses into submodules. An untrusted repository counts as work unless its folder is empty.
list_work_within() (
  nested_git_dir=$(find_trusted_git_dir "$1")
  if [ -z "$nested_git_dir" ]; then
    [ ! -d "$1" ] || [ -z "$(ls -A "$1" 2>&1)" ] || printf '?? .\0'
    return
  fi
  nested_git() { git -C "$folder" --git-dir="$nested_git_dir" --work-tree=. "$@"; }
  folder=$1
  nested_git status --porcelain -z --no-renames --untracked-files=normal --ignored=matching --ignore-submodules=dirty
  if [ "$2" = commits ]; then
    unpushed=$(nested_git rev-list -n 1 --all --not --remotes --tags)
    [ -z "$unpushed" ] || printf '?? .\0'
  fi
  list_submodules nested_git >"$scratch/submodules"
  inner=$(to_lines <"$scratch/submodules")
  [ -z "$inner" ] || printf '%s\n' "$inner" | while IFS= read -r path; do list_work_within "$1/${path%/}" "$2"; done
)
