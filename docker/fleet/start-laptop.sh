#!/bin/sh
# Gives a new laptop a key that the fleet lets in, then waits for `docker exec`.
set -eu

if [ ! -d ~/.ssh ]; then
    mkdir -m 700 ~/.ssh
    cp /opt/fleet/ssh_config ~/.ssh/config
    ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id_ed25519
    cp ~/.ssh/id_ed25519.pub /srv/authorized/keys
fi
exec sleep infinity
