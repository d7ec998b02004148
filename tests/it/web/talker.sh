#!/bin/bash
# Stands in for `codex app-server` where there are too many hosts for the real one. A turn says a
# few words twice a second, until the file ~/enough exists.

ids='"threadId":"t","turnId":"u"'

say() {
    printf '{"method":"%s","params":{%s,%s}}\n' "$1" "$ids" "$2"
}

while read -r line; do
    [[ $line =~ \"id\":([0-9]+) ]] || continue
    printf '{"id":%s,"result":{"thread":{"id":"t"},"turn":{"id":"u"}}}\n' "${BASH_REMATCH[1]}"
    [[ $line == *'"turn/start"'* ]] || continue
    say turn/started '"turn":{"id":"u"}'
    for ((n = 1; ; n++)); do
        say item/agentMessage/delta "\"delta\":\"These are words of sentence $n. \""
        read -r -t 0.5 line
        [[ $? != 1 && ! -e ~/enough ]] || break
    done
    say item/completed '"item":{"type":"agentMessage","text":"That is all."}'
    say turn/completed '"turn":{"id":"u","status":"completed"}'
done
