# shellcheck shell=sh disable=SC2034,SC2086
# The host's side of a transfer. `serve` runs the steps that come on stdin, and each step calls these
# functions. A path always starts with `./`, so that no tool takes it for an option.

export LC_ALL=C COPYFILE_DISABLE=1
# GNU tar would otherwise read and write 10 KiB at a time. No other tar reads this variable.
export TAR_OPTIONS=--blocking-factor=128
unset CDPATH GZIP
scratch='' separator=''
# The format ends each path with two slashes, which no path holds.
if stat -c %s / >/dev/null 2>&1; then format='-c%f %s %n//'; else format='-f%Xp %z %N//'; fi

fail() {
  echo "$1" >&2
  exit 1
}

has() { command -v "$1" >/dev/null 2>&1; }

end_record() { printf %s "$marker"; }

enter() { cd -P "$1" 2>/dev/null || fail "cannot enter the folder $1"; }

make_and_enter() { mkdir -p "$1" && enter "$1" || exit 1; }

# Enters $1 if it is a folder. Otherwise enters the folder that is to hold it, and prints its name
# there. A link to a file is followed, so that the file is replaced and the link stays.
enter_nearest() {
  path=$1
  while [ -L "$path" ] && [ -f "$path" ]; do
    enter "${path%/*}/"
    path=$(readlink "./${path##*/}")
    case $path in /*) ;; *) path=./$path ;; esac
  done
  if [ -d "$path" ]; then enter "$path"; else make_and_enter "${path%/*}/" && printf %s "${path##*/}"; fi
}

# Prints the mode, size and path of each argument that exists. The first may be -L.
describe() { stat "$format" "$@" 2>/dev/null || :; }

# Describes the other arguments and everything below them. $1 is -H, or empty.
describe_trees() {
  follow=$1
  shift
  find $follow "$@" -exec stat "$format" {} + || exit 1
}

# Prints the paths that the pattern $1 matches, or $1 itself if a file has that very name.
print_matches() {
  [ -e "$1" ] || [ -L "$1" ] || set -- $1
  for path; do
    if [ -e "$path" ] || [ -L "$path" ]; then printf '%s\0' "$path"; fi
  done
}

# Prints the paths below the matches of the pattern $1 whose names match $2.
print_deep_matches() {
  for path in $1; do
    [ ! -d "$path" ] || find -H "$path" -name "$2" -print0 || exit 1
  done
}

# Prints a line for each file that can be read. With no such tool, every file counts as changed.
print_hashes() {
  if has sha256sum; then
    sha256sum "$@"
  elif has shasum; then
    shasum -a 256 "$@"
  else
    openssl dgst -sha256 -r "$@"
  fi 2>/dev/null || :
}

# With the marker in a file, one `cat` can print many files as a record each.
make_separator() { separator=$(mktemp) && end_record >"$separator" || exit 1; }

require_writable() {
  for folder; do [ -w "$folder" ] || fail "cannot write in $PWD/${folder#./}"; done
}

remove_folder() { rm -rf "$1" 2>/dev/null || { chmod -R u+rwX "$1" && rm -rf "$1"; }; }

# Unpacks the rest of stdin, through the filter $1 if there is one. The archive has the files in
# `new`, then the steps that put them in place, and last an empty file which shows that it is whole.
receive() {
  has tar || fail 'the host has no tar'
  require_writable ./
  # Only a crash of the host leaves such a folder behind.
  for old in ./.codex-fleet-transfer.*; do
    [ ! -d "$old" ] || [ -z "$(find "$old" -prune -mtime +1)" ] || remove_folder "$old"
  done
  scratch=$(mktemp -d "$PWD/.codex-fleet-transfer.XXXXXX") || exit 1
  new=$scratch/new
  (cd "$scratch" && if [ -n "$1" ]; then "$1" -dc | tar -xpmof -; else tar -xpmof -; fi) || exit 1
  [ -e "$scratch/whole" ] || fail 'the archive was cut short'
  trap '' HUP PIPE TERM
  # shellcheck disable=SC1091
  . "$scratch/steps"
}

clean_up() {
  trap '' HUP PIPE TERM
  [ -z "$scratch" ] || remove_folder "$scratch"
  [ -z "$separator" ] || rm -f "$separator"
}

# A step is a line with its length, and then that much shell text. `head` may read past the text, so
# nothing follows a step until its output has come. An archive is the last thing on stdin.
serve() {
  trap clean_up EXIT
  trap 'exit 1' HUP PIPE TERM
  read -r marker || exit 1
  while IFS=' ' read -r length filter; do
    IFS=
    if [ "$length" = archive ]; then
      receive "$filter"
      exit
    fi
    eval "$(head -c "$length")"
  done
}
