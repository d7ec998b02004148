# shellcheck shell=sh
# Run by Codex itself. Prints the folder of its real program if codex-code-mode-host is missing there.
# Whatever launcher started Codex, it puts a link to that program on PATH, as apply_patch.

program=$(readlink "$(command -v apply_patch)") || exit 0
folder=${program%/*}
[ -x "$folder/codex-code-mode-host" ] || [ -x "$folder/../codex-resources/codex-code-mode-host" ] ||
  printf '%s\n' "$folder"
