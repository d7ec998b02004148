# shellcheck shell=sh disable=SC2154
# The functions of the launch script. They run in the account's own environment, so every name
# starts with cf_. launch.rs appends the lines that set cf_marker and call them.

cf_origin=$PWD

# Prints the marker, by which the controller finds the report, and then key and value pairs.
cf_report() {
  printf '%s\0' "$cf_marker-stderr" >&2
  printf '%s\0' "$cf_marker" "$@" ''
}

cf_fail() {
  cf_report failure "$1" subject "$2" path "$PATH"
  exit 1
}

cf_has() { command -v "$1" >/dev/null 2>&1; }

# Like cf_has, but a script such as npm's launcher must also have its interpreter on PATH.
cf_can_run() {
  cf_program=$(command -v "$1") || return
  cf_interpreter=$(head -c 128 "$cf_program" | LC_ALL=C sed -n '1s|^#! */usr/bin/env  *\([A-Za-z0-9._]\{1,\}\).*|\1|p')
  cf_has "${cf_interpreter:-sh}"
} 2>/dev/null

# Starts the account's shell with the flags $1, and exports its values of the named variables. The
# values go through files and the shell is killed after 5 s, because an rc file may leave a job in
# the background or wait for input.
cf_inherit() {
  cf_flags=$1
  shift
  cf_dir=$(mktemp -d) || return
  for cf_name; do
    printf 'printenv %s >"%s/%s"\n' "$cf_name" "\$CODEX_FLEET_PROBE" "$cf_name"
  done >"$cf_dir/probe.sh"
  # shellcheck disable=SC2016
  set -- 'exec /bin/sh "$CODEX_FLEET_PROBE/probe.sh"' "$@"
  case ${SHELL-} in
    # csh is never interactive with -c, and takes -l only as its sole flag.
    *csh) echo "$1" | CODEX_FLEET_PROBE=$cf_dir "$SHELL" -i & ;;
    *) CODEX_FLEET_PROBE=$cf_dir "${SHELL:-sh}" "$cf_flags" "$1" & ;;
  esac
  shift
  cf_shell=$!
  (
    sleep 5 &
    trap 'kill $!; exit' TERM
    wait $! && kill -9 "$cf_shell"
  ) &
  wait "$cf_shell"
  kill $!
  for cf_name; do
    [ -s "$cf_dir/$cf_name" ] && export "$cf_name=$(cat "$cf_dir/$cf_name")"
  done
  rm -rf "$cf_dir"
} </dev/null >/dev/null 2>&1

# Copies the named variables from the interactive shell, and PATH too if Codex cannot run with ours.
# nvm loads only in an interactive shell, and .profile only in a login shell.
cf_environment() {
  for cf_try in -ilc -ic; do
    cf_wanted=
    for cf_name; do
      [ "$cf_try" = -ic ] && printenv "$cf_name" >/dev/null || cf_wanted="$cf_wanted $cf_name"
    done
    (cf_settings && cf_can_run "$cf_codex") || cf_wanted="$cf_wanted PATH"
    [ -n "$cf_wanted" ] || return
    cf_before=$PATH
    # shellcheck disable=SC2086
    cf_inherit "$cf_try" $cf_wanted
    [ "$PATH" = "$cf_before" ] || PATH=$PATH:$cf_before
  done
}

# Sets PATH to $2, which cf_environment has found earlier, unless the login shell no longer gives the
# PATH $1 or Codex is no longer there.
cf_recall_path() {
  [ "$PATH" = "$1" ] && (PATH=$2 && cf_settings && cf_prefer_codex "$3" && cf_has "$cf_codex") && PATH=$2
}

# Puts the folder $1 first on PATH if `install --codex` has put a Codex there. Links are resolved, so
# that a turn keeps its version through an upgrade.
cf_prefer_codex() { [ ! -x "$1/codex" ] || PATH=$(cd -P "$1" && pwd):$PATH; }

