# shellcheck shell=sh disable=SC2154
# Adds, checks or removes the service that runs `toybox wake` after a reboot. The caller sets `program`
# and `state` to paths below the home, and calls one op_ function.

unit=$HOME/.config/systemd/user/codex-fleet.service
agent=$HOME/Library/LaunchAgents/codex-fleet.wake.plist
tag='# codex-fleet service'
# Each machine that shares the home has a file here once it has a service. It says `linger` if we
# turned that on. Without any, no crontab or service manager is asked.
marks=$HOME/$state/service
mark=$marks/$(uname -n)
export XDG_RUNTIME_DIR="${XDG_RUNTIME_DIR:-/run/user/$(id -u)}"

# A manager with another home would not read our unit.
has_systemd() { systemctl --user show-environment 2>/dev/null | grep -qxF "HOME=$HOME"; }

# Without lingering, a user's units start only when the user logs in.
lingers() { [ "$(loginctl show-user "$(id -u)" --property=Linger 2>/dev/null)" = Linger=yes ]; }

# Fails only if we can see every process, and none is cron.
cron_runs() {
  ps -A -o pid= -o comm= 2>/dev/null | awk '$1 == 1 { all = 1 } $2 ~ /cron/ { cron = 1 } END { exit all && !cron }'
}

has_cron_line() { crontab -l 2>/dev/null | grep -q "^@reboot .*$tag\$"; }

# One word of a crontab's command, in which % would end the line.
cron_word() { printf "'%s'" "$(printf %s "$1" | sed "s/'/'\\\\''/g; s/%/'\\\\%'/g")"; }

# Replaces our line in the crontab with $1. A crontab that cannot be read is left as it is.
set_cron_line() {
  if ! table=$(crontab -l 2>/dev/null); then
    why=$(LC_ALL=C crontab -l 2>&1)
    case $why in *"no crontab"* | *"No such file"*) ;; *) echo "$why" >&2 && return 1 ;; esac
  fi
  {
    [ -z "$table" ] || printf '%s\n' "$table" | sed "/$tag\$/d"
    [ -z "$1" ] || printf '%s\n' "$1"
  } | crontab -
}

add_agent() {
  mkdir -p "${agent%/*}" && cat >"$agent" <<END
<?xml version="1.0" encoding="UTF-8"?>
<plist version="1.0"><dict>
<key>Label</key><string>codex-fleet.wake</string>
<key>ProgramArguments</key>
<array><string>/bin/sh</string><string>-c</string><string>exec "\$HOME/$program" toybox wake</string></array>
<key>RunAtLoad</key><true/>
<key>AbandonProcessGroup</key><true/>
</dict></plist>
END
}

add_unit() {
  if ! lingers; then
    loginctl --no-ask-password enable-linger "$(id -u)" || return
    echo linger >"$mark"
  fi
  mkdir -p "${unit%/*}" && cat >"$unit" <<END && systemctl --user --quiet enable codex-fleet.service
[Unit]
Description=Timers of codex-fleet's deferred runs and schedules
[Service]
Type=oneshot
ExecStart="%h/$program" toybox wake
RemainAfterExit=yes
KillMode=process
[Install]
WantedBy=default.target
END
}

# Prints the kind of service that this machine has, and then `stopped` if nothing would run it.
op_check() {
  [ -d "$marks" ] || return 0
  if [ -f "$agent" ]; then
    echo launchd
  elif [ -f "$unit" ] && systemctl --user --quiet is-enabled codex-fleet.service 2>/dev/null && lingers; then
    echo systemd
  elif has_cron_line; then
    echo cron
    cron_runs || echo stopped
  fi
}

# Adds the best kind of service that the account can have, and then does as op_check.
op_add() {
  mkdir -p "$marks" && : >>"$mark" || return
  if [ "$(uname -s)" = Darwin ]; then
    add_agent || return
  elif has_systemd && add_unit; then
    ! has_cron_line || set_cron_line "" || return
  elif command -v crontab >/dev/null; then
    environment="HOME=$(cron_word "$HOME") SHELL=$(cron_word "${SHELL:-/bin/sh}")"
    set_cron_line "@reboot env $environment $(cron_word "$HOME/$program") toybox wake $tag" || return
  fi
  op_check
}

op_remove() {
  [ -d "$marks" ] || return 0
  if [ -f "$agent" ]; then
    launchctl bootout "gui/$(id -u)/codex-fleet.wake" 2>/dev/null
    rm "$agent" || return
  fi
  if [ -f "$unit" ]; then
    systemctl --user --quiet disable --now codex-fleet.service
    rm -f "$unit" "${unit%/*}/default.target.wants/codex-fleet.service" || return
  fi
  ! has_cron_line || set_cron_line "" || return
  [ ! -s "$mark" ] || loginctl --no-ask-password disable-linger "$(id -u)" || return
  rm -f "$mark"
  rmdir "$marks" 2>/dev/null || :
}
