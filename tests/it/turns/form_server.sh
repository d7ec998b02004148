#!/bin/sh
# An MCP server with one tool, `deploy`, which asks the user to fill in a form and gives back the reply.

form='{"type":"object","required":["place"],"properties":{"place":{"type":"string","enum":["dev","prod"]},"copies":{"type":"integer"}}}'

reply() { printf '{"jsonrpc":"2.0","id":%s,"result":%s}\n' "$id" "$1"; }

while read -r line; do
    case $line in *'"id":"form"'*) ;; *) id=$(printf '%s\n' "$line" | sed -n 's/^[^{]*{[^{]*"id":\([0-9]*\).*/\1/p') ;; esac
    case $line in
    *'"method":"initialize"'*)
        reply '{"protocolVersion":"2025-06-18","capabilities":{"tools":{}},"serverInfo":{"name":"forms","version":"1"}}'
        ;;
    *'"method":"tools/list"'*)
        reply '{"tools":[{"name":"deploy","inputSchema":{"type":"object"}}]}'
        ;;
    *'"method":"tools/call"'*)
        printf '{"jsonrpc":"2.0","id":"form","method":"elicitation/create","params":{"message":"Where to?","requestedSchema":%s}}\n' "$form"
        ;;
    *'"id":"form"'*)
        reply "{\"content\":[],\"structuredContent\":$line}"
        ;;
    *) [ -z "$id" ] || reply '{}' ;;
    esac
done
