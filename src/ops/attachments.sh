# shellcheck shell=sh disable=SC2154
# Removes the holds that stdin names from the attachments in `folder`, and then those that have no hold.

while read -r holder; do
  for hold in "$folder"/*/holds/"$holder"; do [ ! -e "$hold" ] || rm -f "$hold" || exit; done
done
for attachment in "$folder"/*; do
  # rmdir fails while there is a hold, including one that has just come.
  if rmdir "$attachment/holds" 2>/dev/null || [ ! -e "$attachment/holds" ]; then rm -rf "$attachment" || exit; fi
done
