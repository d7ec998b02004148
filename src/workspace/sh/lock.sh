# shellcheck shell=sh disable=SC2154
# A checkout's writer lock. Each writer makes an empty file, its claim, and holds the lock if it then
# finds no other live claim. A claim is named PREFIX.MACHINE.PID.START.TASK.HOLDER.

# Prints the start time of the process $1, or nothing if it has ended. The id alone could be reused.
process_start() {
  if [ -r /proc/self/stat ]; then
    sed 's/.*) //' "/proc/$1/stat" | awk '$1 != "Z" { print $20 }'
  else
    ps -o lstart= -p "$1" | tr -cd 0-9
  fi
} 2>/dev/null

# Sets claim, for the task $1 and the holder $2. Claims lie in the git folder if we can write there,
# so that every account and machine that shares the checkout sees them.
name_claim() {
  claims=$git_dir/codex-fleet-writer
  if [ ! -d "$git_dir" ] || [ ! -w "$git_dir" ]; then
    claims=$(printf %s "$top" | cksum)
    claims=$state/writers/${claims%% *}
  fi
  # Only the processes of one account, boot and container can be looked up by their ids.
  machine=$({ id -u; { cat /proc/sys/kernel/random/boot_id && readlink /proc/self/ns/pid; } || uname -n; } 2>/dev/null | cksum)
  machine=${machine%% *}
  claim=$claims.$machine.$$.$(process_start $$).$1.$2
}

# Opening the file first makes a network file system refresh its cached modification time.
modified_at() { : <"$1" && date -r "$1" +%s; }

# Makes our claim, prints each other claim with `live` or `dead`, and withdraws ours if one is live. A
# claim from another machine is dead once it has not been touched for $1 seconds. A claim whose holder
# is $2 is dead too: our own turn made it over a connection that was lost.
try_claim() {
  [ -d "${claims%/*}" ] || (umask 077 && mkdir -p "${claims%/*}")
  : >"$claim"
  is_taken=
  for other in "$claims".*; do
    [ "$other" != "$claim" ] || continue
    IFS=. read -r other_machine other_pid other_start other_owner <<END
${other#"$claims".}
END
    verdict=live
    if [ -n "$2" ] && [ "${other_owner#*.}" = "$2" ]; then
      verdict=dead
    elif [ "$other_machine" = "$machine" ]; then
      [ "$(process_start "$other_pid")" = "$other_start" ] || verdict=dead
    elif touched=$(modified_at "$other" 2>/dev/null); then
      [ $(($(modified_at "$claim") - touched)) -le "$1" ] || verdict=dead
    fi
    [ "$verdict" = dead ] || is_taken=yes
    printf '%s\0' "$verdict" "${other#"$claims".}"
  done
  [ -z "$is_taken" ] || rm -f "$claim"
}

remove_claim() { rm -f "$claims.$1"; }

release_claim() { rm -f "$claim"; }

# Touches our claim every $1 seconds for as long as this shell lives.
start_heartbeat() {
  (
    trap 'kill $!; exit' TERM
    while [ -n "$(process_start $$)" ]; do
      touch -c "$claim"
      sleep "$1" &
      wait $!
    done
  ) </dev/null >/dev/null 2>&1 &
  heartbeat=$!
}

stop_heartbeat() {
  [ -z "${heartbeat-}" ] || kill "$heartbeat" 2>/dev/null
  heartbeat=
}
