# shellcheck shell=sh disable=SC2034,SC2154
# Reads and writes a task's folder, `$task`. It lies in `$state`, codex-fleet's folder on the host.
#
#   record.json   the task's changes, and the snapshot that later changes are measured from
#   kept/         the git objects that those changes name
#   snapshot.*/   a snapshot's objects and lists; also the scratch folder of a running command
#   worktree      the path of the task's worktree, and the checkout that it was made from
#   copied        the ignored files that were copied into the worktree
#   commits       each commit that `job commit` has made, and the commits that it rests on

# Lists of paths are stored as lines, in which \001 stands for a newline within a path.
to_lines() { tr '\n\0' '\001\n'; }
to_fields() { tr '\n\001' '\0\n'; }

# Runs a command again, for about three seconds, while it fails over a lock that another git holds.
# Its stdin is the file $1.
retry_while_locked() {
  input=$1
  shift
  for pause in 0.1 0.3 0.6 1 1 ''; do
    complaint=$("$@" <"$input" 2>&1 >/dev/null) && return
    case $pause:$complaint in
      :*) break ;;
      *.lock* | *'cannot lock'* | *'could not lock'* | *worktrees/*) sleep "$pause" ;;
      *) break ;;
    esac
  done
  printf '%s\n' "$complaint" >&2
  return 1
}

# Prints `checkout`, `none`, `refused` or `missing` for the folder $1, followed by the details.
locate() {
  if [ -z "$1" ] || ! cd -P "$1" 2>/dev/null; then
    if [ -d "$1" ]; then printf '%s\0' refused 'the folder cannot be entered' "$1"; else printf 'missing\0'; fi
    return
  fi
  status=0
  reason=$(
    exec 2>&1
    enter
    printf '%s\0' checkout "$top" "$prefix" "$git_dir" "$common_dir" "$index" "$objects" "$head" >&4
  ) || status=$?
  case $status in
    0) ;;
    3) printf '%s\0' none "$reason" ;;
    *) printf '%s\0' refused "$reason" "$(find_checkout)" ;;
  esac
} 4>&1

print_file() {
  [ ! -e "$task/$1" ] || cat "$task/$1"
  printf '\0'
}

# Release 0.1.0 wrote `commit`, and the files from `base` on.
read_task() {
  for name in record.json worktree commits commit base start from unwatched; do print_file $name; done
  if [ -s "$task/patch" ]; then printf patch; elif [ -e "$task/patch" ]; then printf empty; fi
}

# Neither git nor the shell always says why a write has failed. Fails with that reason if the disk of
# the folder $1 is full, and otherwise with the message $2.
fail_to_write() {
  free=$(df -Pk "$1" 2>/dev/null | awk 'NR == 2 { print $4 }')
  [ "${free:-1024}" -ge 1024 ] 2>/dev/null || fail "the disk of $1 is full"
  fail "${2-}"
}

make_task_folder() { [ -d "$task" ] || (umask 077 && mkdir -p "$task"); }

# Stores the objects on stdin in `kept`, and then replaces the record with $1.
save_record() {
  make_task_folder
  oids=$(to_lines)
  if [ -n "$oids" ]; then
    mkdir -p "$task/kept/pack"
    printf '%s\n' "$oids" | streaming_git -c pack.compression=1 pack-objects -q --window=0 "$task/kept/pack/pack" >/dev/null
  fi
  printf %s "$1" >"$task/record.$$" || { rm -f "$task/record.$$" && fail_to_write "$task"; }
  mv -f "$task/record.$$" "$task/record.json"
  # The record has replaced these files of release 0.1.0.
  [ ! -e "$task/base" ] || (cd "$task" && rm -f start from patch undo untracked unwatched)
}

# Makes the scratch folder. Its objects borrow from the repository, the task, and the snapshot $1.
make_scratch() {
  make_task_folder
  mkdir -p "$scratch/objects/info"
  borrowed=$objects
  for folder in "$task/kept" "$task/objects" ${1:+"$task/$1/objects"}; do
    [ ! -d "$folder" ] || borrowed="$borrowed
$folder"
  done
  printf '%s\n' "$borrowed" >"$scratch/objects/info/alternates" || fail_to_write "$task"
}

# Runs git with the scratch folder's objects and index, so that the repository's own are only read.
scratch_git() {
  GIT_OBJECT_DIRECTORY=$scratch/objects GIT_INDEX_FILE=$scratch/index git -c core.splitIndex=false \
    -c index.sparse=false -c core.untrackedCache=false -c core.ignoreStat=false -c core.safecrlf=false \
    -c index.skipHash=true "$@"
}

# Like scratch_git, for a command that reads each blob once. It holds no whole pack or large file in memory.
streaming_git() {
  scratch_git -c core.bigFileThreshold=16m -c core.packedGitWindowSize=8m -c core.packedGitLimit=32m "$@"
}

remove_at_exit() {
  disposable="$disposable$task/$1
"
}

# Removes the snapshots in `disposable` that no record names.
clean_up() {
  stop_heartbeat
  printf %s "$disposable" | while IFS= read -r folder; do
    record=${folder%/*}/record.json
    if [ ! -e "$record" ] || { grep -qF "${folder##*/}" "$record"; [ $? = 1 ]; }; then rm -rf "$folder"; fi
    rmdir "${folder%/*}" 2>/dev/null
  done
}

start='' disposable=''
export GIT_TERMINAL_PROMPT=0
unset CDPATH
trap clean_up EXIT
trap exit HUP PIPE TERM
