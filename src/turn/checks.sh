# shellcheck shell=sh disable=SC2154
# Runs --setup, --verify or --notify. The line after these functions sets cf_mark, to a word that no
# command prints, and cf_prepend, to the folders that go first on PATH, each followed by a colon.

# Runs the command $1 with the environment that the agent's commands get. Codex runs those in a login
# shell that has also read the rc file, and uses bash in place of a shell that it does not know.
#
# A profile can print, fail, change folder or leave a job in the background. So the login shell only
# reports its variables, and `sed` quits at the mark even if such a job still holds the pipe. The
# command then runs in `sh`, unless it names one of the login shell's functions, such as nvm.
# shellcheck disable=SC2016
exec_like_agent() {
  case ${SHELL-} in
    */bash | */zsh | */sh) cf_shell=$SHELL ;;
    *) cf_shell=$(command -v bash) || cf_shell='sh' ;;
  esac
  case $cf_shell in
    */bash) cf_rc='[ ! -r ~/.bashrc ] || . ~/.bashrc' ;;
    */zsh) cf_rc='[ ! -r "${ZDOTDIR:-$HOME}/.zshrc" ] || . "${ZDOTDIR:-$HOME}/.zshrc"' ;;
    *) cf_rc=: ;;
  esac
  cf_words=$(printf %s "$1" | LC_ALL=C tr -cs 'A-Za-z0-9_-' ' ')
  cf_report="for cf_word in $cf_words"'; do typeset -f -- "$cf_word" && echo cf_needs_shell=1 >&3; done
    exec /bin/sh -c "export -p" >&3'
  cf_path=$PATH cf_folder=$PWD cf_needs_shell=''
  eval "$(
    {
      "$cf_shell" -lc "$cf_rc; $cf_report" 3>&1 </dev/null >/dev/null 2>&1
      echo "# $cf_mark"
    } | LC_ALL=C sed "/^# $cf_mark\$/q"
  )"
  # /etc/profile often replaces PATH, and the folders that the inventory added must stay on it.
  PATH=$cf_prepend$PATH:$cf_path PWD=$cf_folder
  [ -n "$cf_needs_shell" ] || exec sh -c "$1"
  export cf_path="$PATH" cf_folder cf_command="$1"
  exec "$cf_shell" -lc "$cf_rc"'; exec >&3 2>&3 3>&-; PATH=$cf_path
    builtin cd "$cf_folder" && eval "$cf_command"' 3>&1 >/dev/null 2>&1
}

# Runs $1, prints the end of its output on stderr, and exits with its status. The output goes through
# a file, since a server that the command leaves running would hold a pipe open.
run_setup() {
  cf_log=$(mktemp) || exit
  # shellcheck disable=SC2094
  {
    rm -f "$cf_log"
    (exec_like_agent "$1") >&4 2>&4 4>&- 5<&-
    cf_status=$?
    tail -c 8192 <&5 >&2
  } 4>"$cf_log" 5<"$cf_log"
  exit "$cf_status"
}

# Runs $1, and prints the end of its output, the mark and its status. The sandbox may forbid all
# writes, so the status follows the output through a pipe.
run_verify() {
  {
    (exec_like_agent "$1") </dev/null 2>&1
    printf '\n%s %s\n' "$cf_mark" $?
  } | LC_ALL=C sed "/^$cf_mark /q" | tail -c 8192
}

# Runs $1 on stdin. It has no sandbox, so it runs in the home, and not among files that the agent wrote.
run_notify() {
  cd && exec_like_agent "$1" >/dev/null
}
