# shellcheck shell=sh
# Prints facts about a host as `key value` lines. $1 is the Codex program. Unless $2 is `all`,
# it prints only those that affect a turn.

print_fact() { printf '%s %s\n' "$1" "${2%%
*}"; }

print_fact system "$(uname -sm)"
print_fact gitVersion "$(git --version)"
print_fact codexPath "$(command -v "$1")"
print_fact codexVersion "$("$1" --version)"
if command -v node >/dev/null; then
  print_fact nodePath "$(command -v node)"
  print_fact nodeVersion "$(node --version)"
fi

# Names one queue or delegation file in each of the folders that $3 lists.
for state_folder in $3; do
  for file in .codex/"$state_folder"/*/*/intents/*.json .codex/"$state_folder"/*/delegations.json; do
    [ -f "$file" ] && print_fact "${state_folder}File" "$file" && break
  done
done

if [ -d /run/systemd/system ]; then
  logind() { busctl get-property org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager "$1"; }
  user=\"$(id -un)\"
  kills=$(logind KillUserProcesses)
  case $(logind KillOnlyUsers) in *"$user"*) kills='b true' ;; *\"*) kills='b false' ;; esac
  case $(logind KillExcludeUsers) in *"$user"*) kills='b false' ;; 'as 0') [ "$user" != '"root"' ] || kills='b false' ;; esac
  print_fact logoutKills "${kills#b }"
else
  print_fact logoutKills none
fi

[ "$2" = all ] || exit 0
print_fact hostname "$(uname -n)"
print_fact user "$(id -un)"
print_fact cpus "$(getconf _NPROCESSORS_ONLN)"
print_fact branch "$(git symbolic-ref -q --short HEAD)"
print_fact commit "$(git rev-parse -q --verify --short HEAD)"
