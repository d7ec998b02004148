# shellcheck shell=sh
# Runs the shell text $2 on a new terminal, whose keyboard is stdin and whose screen is stdout. $1 is a
# folder for this run, in which the file `tty` names the terminal. $3 and $4 are its rows and columns.

command -v script >/dev/null || {
  echo "the host lacks the program script, which util-linux has" >&2
  exit 127
}
folder=$1
mkdir -p "${folder%/*}" && mkdir -m 700 "$folder" && mkfifo "$folder/keys" || exit
trap 'rm -rf "$folder"' EXIT
printf '%s\n' "tty >\"\${0%/*}/tty\"; stty rows $3 cols $4" "$2" >"$folder/run"

# `script` runs its command in $SHELL, which need not be a Bourne shell.
# shellcheck disable=SC2016
CODEX_FLEET_RUN=$folder/run && export CODEX_FLEET_RUN && set -- 'exec sh "$CODEX_FLEET_RUN"'
case $(uname) in
  Linux) script -qefc "$1" /dev/null <"$folder/keys" & ;;
  *) script -q /dev/null sh -c "$1" <"$folder/keys" & ;;
esac
terminal=$!
trap 'kill "$terminal"' TERM

# The end of stdin means that the link is lost, and then the terminal must close.
exec 3<&0
{
  cat <&3 >"$folder/keys"
  kill "$terminal"
} >/dev/null 2>&1 &
wait "$terminal"
