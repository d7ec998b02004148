# shellcheck shell=sh disable=SC2154
# Carries a task's blobs from its host to this machine.

# Prints the piece number $2, of $1 bytes, of the pack that print_pack has made.
print_pack_piece() { dd if="$scratch/pack" bs="$1" skip="$2" count=1; }

print_scratch() { printf %s "$scratch"; }

# Imports the pack $1 of the scratch folder, and prints the size of each object on stdin.
receive_pack() {
  streaming_git index-pack --stdin <"$scratch/$1" >/dev/null
  rm "$scratch/$1"
  to_lines | scratch_git cat-file --batch-check='%(objectsize)'
}

# Puts the content of the blobs in the arguments into the repository's LFS store.
store_in_lfs() {
  for blob; do
    streaming_git cat-file blob "$blob" >"$scratch/content"
    git lfs clean <"$scratch/content" >/dev/null
  done
}
