# shellcheck shell=sh
# The caller prepends state.sh.

# Prints the id of the queue in the folder $5, and sets it to $2 if there is none. $1 says whether to
# create the folder. If the token $3 is given, also prints the ticket of the first host that came with
# it, which is $4 if this host is the first. Both are stored as symbolic links, whose creation is
# atomic even on NFS.
visit_queue() {
  enter "$1" "$5" || exit 0
  chmod go-rwx .
  case $5 in */local/*) hide_from_git ;; esac
  [ ! -L .fleet ] && mkdir -p .fleet && cd .fleet || exit 0
  hide_from_git
  ln -sn "=$2" id
  # The inode is part of the id, because a copy of the folder has the same link.
  # shellcheck disable=SC2012
  printf '%s%s\n' "$(readlink id)" "$(ls -di id | tr -d ' ')"
  [ -n "$3" ] || exit 0
  find . -name 'visit-*' -type l -mmin +30 -exec rm -f {} +
  ln -sn "=$4" "visit-$3"
  readlink "visit-$3"
} 2>/dev/null
