# shellcheck shell=sh
# Prints the last tool output of the turn $2, in the rollout file $1, that starts with the pattern $3.
# A direct tool's output is one string. A script's is a list of texts, and an uncaught error is one.

first=$(grep -nF -m 1 -e "$2" "$1" | cut -d : -f 1 | head -n 1)
[ -n "$first" ] || exit 0
tail -n "+$first" "$1" | grep -F '_call_output"' |
  grep -oE '("(output|text)":"(Error: )?|"text":"Script failed.*"text":"Script error:\\n)('"$3"')[^"\\]*' |
  tail -n 1 | sed 's/.*"text":"//' | cut -c -2000
