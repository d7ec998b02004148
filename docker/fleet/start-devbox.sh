#!/bin/sh
# Gives a new devbox a repository and the scripted model, then starts it.
set -eu

if [ ! -d ~/repo ]; then
    mkdir ~/.codex
    sed "s/@HOST@/$(uname -n)/" /opt/fleet/codex.toml >~/.codex/config.toml
    git config --global user.name Dev
    git config --global user.email dev@example.com
    git init -q -b main ~/repo
    echo '# Example' >~/repo/README.md
    git -C ~/repo add README.md
    git -C ~/repo commit -qm 'Add a README'
fi
exec /opt/devbox/devbox.sh
