# shellcheck shell=sh disable=SC2059
# Stands in for `git lfs filter-process` and `git lfs smudge` where git-lfs cannot run: on a host without
# it, and in the agent's sandbox, where it may be unable to write any file. It lies in the cache's LFS
# storage, and never uses the network. It has to be a filter process, since the account's own settings
# may name one, and git would then ignore a simpler filter.
set -e
storage=${0%/*}
copy=/dev/null
if [ -w "$storage" ]; then
  if command -v git-lfs >/dev/null; then exec git-lfs "$@"; fi
  copy=$(mktemp "$storage/copy.XXXXXX")
  trap 'rm -f "$copy"' EXIT
fi

# Prints the path of the content that the pointer on stdin names, or nothing if it is no pointer.
find_content() {
  sed -n -e '1{/^version https:..git-lfs/!q;}' -e 's|^oid sha256:\(\(..\)\(..\)[0-9a-f]\{60\}\)$|objects/\2/\3/\1|p'
}

# Sets `length` to the size of git's next packet, which is 0 for a flush.
read_length() {
  length=$(dd bs=1 count=4 2>/dev/null)
  [ -n "$length" ] || exit 0
  length=$((0x$length > 4 ? 0x$length - 4 : 0))
}

copy_bytes() { dd bs="$length" count=1 iflag=fullblock 2>/dev/null; }

# Prints the packets from the current one up to a flush, and adds their size to `size`.
copy_packets() {
  while [ "$length" != 0 ]; do
    copy_bytes
    size=$((size + length))
    read_length
  done
}

read_lines() { read_length && size=0 && lines=$(copy_packets); }

write_lines() {
  for line; do printf '%04x%s\n' $((${#line} + 5)) "$line"; done
  printf 0000
}

# Replies with the $1 bytes on stdin.
write_content() {
  write_lines status=success
  left=$(($1))
  while [ "$left" -gt 0 ]; do
    length=$((left < 65516 ? left : 65516))
    printf %04x $((length + 4))
    copy_bytes
    left=$((left - length))
  done
  printf 00000000
}

write_file() { write_content "$(wc -c <"$1")" <"$1"; }

# Reads a file's content, and answers the command $1. A first packet that is small enough for a pointer is
# kept in `start`, as a format for printf.
convert() {
  read_length
  start='' size=0
  if [ "$length" -gt 0 ] && [ "$length" -lt 1024 ]; then
    start=$(copy_bytes | od -An -v -to1 | tr -d '\n' | sed -e 's/ *$//' -e 's/  */\\/g')
    size=$length
    read_length
  fi
  content=$(printf "$start" | find_content)
  if [ "$length" = 0 ] && [ "$1" = smudge ] && [ -f "$storage/$content" ]; then
    write_file "$storage/$content"
  elif [ "$length" = 0 ] && { [ "$1" = smudge ] || [ -n "$content" ] || [ "$size" = 0 ]; }; then
    printf "$start" | write_content "$size"
  elif [ "$1" = smudge ]; then
    [ "$copy" != /dev/null ] || exit 1
    { printf "$start" && copy_packets; } >"$copy"
    write_file "$copy"
  else
    clean
  fi
}

clean() {
  hasher='shasum -a 256'
  if command -v sha256sum >/dev/null; then hasher=sha256sum; fi
  found=$({ { printf "$start" && copy_packets && printf '%s ' "$size" >&3; } | tee "$copy" | $hasher; } 3>&1)
  size=${found%% *} found=${found#* }
  pointer=$(printf 'version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize %s' "${found%% *}" "$size")
  if [ "$copy" != /dev/null ]; then
    [ $(($(wc -c <"$copy"))) = "$size" ] || exit 1
    content=$storage/$(echo "$pointer" | find_content)
    mkdir -p "${content%/*}"
    mv -f "$copy" "$content"
  fi
  echo "$pointer" | write_content $((${#pointer} + 1))
}

case $1 in
  smudge)
    pointer=$(cat)
    content=$storage/$(echo "$pointer" | find_content)
    if [ -f "$content" ]; then cat "$content"; else echo "$pointer"; fi
    ;;
  filter-process)
    read_lines
    write_lines git-filter-server version=2
    read_lines
    write_lines capability=clean capability=smudge
    while read_lines; do
      case $lines in command=clean*) convert clean ;; *) convert smudge ;; esac
    done
    ;;
  *) echo 'git-lfs is not installed' >&2 && exit 1 ;;
esac
