# shellcheck shell=sh disable=SC2154
# A function of the launch script, for a start of Codex. The lines before it set cf_state.
#
# A Codex that starts within five minutes of its access token's end trades the login's refresh token
# for a new one, and that token works only once. So of those that start together, one goes first, and
# the others wait until it has saved the new login. No token leaves this shell.

cf_login_is_due() {
  grep -qs '"refresh_token"' "$cf_login" || return
  cf_expiry=$(sed -n 's/.*"access_token": *"[^."]*\.\([^."]*\)\..*/\1==/p' "$cf_login" | tr '_-' '/+' |
    base64 -d | sed -n 's/.*"exp": *\([0-9]*\).*/\1/p')
  [ "${cf_expiry:-0}" -le $(($(date +%s) + 300)) ]
}

cf_await_login() {
  cf_login=${CODEX_HOME:-$HOME/.codex}/auth.json
  cf_version=$(cksum <"$cf_login") && cf_login_is_due && (umask 077 && mkdir -p "$cf_state/logins") || return
  # A claim is for one version of the login. It lasts an hour, so a refresh that fails is waited for rarely.
  find "$cf_state/logins" -type f -mmin +60 -exec rm -f {} +
  cf_claim=$cf_state/logins/${cf_version%% *}
  cf_start=$(date +%s)
  (set -C && echo "$cf_start $$ $(uname -n)" >"$cf_claim") && return
  while [ -e "$cf_claim" ] && [ "$(cksum <"$cf_login")" = "$cf_version" ]; do
    read -r cf_since cf_first cf_machine <"$cf_claim" || cf_since=$cf_start
    [ $(($(date +%s) - cf_since)) -lt 20 ] || return
    [ "$cf_machine" != "$(uname -n)" ] || kill -0 "$cf_first" || return
    sleep 0.1
  done
} </dev/null >/dev/null 2>&1
