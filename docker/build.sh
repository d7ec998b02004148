#!/bin/sh
# Builds the image codex-fleet-devbox, with the test fleet's release of Codex.
#
# BASE names the base image. Without it, that is the Dockerfile's own where it can be pulled, and
# otherwise one from bootstrap.sh, which is kept for the next time.
set -eu
cd "$(dirname "$0")/.."

bootstrapped='codex-fleet-base'
has_image() { docker image inspect "$1" >/dev/null 2>&1; }

if [ -z "${BASE-}" ]; then
    BASE=$(sed -n 's/^ARG BASE=//p' docker/Dockerfile)
    if has_image "$BASE"; then
        :
    elif has_image $bootstrapped; then
        BASE=$bootstrapped
    elif ! timeout 60 docker pull --quiet "$BASE"; then
        BASE=$bootstrapped
        tests/setup.sh bootstrap
        docker/bootstrap.sh $BASE
    fi
fi

release=$(sed -n 's/^pub const CODEX: &str = "\(.*\)";$/\1/p' tests/testbed/src/paths.rs)
codex=$(cd "${TESTBED_TOOLS:-${CARGO_TARGET_DIR:-target}/tools}/codex-$release" && pwd)
tar -c -C docker Dockerfile sshd_config devbox.sh -C "$codex" --exclude __pycache__ codex_cli_bin |
    docker build --quiet --build-arg "BASE=$BASE" --tag codex-fleet-devbox -
