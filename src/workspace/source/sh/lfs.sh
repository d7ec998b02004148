# shellcheck shell=sh
# Stands in for `git lfs filter-process` and `git lfs smudge` on a host without git-lfs. It lies in the
# cache's LFS storage, and never uses the network. It has to be a filter process, since the account's
# own settings may name one, and git would then ignore a simpler filter.
set -e
storage=${0%/*}
# The storage is read-only in the agent's sandbox.
input=$(mktemp "$storage/input.XXXXXX" 2>/dev/null || mktemp)
trap 'rm -f "$input"' EXIT

size_of() { echo $(($(wc -c <"$1"))); }

content_path() { echo "$storage/objects/$(echo "$1" | sed 's|^\(..\)\(..\)|\1/\2/&|')"; }

# Sets `output` to the file that has the result of the command $1 for the file `input`.
convert() {
  output=$input oid=
  size=$(size_of "$input")
  if [ "$size" -lt 1024 ] && head -n 1 "$input" | grep -q '^version https://git-lfs'; then
    oid=$(sed -n 's/^oid sha256:\([0-9a-f]\{64\}\)$/\1/p' "$input")
  fi
  if [ "$1" = smudge ]; then
    if [ -n "$oid" ] && [ -f "$(content_path "$oid")" ]; then output=$(content_path "$oid"); fi
  elif [ -z "$oid" ] && [ "$size" != 0 ]; then
    oid=$(sha256sum <"$input" 2>/dev/null || shasum -a 256 <"$input")
    oid=${oid%% *}
    if [ "${input%/*}" = "$storage" ]; then
      content=$(content_path "$oid")
      mkdir -p "${content%/*}"
      mv -f "$input" "$content"
    fi
    printf 'version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize %s\n' "$oid" "$size" >"$input"
  fi
}

# Reads git's packets into `input`, up to a flush. A read from a pipe can give less than was asked for.
read_packets() {
  : >"$input"
  wanted=0 got=0
  while length=$(dd bs=1 count=4 2>/dev/null) && [ "$length" != 0000 ]; do
    [ -n "$length" ] || exit 0
    wanted=$((wanted + 0x$length - 4))
    while [ "$got" -lt "$wanted" ]; do
      dd bs=$((wanted - got)) count=1 2>/dev/null >>"$input"
      before=$got got=$(size_of "$input")
      [ "$got" -gt "$before" ] || exit 1
    done
  done
}

write_lines() {
  for line; do printf '%04x%s\n' $((${#line} + 5)) "$line"; done
  printf 0000
}

write_output() {
  left=$(size_of "$output")
  while [ "$left" -gt 0 ]; do
    length=$((left < 65516 ? left : 65516))
    printf %04x $((length + 4))
    dd bs=$length count=1 2>/dev/null
    left=$((left - length))
  done <"$output"
  printf 0000
}

case $1 in
  smudge) cat >"$input" && convert smudge && cat "$output" ;;
  filter-process)
    read_packets
    write_lines git-filter-server version=2
    read_packets
    write_lines capability=clean capability=smudge
    while read_packets; do
      read -r request <"$input"
      read_packets
      convert "${request#command=}"
      write_lines status=success
      write_output
      write_lines
    done
    ;;
  *) echo 'git-lfs is not installed' >&2 && exit 1 ;;
esac
