# shellcheck shell=sh
# Run by Codex itself. Prints the folder of its real program if codex-code-mode-host does not run there.
# Whatever launcher started Codex, it puts a link to that program on PATH, as apply_patch.

program=$(readlink "$(command -v apply_patch)") || exit 0
folder=${program%/*}
for host in "$folder/codex-code-mode-host" "$folder/../codex-resources/codex-code-mode-host"; do
  # A copy that was cut short exists, and prints no usage.
  "$host" --help 2>/dev/null </dev/null | grep -q . && exit
done
printf '%s\n' "$folder"
