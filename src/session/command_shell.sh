# shellcheck shell=sh disable=SC2154,SC2317
# Follows the launch script in a shell that stays open. Each command arrives as the function
# cf_command, followed by a call of cf_reply. command_shell.rs sets cf_end.

export LC_ALL=C

# Prints the command's stdout, and then the end mark, its status and its stderr.
cf_print_reply() {
  { cf_complaint=$( (set -e; cf_command) 2>&1 >&3 3>&- </dev/null); } 3>&1
  printf '%s %s %s\0' "$cf_end" $? "$cf_complaint"
}

# `srun --unbuffered` gives a terminal, on which git would start a pager and add colours.
if [ -t 1 ]; then
  cf_reply() { cf_print_reply | cat; }
else
  cf_reply() { cf_print_reply; }
fi