# Enters the folder $2, or fails with the reason $1.
cf_enter() {
  case $2 in
    /*) cd -P "$2" ;;
    *) cd -P "./$2" ;;
  esac 2>/dev/null || cf_fail "$1" "$2"
}

# Enters the folder $1, unless links lead it out of the workspace or into a folder there that
# `is_private` in ops/folders.rs would refuse.
cf_enter_within() {
  cf_enter within "$1"
  case $PWD/ in "${cf_workspace%/}"/*) ;; *) cf_fail within "$1" ;; esac
  cf_path_within=$(printf %s/ "${PWD#"${cf_workspace%/}"}" | LC_ALL=C tr '[:upper:]' '[:lower:]')
  case $cf_path_within in */.* | */secrets/* | */credentials/*) cf_fail within "$1" ;; esac
}

# Sets cf_kind and cf_toybox for the choice $1. $2 is the installed toybox, and $3 the codex-fleet
# to fall back on.
cf_choose() {
  cf_kind=$1
  if [ "$1" = none ] || [ -n "$cf_toybox" ]; then
    return
  elif [ "$1" != codex-toys ] && [ -x "$2" ]; then
    cf_kind=builtin cf_toybox=$2
  elif [ "$1" = codex-toys ] || { [ "$1" = auto ] && cf_has codex-toys; }; then
    cf_kind=codex-toys cf_toybox=codex-toys
  elif [ "$1" = builtin ] || cf_has "$3"; then
    cf_kind=builtin cf_toybox=$3
  else
    cf_kind=none
  fi
}

# Sets cf_stamp to the inode, size and time of the built-in toybox.
cf_stamp_toybox() {
  [ "$cf_kind" = builtin ] || return
  # shellcheck disable=SC2012
  cf_stamp=$(LC_ALL=C ls -Llni "$cf_toybox" | { read -r cf_inode _ _ _ _ cf_rest && echo "$cf_inode $cf_rest"; })
} 2>/dev/null

cf_ready() {
  cf_report cwd "$PWD" path "$cf_path" kind "$cf_kind" toybox "$cf_toybox" pid $$ \
    login_path "$cf_login_path" stamp "$cf_stamp" \
    agent "${SSH_CONNECTION:+${SSH_AUTH_SOCK:+yes}}"
}

# Runs the toybox with the subcommand $2, or Codex if there is no toybox. If $1 is `builtin`, runs
# only the built-in toybox; with `builtin-or-stay`, the shell otherwise reads another launch script.
# The other arguments are for Codex.
cf_serve() {
  cf_has "$cf_codex" || cf_fail codex "$cf_codex"
  case $1:$cf_kind in
    builtin*:none | builtin*:codex-toys)
      cf_ready
      [ "$1" = builtin-or-stay ] && cd "$cf_origin" && return
      exit
      ;;
  esac
  cf_subcommand=$2
  shift 2
  if [ "$cf_kind" = none ]; then
    cf_ready
    cf_choose_sqlite_home
    cf_await_login
    # Codex reports a failed patch only in its log, which RUST_LOG could silence or flood. The
    # agent's commands still get the value.
    if [ -n "${CODEX_FLEET_TURN-}" ] && [ -n "${RUST_LOG+set}" ]; then
      set -- -c "shell_environment_policy.set.RUST_LOG='$RUST_LOG'" "$@"
      unset RUST_LOG
    fi
    exec "$cf_codex" "$@" app-server
  fi
  cf_has "$cf_toybox" || cf_fail toybox "$cf_toybox"
  for cf_argument; do
    set -- "$@" "--codex-arg=$cf_argument"
    shift
  done
  cf_ready
  # This shell may have read ahead on stdin, so a call that came with the script needs another way in.
  if [ -n "$cf_first_call" ]; then
    set -- --first-call /dev/fd/3 "$@"
    exec 3<<END
$cf_first_call
END
  fi
  # The built-in toybox starts Codex through this script again.
  [ "$cf_kind" != codex-toys ] || { cf_choose_sqlite_home; cf_await_login; }
  # The controller enforces the time limits, so codex-toys gets the longest that Node allows.
  exec "$cf_toybox" "$cf_subcommand" serve --cwd "$PWD" --timeout-ms 2147483647 \
    --codex-command "$cf_codex" "$@"
}

cf_ready_for_script() {
  export CODEX_FLEET_WORKSPACE="$cf_workspace"
  cf_ready
}

# Waits for a start line on stdin, if $1 is `true`. If the link is lost first, nothing starts.
cf_await_start() {
  cf_ready_for_script
  [ "$1" != true ] || read -r _ || exit
}

# Runs the arguments in a process group of their own, and exits with their status.
cf_in_own_group() {
  if cf_has setsid; then setsid "$@"; else set -m && "$@"; fi
  exit
}

# Runs the script $1, and kills its process group if a stop line comes on stdin. A lost link does not
# stop the script. $2 is for cf_await_start.
cf_run() {
  cf_await_start "$2"
  exec 3<&0 </dev/null
  # shellcheck disable=SC2016
  cf_in_own_group sh -c '({ read -r _ <&3 && trap "" TERM && kill -TERM -$$ && sleep 1 &&
    kill -KILL -$$; } >/dev/null 2>&1 &); exec sh -c "$1" 3<&-' sh "$1"
}

# Prints its process group and hostname, and then runs the script $1 on the rest of stdin.
cf_stream() {
  cf_await_start "$2"
  # shellcheck disable=SC2016
  cf_in_own_group sh -c 'echo "$$ $(uname -n 2>/dev/null)"; exec sh -c "$1"' sh "$1"
}

# Runs the arguments with a pipe as stdout if it is a terminal, and exits with their status.
# `srun --unbuffered` gives a terminal, on which git would start a pager and add colours.
cf_without_terminal() {
  if [ -t 1 ]; then
    exec 9>&1
    exit "$({ { ("$@") 8>&- 9>&-; echo $? >&8; } | cat >&9; } 8>&1)"
  fi
  "$@"
}

# Runs the script $1 on the rest of stdin.
cf_feed() {
  cf_ready_for_script
  exec sh -c "$1"
}
