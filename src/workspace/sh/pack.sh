# shellcheck shell=sh disable=SC2154
# Receives a task's blobs on this machine.

print_scratch() { printf %s "$scratch"; }

# Imports the pack $1 of the scratch folder, and prints the size of each object on stdin.
receive_pack() {
  scratch_git index-pack --stdin <"$scratch/$1" >/dev/null
  rm "$scratch/$1"
  to_lines | scratch_git cat-file --batch-check='%(objectsize)'
}

# Puts the content of the blobs in the arguments into the repository's LFS store.
store_in_lfs() {
  for blob; do
    scratch_git cat-file blob "$blob" >"$scratch/content"
    git lfs clean <"$scratch/content" >/dev/null
  done
}
