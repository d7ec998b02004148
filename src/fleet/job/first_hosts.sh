# shellcheck shell=sh
# Prints the stored list of a request's first hosts, if there is one. $1 is its path, from the home.
# If $2 is `store` and there is no list yet, the list on stdin is stored first.

list=$HOME/$1
umask 077
# A hard link appears whole and only once, on NFS too. A host that cannot store the list prints nothing.
if [ "$2" = store ] && mkdir -p "${list%/*}" && draft=$(mktemp "$list.XXXXXX"); then
  cat >"$draft" && ln "$draft" "$list"
  rm -f "$draft"
fi
[ ! -e "$list" ] || cat "$list"
