# shellcheck shell=sh
# Prints facts about a host as `key value` lines. $1 is Codex, and $2 says whether to print them all.

say() { printf '%s %s\n' "$1" "${2%%
*}"; }

say system "$(uname -sm)"
say codexPath "$(command -v "$1")"
say codexVersion "$("$1" --version)"
if command -v codex-toys >/dev/null; then
  say toysPath "$(command -v codex-toys)"
fi
if command -v node >/dev/null; then
  say nodePath "$(command -v node)"
  say nodeVersion "$(node --version)"
fi

# What each naming of codex-toys has queued or delegated in this workspace.
for naming in workspace workbench; do
  for file in .codex/"$naming"/*/*/intents/*.json .codex/"$naming"/*/delegations.json; do
    [ -f "$file" ] && say "${naming}File" "$file" && break
  done
done

if [ -d /run/systemd/system ]; then
  logind() { busctl get-property org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager "$1"; }
  user=\"$(id -un)\"
  kills=$(logind KillUserProcesses)
  case $(logind KillOnlyUsers) in *"$user"*) kills='b true' ;; *\"*) kills='b false' ;; esac
  case $(logind KillExcludeUsers) in *"$user"*) kills='b false' ;; 'as 0') [ "$user" != '"root"' ] || kills='b false' ;; esac
  say logoutKills "${kills#b }"
else
  say logoutKills none
fi

[ "$2" = all ] || exit 0
say hostname "$(uname -n)"
say user "$(id -un)"
say cpus "$(getconf _NPROCESSORS_ONLN)"
say gitVersion "$(git --version)"
say branch "$(git symbolic-ref -q --short HEAD)"
say commit "$(git rev-parse -q --verify --short HEAD)"
