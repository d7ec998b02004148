# Prints the untracked files and folders that are too large to snapshot. The first file lists the
# outermost untracked folders; then come lines of `du -sk`, one for each untracked file.

BEGIN { limit = 128 * 1024 }

NR == FNR { outermost[$0] = 1; next }

/^[0-9]+\t/ {
  size = substr($0, 1, index($0, "\t") - 1) + 0
  path = substr($0, index($0, "\t") + 1)
  if (size > limit) {
    print path
    next
  }
  folder = ""
  depth = split(path, parts, "/")
  for (i = 1; i < depth && !(folder in outermost); i++) folder = folder parts[i] "/"
  if (folder in outermost && (sum[folder] += size) > limit && !(folder in said)) {
    said[folder] = 1
    print folder
  }
}
