# Sums the tokens in Codex's session files. A line of input is `PATH:JSON`, or `JSON` from the file
# before. A line of output is what one session spent in one folder and quarter of an hour:
#
#   SESSION/FOLDER  CLOSENESS  TIME  INPUT  CACHED  OUTPUT  REASONING  MODEL
#
# FOLDER only numbers the session's folders. CLOSENESS is greater for a workspace that is nearer to it.
#
# A file can be read in parts. Each part then starts with the line `=STATE`, which is empty for the
# first part, and gives a line `=PATH SESSION STATE` for the next, with tabs between its fields.
#
# A quote within a JSON string is escaped, so `"key":` is never found in a prompt.

BEGIN {
  is_part = 0
  workspace = ENVIRON["CODEX_FLEET_WORKSPACE"]
  since = ENVIRON["SINCE"]
  linked_count = split(ENVIRON["LINKED"], linked, "\n")
  escapes["n"] = "\n"; escapes["t"] = "\t"; escapes["r"] = "\r"
  file = ""
  split("", input)
}

$0 == "failed" { exit 1 }
$0 == "compressed" { exit 3 }

/^=/ {
  restore_state(substr($0, 2))
  next
}

!/^[{]/ {
  path = substr($0, 1, index($0, ":") - 1)
  if (path != file) begin_file(path)
}

{
  time = text("timestamp")
  type = text("type")
}

# Only the first counts, because a fork may repeat its parent's session_meta.
type == "session_meta" && thread == "" {
  thread = text("id")
  created_at = seconds(time)
  is_fork = text("forked_from_id") != ""
  is_continued = number($0, "ordinal") + 0 > 0
  set_folder(text("cwd"))
}

type == "turn_context" {
  turn = text("turn_id")
  model = next_model = text("model")
  set_folder(text("cwd"))
}

# Later Codex releases write this record for each response, and a running total too, which is then
# ignored.
type == "token_usage_record" {
  has_records = 1
  add_usage(object("usage"))
}

# A compaction has no turn_context before its response, so its model comes from this event.
type == "event_msg" && /"payload":[{]"type":"thread_settings_applied"/ { next_model = text("model") }

type == "event_msg" && /"payload":[{]"type":"task_started"/ {
  model = next_model
  turn = text("turn_id")
  has_records = 0
}

# Codex repeats the running total on resume and with each rate limit, so count only a changed total. A
# file that continues another can start with such a repeat.
type == "event_msg" && (total = object("total_token_usage")) != "" {
  total = number(total, "input_tokens") " " number(total, "output_tokens")
  if (total != last_total && !has_records && !(is_continued && last_total == ""))
    add_usage(object("last_token_usage"))
  last_total = total
}

END { flush() }

function begin_file(name) {
  flush()
  file = session = name
  sub(/.*\/rollout-/, "", session)
  sub(/\.jsonl.*/, "", session)
  gsub(/[^0-9A-Za-z_-]/, "_", session)
  thread = turn = model = next_model = last_total = ""
  is_fork = is_continued = has_records = closeness = folder = folder_count = is_part = 0
  split("", folders)
}

function set_folder(cwd) {
  if (cwd == "") return
  if (!(cwd in folders)) folders[cwd] = ++folder_count
  if (!(cwd in closeness_cache)) closeness_cache[cwd] = locate(unescape(cwd))
  folder = folders[cwd]
  closeness = closeness_cache[cwd]
}

function add_usage(usage,    key) {
  if (usage == "" || !closeness || time < since "" || is_copy()) return
  key = session "/" folder " " closeness " " substr(time, 1, 14)
  key = key sprintf("%02d", int(substr(time, 15, 2) / 15) * 15) "Z" SUBSEP model
  input[key] += number(usage, "input_tokens")
  cached[key] += number(usage, "cached_input_tokens")
  output[key] += number(usage, "output_tokens")
  reasoning[key] += number(usage, "reasoning_output_tokens")
}

# Whether this line is one that a fork copied from its parent, under a new time. A version 7 UUID begins
# with its time, which shows whether a turn is older than the fork. Without such ids, the lines of the
# fork's first two seconds are taken to be copies.
function is_copy(    age) {
  if (!is_fork) return 0
  if (turn ~ /^........-....-7/) return substr(turn, 1, 13) < substr(thread, 1, 13)
  age = seconds(time) - created_at
  return age >= 0 && age < 2
}

function flush(    key, part) {
  for (key in input) {
    split(key, part, SUBSEP)
    printf "%s %.0f %.0f %.0f %.0f %s\n", part[1], input[key], cached[key], output[key], reasoning[key], part[2]
  }
  split("", input); split("", cached); split("", output); split("", reasoning)
  if (is_part) print_state()
}

function print_state(    cwd) {
  printf "=%s\t%s\t%s\t%s\t%s\t%s\t%s", file, session, thread, turn, model, next_model, last_total
  printf "\t%.3f\t%d\t%d\t%d\t%d\t%d", created_at, is_fork, is_continued, has_records, closeness, folder
  for (cwd in folders) printf "\t%s\t%d", cwd, folders[cwd]
  print ""
}

function restore_state(state,    field, count, i) {
  is_part = 1
  count = split(state, field, "\t")
  thread = field[1] ""; turn = field[2] ""; model = field[3] ""; next_model = field[4] ""
  last_total = field[5] ""; created_at = field[6] + 0; is_fork = field[7] + 0; is_continued = field[8] + 0
  has_records = field[9] + 0; closeness = field[10] + 0; folder = field[11] + 0
  for (i = 12; i < count; i += 2) { folders[field[i]] = field[i + 1]; folder_count++ }
}

function locate(cwd,    found, command, real) {
  if ((found = closeness_of(cwd)) || cwd !~ /^\//) return found
  gsub(/'/, "'\"'\"'", cwd)
  command = "cd -P '" cwd "' 2>/dev/null && pwd"
  if ((command | getline real) > 0) found = closeness_of(real)
  close(command)
  return found
}

function closeness_of(cwd,    i) {
  if (is_in(cwd, workspace) || is_in(cwd, ENVIRON["WORKTREES"]) || is_in(cwd, ENVIRON["REAL_WORKTREES"]))
    return 1 + length(workspace)
  for (i = 1; i <= linked_count; i++)
    if (is_in(cwd, linked[i] "/" ENVIRON["PREFIX"])) return 1
  return 0
}

function is_in(cwd, top) {
  sub(/\/$/, "", top)
  return index(cwd "/", top "/") == 1
}

# The first string value under this key on the line, still escaped.
function text(key,    at, rest) {
  if (!(at = index($0, "\"" key "\":\""))) return ""
  rest = substr($0, at + length(key) + 4, 8192)
  return match(rest, /^([^"\\]|\\.)*"/) ? substr(rest, 1, RLENGTH - 1) : ""
}

# The flat object under this key. It is empty if Codex is still writing the line.
function object(key,    at, rest) {
  if (!(at = index($0, "\"" key "\":{"))) return ""
  rest = substr($0, at, 1024)
  return substr(rest, 1, index(rest, "}"))
}

function number(json, key,    at, rest) {
  if (!(at = index(json, "\"" key "\":"))) return 0
  rest = substr(json, at + length(key) + 3, 15)
  return match(rest, /^[0-9]+/) ? substr(rest, 1, RLENGTH) : 0
}

function unescape(escaped,    plain, at, c) {
  plain = ""
  while ((at = index(escaped, "\\"))) {
    c = substr(escaped, at + 1, 1)
    plain = plain substr(escaped, 1, at - 1) (c in escapes ? escapes[c] : c)
    escaped = substr(escaped, at + 2)
  }
  return plain escaped
}

# The seconds from the start of the timestamp's month.
function seconds(stamp) {
  return ((substr(stamp, 9, 2) * 24 + substr(stamp, 12, 2)) * 60 + substr(stamp, 15, 2)) * 60 + substr(stamp, 18, 2)
}
