# shellcheck shell=sh
# The claim on one turn, on a host without runners. $1 is the state folder, from the home, and $2
# is the turn's id.

umask 077
state=$HOME/$1
claim=$state/claims/$2
runner=$state/runners/$2
mkdir -p "$state/claims" || exit

# Claims the turn for the fingerprint $1. Prints nothing if it did, `runner` if a runner has had the
# turn, and otherwise `claimed` and the lines of the other controller's claim.
take_claim() {
  if ! (set -C; true >"$claim") 2>/dev/null; then
    echo claimed
    cat "$claim"
  elif [ -e "$runner" ]; then
    rm "$claim"
    echo runner
  elif ! echo "$1" >>"$claim"; then
    rm "$claim"
    return 1
  fi
}

append_to_claim() {
  printf '%s\n' "$1" >>"$claim"
}
