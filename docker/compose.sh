#!/bin/sh
# Runs Compose on compose.yaml, whether it is installed as Docker's plugin or as a program.
file=$(dirname "$0")/compose.yaml
export COMPOSE_PROJECT_NAME="${COMPOSE_PROJECT_NAME:-codex-fleet}"

! docker compose version >/dev/null 2>&1 || exec docker compose -f "$file" "$@"
exec docker-compose -f "$file" "$@"
