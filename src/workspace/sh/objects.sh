# shellcheck shell=sh disable=SC2154
# Reads and makes trees, blobs and patches in the scratch folder. Lists on stdin and stdout end each
# field with a NUL.

tree_or_empty() { if [ -n "$1" ]; then echo "$1"; else git hash-object -t tree /dev/null; fi; }

# Runs the git command with the paths in the file $1 as its last arguments.
with_paths() {
  paths=$1
  shift
  [ ! -s "$paths" ] || GIT_OBJECT_DIRECTORY=$scratch/objects GIT_INDEX_FILE=$scratch/index \
    xargs -0 git --no-optional-locks --literal-pathspecs -c core.fsmonitor=false "$@" -- <"$paths"
}

diff_trees() {
  old=$(tree_or_empty "$1")
  new=$(tree_or_empty "$2")
  scratch_git diff-tree -r -z --raw --no-abbrev --no-renames --ignore-submodules=none "$old" "$new"
}

# Lists the entries that the tree $1 has for the paths on stdin.
list_tree() {
  cat >"$scratch/paths"
  with_paths "$scratch/paths" ls-tree -z "$1"
}

# Makes the scratch index hold the tree $1, if given, with the entries on stdin.
fill_index() {
  rm -f "$scratch/index"
  [ -z "$1" ] || scratch_git read-tree "$1"
  scratch_git -c core.ignoreCase=false update-index -z --index-info
}

build_tree() {
  fill_index "$1"
  scratch_git write-tree --missing-ok
}

# Like build_tree, and then prints how that tree differs from $1.
build_and_compare() {
  build_tree "$1" >"$scratch/built.tree"
  read -r built <"$scratch/built.tree"
  printf '%s\0' "$built"
  diff_trees "$1" "$built"
}

# Prints `clean`, `conflict` or `binary` and the merged blob. The arguments are the base, our and
# their blobs, and then options for `git merge-file`.
merge_blobs() {
  for side in base ours theirs; do
    scratch_git cat-file blob "$1" >"$scratch/$side"
    shift
  done
  status=0
  complaint=$(git merge-file -L ours -L base -L theirs "$@" "$scratch/ours" "$scratch/base" "$scratch/theirs" 2>&1) || status=$?
  case $status:$complaint in
    0:*) printf 'clean\0' ;;
    *:*'merge binary'*) printf 'binary\0' && return ;;
    ?: | ??: | 1[01]?: | 12[0-7]:) printf 'conflict\0' ;;
    *) fail "$complaint" ;;
  esac
  scratch_git hash-object -w --no-filters "$scratch/ours"
}

# Copies the user's index, without the flags that make git overlook a changed file. In a sparse
# checkout git itself drops the flag of each file that is there.
copy_index() {
  [ ! -e "$scratch/index" ] || rm -f "$scratch/index"
  [ ! -e "$index" ] || cp -p "$index" "$scratch/index"
  scratch_git -c core.quotePath=true ls-files -v --stage >"$scratch/entries"
  optional grep '^[a-zS]' "$scratch/entries" >"$scratch/flags"
  [ -s "$scratch/flags" ] || return 0
  clear_flag '[a-z]' --no-assume-unchanged
  if grep -q '^[Ss]' "$scratch/flags"; then
    is_sparse=$(optional git config --type=bool core.sparseCheckout)
    [ "$is_sparse" = true ] || clear_flag '[Ss]' --no-skip-worktree
  fi
}

clear_flag() {
  sed -n "/^$1 [^ ]* [^ ]* 0/s/^[^	]*	//p" "$scratch/flags" >"$scratch/flagged"
  [ ! -s "$scratch/flagged" ] || scratch_git update-index "$2" --stdin <"$scratch/flagged"
}

# Lists the user's index entries for the paths on stdin, with their flags.
list_index() {
  cat >"$scratch/paths"
  rm -f "$scratch/index"
  [ ! -e "$index" ] || cp -p "$index" "$scratch/index"
  with_paths "$scratch/paths" ls-files -z -v --stage
}

# Prints the paths on stdin that are files, links or repositories, and are not behind a link. After
# an empty field come the entries that git would store for all of the paths.
list_working_files() {
  cat >"$scratch/paths"
  copy_index
  # shellcheck disable=SC2016
  xargs -0 sh -c 'for path; do
      folder=$path
      while [ "$folder" != "${folder%/*}" ]; do
        folder=${folder%/*}
        [ ! -L "$folder" ] || continue 2
      done
      if [ -L "$path" ] || [ -f "$path" ] || [ -e "$path/.git" ]; then printf "%s\0" "$path"; fi
    done' sh <"$scratch/paths" >"$scratch/present"
  scratch_git -c core.ignoreCase=false update-index -z --add --replace --stdin <"$scratch/present"
  cat "$scratch/present"
  printf '\0'
  with_paths "$scratch/paths" ls-files -z --stage
}

# Prints the filter attribute of each path on stdin. After an empty field come the defined filters.
list_filters() {
  git check-attr -z --stdin filter
  printf '\0'
  optional git config -z --name-only --get-regexp '^filter\..*\.(smudge|process)$'
}

# Stores the content that the blob $1 has when it is checked out at the path $2, and prints its id.
smudge() {
  scratch_git cat-file --filters --path="$2" "$1" >"$scratch/content"
  scratch_git hash-object -w --no-filters "$scratch/content"
}

is_lfs_pointer() {
  [ "$(wc -c <"$1")" -lt 1024 ] && head -n 1 "$1" | grep -q '^version https://git-lfs' && grep -q '^oid sha256:' "$1"
}

# Like smudge, for a file in LFS. It fails if git-lfs gives only the pointer.
smudge_lfs() {
  scratch_git cat-file blob "$1" >"$scratch/pointer"
  if ! is_lfs_pointer "$scratch/pointer"; then
    echo "$1"
    return
  fi
  GIT_LFS_SKIP_SMUDGE=0 git -c lfs.fetchinclude= -c lfs.fetchexclude= lfs smudge -- "$2" <"$scratch/pointer" >"$scratch/content"
  ! is_lfs_pointer "$scratch/content" || fail "git-lfs does not have the file's content"
  scratch_git hash-object -w --no-filters "$scratch/content"
}

# Writes a tree of the entries on stdin, as the side $1 of the next diff.
set_side() { build_tree '' >"$scratch/$1.tree"; }

diff_sides() {
  read -r old <"$scratch/before.tree"
  read -r new <"$scratch/after.tree"
  scratch_git diff-tree -r -M --ignore-submodules=none "$@" "$old" "$new"
}

# Prints the size of the file $1, and then the file unless it is over $2 bytes.
print_sized() {
  size=$(wc -c <"$1")
  printf '%s\0' $((size))
  [ $((size)) -gt "$2" ] || cat "$1"
}

print_patch() {
  diff_sides --patch --binary --full-index >"$scratch/patch"
  print_sized "$scratch/patch" "$1"
}

# Prints a pack of the objects on stdin, in the format of print_sized.
print_pack() {
  to_lines | scratch_git pack-objects -q --stdout >"$scratch/pack"
  print_sized "$scratch/pack" "$1"
}
