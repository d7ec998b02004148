# shellcheck shell=sh disable=SC2154
# Runs --setup or --verify. The line after these functions sets cf_mark, to a word that no command
# prints, and cf_prepend, to the host's path_prepend with a colon after each folder.

# Exports what the agent's commands see. Codex runs those in a login shell that has also read the rc
# file, and takes bash for a shell that it does not know.
#
# A profile can print, fail, change folder or leave a job in the background, so the command does not run
# inside that shell. `sed` quits at the mark, whoever else still holds the pipe.
take_login_environment() {
  case ${SHELL-} in
    */bash | */zsh | */sh) cf_shell=$SHELL ;;
    *) cf_shell=$(command -v bash) || cf_shell='sh' ;;
  esac
  # shellcheck disable=SC2016
  case $cf_shell in
    */bash) cf_rc='[ ! -r ~/.bashrc ] || . ~/.bashrc' ;;
    */zsh) cf_rc='[ ! -r "${ZDOTDIR:-$HOME}/.zshrc" ] || . "${ZDOTDIR:-$HOME}/.zshrc"' ;;
    *) cf_rc=: ;;
  esac
  cf_path=$PATH cf_folder=$PWD
  eval "$(
    {
      "$cf_shell" -lc "$cf_rc; exec /bin/sh -c 'export -p' >&3" 3>&1 </dev/null >/dev/null 2>&1
      echo "# $cf_mark"
    } | LC_ALL=C sed "/^# $cf_mark\$/q"
  )"
  # /etc/profile often replaces PATH, and what the inventory put on it must stay.
  PATH=$cf_prepend$PATH:$cf_path PWD=$cf_folder
}

# Runs $1, prints the end of its output on stderr, and exits with its status. The output goes through
# a file, since a server that it leaves running would hold a pipe open.
run_setup() {
  cf_log=$(mktemp) || exit
  # shellcheck disable=SC2094
  {
    rm -f "$cf_log"
    (take_login_environment && exec sh -c "$1") >&4 2>&4 4>&- 5<&-
    cf_status=$?
    tail -c 8192 <&5 >&2
  } 4>"$cf_log" 5<"$cf_log"
  exit "$cf_status"
}

# Runs $1, and prints the end of its output, the mark and its status. A sandbox may have nowhere to
# write, so here the status follows the output down a pipe.
run_verify() {
  {
    (take_login_environment && exec sh -c "$1") </dev/null 2>&1
    printf '\n%s %s\n' "$cf_mark" $?
  } | LC_ALL=C sed "/^$cf_mark /q" | tail -c 8192
}
