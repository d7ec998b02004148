# shellcheck shell=sh disable=SC2154
# The part of the launch script that runs just before Codex starts. launch.rs sets cf_state.
#
# When its access token expires within five minutes, Codex refreshes the login, and a refresh token
# works only once. So when several start together, one goes first and the others wait until it has
# saved the new login. No token leaves this shell.

cf_login_is_due() {
  grep -qs '"refresh_token"' "$cf_login" || return
  cf_expiry=$(sed -n 's/.*"access_token": *"[^."]*\.\([^."]*\)\..*/\1==/p' "$cf_login" | tr '_-' '/+' |
    base64 -d | sed -n 's/.*"exp": *\([0-9]*\).*/\1/p')
  [ "${cf_expiry:-0}" -le $(($(date +%s) + 300)) ]
}

cf_await_login() {
  cf_login=${CODEX_HOME:-$HOME/.codex}/auth.json
  cf_version=$(cksum <"$cf_login") && cf_login_is_due && (umask 077 && mkdir -p "$cf_state/logins") || return
  # A claim covers one version of the login for an hour, so a failed refresh rarely delays a start.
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
